"""The batches that one worker has been sent, and whether another should be on its way. No clock is here.

A cluster's worker would stand idle for a round trip after each batch, unless the next lay there already.
"""

import math
from collections import deque
from dataclasses import dataclass

from gpujobs.scheduler.jobs.job_queue import JobBatch

MOST_BATCHES = 32
TRIPS_AHEAD = 2.0
"""So many round trips of work wait behind the running batch."""
JITTER = 0.015
"""Seconds that a round trip may lose besides, since each process on its way has threads that take turns."""
NEGLIGIBLE = 0.02
"""A round trip that is a smaller share of a batch isn't hidden."""
LATE_SECONDS = 0.5


@dataclass(eq=False)
class Sent:
    batch: JobBatch
    """The jobs that have not been reported on."""
    sent_at: float
    since: float
    """When its next job began, as far as is known here."""
    reported: int = 0
    seconds: float = 0.0
    withdrawn: bool = False


class Backlog:
    def __init__(self) -> None:
        self.sent: dict[int, Sent] = {}
        """By serial number. The first is running."""
        self.is_recalled = False
        """The waiting batches were asked back. None is sent ahead until the running one has ended."""
        self._trip = 0.0
        """The shortest recent round trip. Longer ones have waited behind the batches that were sent ahead."""
        self._trips: deque[float] = deque(maxlen=8)
        self._job_seconds = math.inf

    def add(self, serial: int, batch: JobBatch, now: float) -> None:
        self.sent[serial] = Sent(batch, now, now)

    def find(self, serial: int | None) -> int | None:
        """The number that an event means, unless those jobs have been stopped."""
        return next(iter(self.sent), None) if serial is None else serial if serial in self.sent else None

    def remove(self, serial: int, now: float) -> Sent:
        was_running = serial == self.find(None)
        sent = self.sent.pop(serial)
        if was_running:
            self.is_recalled = False
            if self.sent:
                self._running.since = now
        return sent

    def measure(self, sent: Sent, held: float, now: float) -> None:
        """Learn from a batch that has ended, after `held` seconds at its worker."""
        if sent.reported:
            self._job_seconds = sent.seconds / sent.reported
            self._trips.append(max(0.0, now - sent.sent_at - held))
            self._trip = min(self._trips) + JITTER

    def wants_more(self, now: float) -> bool:
        """A rerun goes alone, so that it is clear whose fault it is if the worker's host dies again."""
        if not 0 < len(self.sent) < MOST_BATCHES or self.is_recalled or self._running.batch.failures:
            return False
        running, *waiting = (len(each.batch) * self._job_seconds for each in self.sent.values())
        is_short = self._trip > NEGLIGIBLE * running and sum(waiting) < TRIPS_AHEAD * self._trip
        return is_short and not self.is_late(now)

    def can_give_back(self) -> bool:
        return len(self.sent) > 1 and not self.is_recalled

    def is_late(self, now: float) -> bool:
        expected = len(self._running.batch) * self._job_seconds + self._trip
        return now - self._running.since > 2 * expected + LATE_SECONDS

    @property
    def _running(self) -> Sent:
        return next(iter(self.sent.values()))
