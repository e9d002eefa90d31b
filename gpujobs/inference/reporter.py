"""Passes what jobs did to a volume's tracker, and to that of all volumes if there is one."""

import time

from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done


class Reporter:
    def __init__(self, tracker: Tracker, overall: Tracker | None) -> None:
        self._tracker, self._overall = tracker, overall
        self._noted: set[str] = set()
        self._last_worker = ""

    def credit(self, done: Done, blocks: int, seconds: dict[str, float]) -> None:
        self._last_worker = done.worker
        self._tracker.work(done.worker, blocks, done.start, done.end, **seconds)
        if self._overall:
            self._overall.work(done.worker, 0, done.start, done.end, **seconds)

    def blocks(self, done: Done, count: int) -> None:
        self.credit(done, count, done.value.seconds)
        self._tracker.advance(count)
        for text in done.value.notes:
            if text not in self._noted:
                self._noted.add(text)
                self._tracker.note(text)

    def volume_done(self) -> None:
        """Among all volumes, it counts for the worker that ended it."""
        if self._overall and self._last_worker:
            self._overall.work(self._last_worker, 1, now := time.time(), now)
