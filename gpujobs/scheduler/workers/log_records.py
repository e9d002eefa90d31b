"""Workers' log records go to the caller's handlers.

A worker's loggers mirror the caller's. Where the caller has handlers, the worker has one that sends.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import cloudpickle

Loggers = dict[str, tuple[int, bool, bool]]
"""For each logger that was configured: its level, whether it propagates, and whether it has a handler."""
_UNSET = (logging.NOTSET, True, False)
_configuration = attrgetter("level", "propagate", "handlers")


class Logged(bytes):
    """One record's pickled attributes."""

    def handle(self) -> None:
        record = logging.makeLogRecord(cloudpickle.loads(self))
        record.levelname = logging.getLevelName(record.levelno)  # the script may have named a level
        logging.getLogger(record.name).handle(record)


class _Sender(logging.Handler):
    send: Callable[[Logged], None]
    pid = 0
    _last: logging.LogRecord | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record is self._last:  # it has propagated to a further logger, as it will in the caller
            return
        self._last = record
        try:
            if os.getpid() == self.pid:
                with suppress(EOFError):
                    self.send(Logged(_pickled(record)))
            elif logging.lastResort:  # a job's own fork has no channel
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)


def _pickled(record: logging.LogRecord) -> bytes:
    fields: dict[str, Any] = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    try:
        return bytes(cloudpickle.dumps(fields))
    except Exception:  # something in `extra=`
        plain = {name: v if isinstance(v, str | int | float | None) else str(v) for name, v in fields.items()}
        return bytes(cloudpickle.dumps(plain))


_sender = _Sender()


def send_records(send: Callable[[Logged], None]) -> None:
    _sender.send, _sender.pid = send, os.getpid()


def read_loggers() -> Loggers:
    return {
        each.name: (
            each.level,
            each.propagate,
            any(type(h) is not logging.NullHandler for h in each.handlers),
        )
        for each in (logging.root, *logging.root.manager.loggerDict.values())
        if isinstance(each, logging.Logger) and (each.level or each.handlers or not each.propagate)
    }


class LoggerWatcher:
    """`read_loggers`, made quick for when nothing has changed."""

    def __init__(self) -> None:
        self._known: dict[str, Any] | None = None
        self._loggers: list[Any] = []
        self._seen: list[Any] = []
        self._last: Loggers = {}

    def now(self) -> Loggers:
        known = logging.root.manager.loggerDict
        if known != self._known or list(map(_configuration, self._loggers)) != self._seen:
            self._known = dict(known)
            self._loggers = [logging.root, *(each for each in self._known.values() if hasattr(each, "level"))]
            self._seen = [(each.level, each.propagate, each.handlers[:]) for each in self._loggers]
            self._last = read_loggers()
        return self._last


def write_loggers(old: Loggers, new: Loggers) -> None:
    """Make the changes from `old` to `new`."""
    for name in old | new:
        if (state := new.get(name, _UNSET)) != old.get(name, _UNSET):
            logger = logging.getLogger(name)
            logger.level, logger.propagate, handled = state
            logger.handlers = [_sender] if handled else [h for h in logger.handlers if h is not _sender]
    logging.root.setLevel(logging.root.level)  # which empties every logger's cache of levels


@contextmanager
def loggers_kept(names: Iterable[str]) -> Iterator[None]:
    """For an import that the caller has made too. A handler that it adds would write each line again."""
    kept = [(each, each.level, each.propagate, each.handlers[:]) for each in map(logging.getLogger, names)]
    try:
        yield
    finally:
        for logger, *state in kept:
            vars(logger).update(zip(("level", "propagate", "handlers"), state, strict=True))
        logging.root.setLevel(logging.root.level)
