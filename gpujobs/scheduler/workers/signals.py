"""Ctrl-C, SIGTERM and a batch system's warning as exceptions: at once, or held back until a run can save."""

import operator
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
"""What people have Slurm send some minutes before a job's time limit."""
_URGENT = (signal.SIGINT, signal.SIGTERM)
# PyTorch raises from its handler of SIGCHLD when a DataLoader's worker dies, as all do of Slurm's signal.
_HELD_BACK = (*_URGENT, *WARNINGS, signal.SIGCHLD)


class Signalled(SystemExit):
    """An exit that a signal has caused, with 128 and its number as the code."""


class Warned(Signalled):
    """The signal was one of `WARNINGS`."""


def exit_on_sigterm() -> AbstractContextManager[None]:
    """Within this, SIGTERM raises `SystemExit(143)`, unless the program handles the signal itself."""

    def stop(number: int, frame: Any) -> None:
        raise Signalled(128 + number)

    return _handling([signal.SIGTERM] if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL else [], stop)


@contextmanager
def exit_on_warning() -> Iterator[None]:
    """Likewise, a warning raises `Warned`. Only the first does, so that no other cuts the way out short."""
    warned, owner = False, os.getpid()

    def stop(number: int, frame: Any) -> None:
        nonlocal warned
        if not warned and os.getpid() == owner:  # a forked loader works on until the run has saved
            warned = True
            raise Warned(128 + number)

    with _handling([each for each in WARNINGS if signal.getsignal(each) is _ignore or _kills(each)], stop):
        try:
            yield
        except Warned:
            ignore_warnings()  # this may be another rank's stop, and our own signal still on its way
            raise


def ignore_warnings() -> None:
    """For a process that is about to end, and whose death would end the other ranks or leave them waiting."""
    for number in WARNINGS if _in_main_thread() else ():
        if getattr(signal.getsignal(number), "__module__", None) == __name__:  # not the program's own
            signal.signal(number, _ignore)


def _ignore(number: int, frame: Any) -> None:
    """Unlike `SIG_IGN`, this isn't passed on to other programs, or mistaken for the program's own choice."""


def reset_unless_handled(number: int) -> None:
    """Drop a handler that a library has installed behind Python's back."""
    if _in_main_thread() and signal.getsignal(number) is signal.SIG_DFL:
        signal.signal(number, signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _kills(number: int) -> bool:
    """Only the kernel knows of a handler such as that of `faulthandler.register`."""
    caught = Path("/proc/self/status").read_bytes().rpartition(b"SigCgt:")[2].split()[0]
    return signal.getsignal(number) is signal.SIG_DFL and not int(caught, 16) >> (number - 1) & 1


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    ours = list(numbers) if _in_main_thread() else []
    for number in ours:
        signal.signal(number, handler)
    try:
        yield
    finally:
        _restore(dict.fromkeys(ours, signal.SIG_DFL), handler)


def _restore(handlers: dict[int, Any], ours: Callable[[int, Any], None]) -> None:
    """A handler that the program has set meanwhile stays."""
    for number, handler in handlers.items():
        if signal.getsignal(number) == ours:
            signal.signal(number, handler)


def _without_raising(handler: Callable[[int, Any], None], number: int, frame: Any) -> None:
    """After a stop, the children that died of the same signal mustn't break into the way out."""
    with suppress(Exception):
        handler(number, frame)


class Interrupts:
    """Holds signals' handlers back: those of Ctrl-C and SIGTERM for at most `max_delay` seconds.

    A second Ctrl-C goes through at once. The first stop is the one that counts.
    """

    def __init__(self, max_delay: float) -> None:
        self._max_delay = max_delay
        self._allowed: Collection[int] = ()
        self._handlers: dict[int, Any] = {}
        self._held: list[int] = []
        self._since: float | None = None
        self._stop: BaseException | None = None
        self._is_over = False

    @contextmanager
    def held_back(self) -> Iterator[None]:
        for number in _HELD_BACK if _in_main_thread() else ():
            if callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            if self._stop and (on_death := self._handlers.get(signal.SIGCHLD)):
                self._handlers[signal.SIGCHLD] = partial(_without_raising, on_death)
            _restore(self._handlers, self._on_signal)
            self._is_over = True
        self.deliver()

    @contextmanager
    def allowed(self, only_ctrl_c: bool = False) -> Iterator[None]:
        """Within this, signals have their usual effect: all, or only a Ctrl-C that comes meanwhile."""
        self._allowed = (signal.SIGINT,) if only_ctrl_c else _HELD_BACK
        try:
            if not only_ctrl_c:
                self.deliver()
            yield
        finally:
            self._allowed = ()

    def ask_to_stop(self, stop: BaseException) -> None:
        """As if a handler here were to raise what one in another process has."""
        self._stop = self._stop or stop

    def deliver_if_overdue(self) -> None:
        if self._since is not None and time.monotonic() - self._since > self._max_delay:
            self.deliver()

    def deliver(self) -> None:
        # A child's death comes last, since it may only be the effect of another signal.
        # The key is no Python function, in which a further signal would be handled and change the list.
        self._held.sort(key=partial(operator.ne, signal.SIGCHLD))
        while self._held and not self._stop:
            try:
                self._handlers[number := self._held.pop()](number, None)
            except BaseException as error:
                if number == signal.SIGCHLD:
                    raise
                self._stop = error
        if self._stop:
            self._allowed = ()  # or a further signal could break into the saving
            raise self._stop
        self._since = None  # the program's own handlers have chosen to go on

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._is_over:  # a handler that the program set meanwhile calls the one before it
            self._handlers[number](number, frame)
            return
        repeated = number == signal.SIGINT and self._since is not None
        if number not in self._held:
            self._held.insert(0, number)
        if number in _URGENT:
            self._since = self._since or time.monotonic()
        if number in self._allowed or repeated:
            self.deliver()
