"""The batches at a Dask worker, which its process gets one at a time. No process or connection is here."""

import time
from collections import deque
from collections.abc import Callable

from gpujobs.scheduler.jobs.messages import Event, JobResults, Left, Lost, Ready, RunJobs, Unstarted
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.script_state import ScriptState

_NO_BATCH = -1


class RemoteQueue:
    """Nothing waits here for a process that is being replaced, since its `setup` may take long."""

    def __init__(self, feed: Callable[[RunJobs], None], report: Callable[[Event], None]) -> None:
        self._feed, self._report = feed, report
        self._waiting: deque[tuple[RunJobs, float]] = deque()
        self._running, self._arrived, self._is_ready = _NO_BATCH, 0.0, False
        # A batch leaves out what the one before it had, and that one may never reach the process.
        self._received: tuple[Packed | None, ScriptState | None] = None, None
        self._fed: tuple[Packed | None, ScriptState | None] = None, None

    def add(self, message: RunJobs) -> None:
        function, script = message.function or self._received[0], message.script or self._received[1]
        self._received = function, script
        self._waiting.append((message._replace(function=function, script=script), time.monotonic()))
        self._go_on()

    def recall(self) -> None:
        if self._waiting:
            self._report(Unstarted([message.serial for message, _ in self._waiting], not self._is_ready))
            self._waiting.clear()

    def stop(self, serials: list[int]) -> bool:
        """Drop these batches, and say whether the process must be killed for that."""
        self._waiting = deque(each for each in self._waiting if each[0].serial not in serials)
        if is_running := self._running in serials:
            self._running, self._is_ready = _NO_BATCH, False
            self.recall()
        elif self._is_ready:
            self._report(Ready())
        return is_running

    def handle(self, event: Event) -> None:
        """Pass on an event of the process."""
        if isinstance(event, JobResults):
            event = event._replace(serial=self._running, held=time.monotonic() - self._arrived)
            if event.last:
                self._running, self._is_ready = _NO_BATCH, not event.restarting
        elif isinstance(event, Lost | Left):
            event = event._replace(serial=self._running) if isinstance(event, Lost) else event
            self._running, self._is_ready = _NO_BATCH, False
        elif isinstance(event, Ready):
            self._is_ready, self._fed = True, (None, None)
        self._report(event)
        self._go_on()

    def _go_on(self) -> None:
        if not self._is_ready:
            self.recall()
        elif self._waiting and self._running == _NO_BATCH:
            message, self._arrived = self._waiting.popleft()
            (function, script), self._fed = self._fed, (message.function, message.script)
            self._running = message.serial
            self._feed(
                message._replace(
                    function=None if message.function is function else message.function,
                    script=None if message.script is script else message.script,
                )
            )
