"""The process that starts a queue's jobs when their turn comes. It leaves when there is nothing to do."""

import fcntl
import os
import signal
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from gpujobs.devices.claims import read_claims
from gpujobs.devices.gpus import nvml
from gpujobs.devices.reservations import Waiter, pause_after
from gpujobs.devices.survey import Survey, mark_held
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.queue import supervisor
from gpujobs.scheduler.queue.daemons import is_alive, pid_of, record_interruptions, set_title, take_lock
from gpujobs.scheduler.queue.job import Job, Need
from gpujobs.scheduler.queue.store import Store
from gpujobs.scheduler.workers.orphans import QUEUE_MARK, has_children
from gpujobs.text import note

RETRY_SECONDS = 1.0
"""After an error, such as a full disk."""


def main(folder: str, lock: int) -> None:
    set_title(QUEUE_MARK, folder)
    if os.fork():
        os._exit(0)
    os.umask(0o077)
    for number in (signal.SIGTERM, signal.SIGCHLD):  # whoever started us may have ignored them
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, supervisor.SIGNALS)
    with nvml():
        Scheduler(Store(Path(folder)), lock).run()


class Scheduler:
    def __init__(self, store: Store, lock: int) -> None:
        self._store, self._lock, self._party = store, lock, store.party
        self._first: list[Job] = []
        self._running: list[Job] = []
        self._waiters: dict[int, Waiter] = {}
        self._next_check = 0.0

    def run(self) -> None:
        report = cache(note)
        while os.fstat(self._lock).st_nlink and self._store.path.exists():  # else the queue has been deleted
            began = time.monotonic()
            try:
                if not self._has_work():
                    break
                pause = 0.0 if self._step() else pause_after(began)
            except (GpujobsError, OSError) as error:
                report(str(error))
                self._store.close()
                pause = RETRY_SECONDS
            signal.sigtimedwait([signal.SIGCHLD], pause)
        self._keep_waiters({})

    def _has_work(self) -> bool:
        """One who adds a job and finds the lock taken relies on us, so we look again after letting it go."""
        if self._store.has_work():
            return True
        self._keep_waiters({})
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        return self._store.has_work() and take_lock(self._lock)

    def _step(self) -> bool:
        """Whether it has started a job."""
        has_children()  # which collects the supervisors that have ended
        if changed := self._store.has_changed():
            self._first, self._running = self._store.first_in_line(), self._store.jobs(states=["running"])
        if changed or time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + RETRY_SECONDS / 4
            self._check_running()
        return self._start_one()

    def _check_running(self) -> None:
        for job in self._running:
            if is_alive(job.supervisor):
                if job.cancelling:
                    with suppress(ProcessLookupError):
                        os.kill(pid_of(job.supervisor), supervisor.STOP)
            elif is_alive(job.process):
                supervisor.adopt(self._store, job)
            else:
                record_interruptions(self._store)

    def _start_one(self) -> bool:
        """A job that has to wait keeps our later ones off its cards, as it does other people's."""
        # Our later jobs may have been in line for longer, and must not come first by that.
        survey = Survey(
            [claim for claim in read_claims() if not (claim.count and claim.party == self._party)]
        )
        kept, waiters = set[str](), {}
        for job in self._first:
            wait = (need := Need.parse(job.need)).wait(self._party)
            cards = tuple(card for card in wait.cards if card not in kept)
            if len(cards) < need.count:
                continue
            waiters[job.id] = waiter = self._waiters.setdefault(job.id, Waiter(wait))
            if waiter.wait.cards != cards:
                waiter.close()
                waiter.wait = replace(waiter.wait, cards=cards)
            if hold := waiter.attempt(survey):
                del self._waiters[job.id]
                mark_held(hold.claim.cards)
                supervisor.start(self._store, job, need, hold)
                return True
            kept.update(cards if waiter.is_in_line else ())
        self._keep_waiters(waiters)
        return False

    def _keep_waiters(self, waiters: dict[int, Waiter]) -> None:
        for id in self._waiters.keys() - waiters.keys():
            self._waiters.pop(id).close()
