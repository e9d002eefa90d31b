"""Ctrl-C and SIGTERM as exceptions: at once, or held back until a run can be saved."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Within this, SIGTERM raises `SystemExit(143)`, unless the program handles the signal itself."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Interrupts:
    """Holds signals back for at most `max_delay` seconds. A second Ctrl-C goes through at once."""

    def __init__(self, max_delay: float) -> None:
        self._max_delay, self._allowed = max_delay, False
        self._handlers: dict[int, Any] = {}
        self._held: int | None = None
        self._since: float | None = None

    @contextmanager
    def held_back(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for held, handler in self._handlers.items():
                signal.signal(held, handler)
        self._deliver()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Within this, a signal has its usual effect."""
        self._allowed = True
        try:
            self._deliver()
            yield
        finally:
            self._allowed = False

    def deliver_if_overdue(self) -> None:
        if self._since is not None and time.monotonic() - self._since > self._max_delay:
            self._deliver()

    def _on_signal(self, number: int, frame: Any) -> None:
        repeated = number == signal.SIGINT and self._since is not None
        self._held, self._since = number, self._since or time.monotonic()
        if self._allowed or repeated:
            self._deliver()

    def _deliver(self) -> None:
        if (number := self._held) is not None:
            self._handlers[number](number, None)
            self._held = self._since = None  # the program's own handler has chosen to go on
