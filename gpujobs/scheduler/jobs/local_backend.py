"""A pool's worker processes on this machine: started, timed, and replaced when they die."""

import math
import os
import signal
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.jobs.messages import Event, JobResults, Left, Lost, Ready, RunJobs
from gpujobs.scheduler.jobs.worker_loop import POSITION, STARTED, serve
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers import forkserver
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.log_records import Logged
from gpujobs.scheduler.workers.preload import preload_for
from gpujobs.scheduler.workers.process import Death, Worker, receive, stop
from gpujobs.scheduler.workers.startup import CallerState
from gpujobs.scheduler.workers.termination import INTERVAL, Termination
from gpujobs.text import counted, note

MOST_STARTS = 3
MOST_KILLED_STARTS = 10
"""SIGKILL comes from outside, and says less about the next start than an error or a crash does."""
BATCH_LIMIT = 0.02
"""Seconds after which a worker gives back the jobs of its batch that it has not started."""
NOT_BEGUN = -1
QUIET_SECONDS = 0.5
"""Stopped jobs that take longer to end get a note, or the wait would pass for a hang."""


class _LocalWorker:
    """One placement, and the process that fills it now."""

    def __init__(self, placement: Placement, caller: CallerState, grace: float) -> None:
        self.placement, self.caller, self._grace = placement, caller, grace
        self.termination: Termination | None = None
        """Set while its job has time to save. Whatever the process still sends doesn't count."""
        self.segment = Segment(16)
        self.progress = memoryview(self.segment.memory).cast("d")
        self.process: Worker | None = None
        self.ready = self.busy = False
        self.timeout: float | None = None
        self.starts = 0
        """How many processes were started since one last became ready."""
        self.deaths = 0
        """How many have died since one last finished a batch."""

    def time_left(self) -> float | None:
        if self.termination:
            return INTERVAL
        if not self.busy or self.timeout is None:
            return None
        started = self.progress[STARTED]
        return started + self.timeout - time.monotonic() if started else max(self.timeout, 0.01)

    def terminate(self) -> None:
        if self.process and self.busy and self._grace and not self.termination:
            self.termination = Termination(self.process.pid, self._grace)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
        self.process, self.termination, self.ready, self.busy = None, None, False, False

    def check_timeout(self) -> Event | None:
        position, left = self.progress[POSITION], self.time_left()
        # If the position differs now, a later job has begun meanwhile.
        if not self.termination and (left is None or left > 0 or self.progress[POSITION] != position):
            return None
        self.terminate()
        if self.termination and not self.termination.is_over():
            return None
        self.kill()
        return Lost(int(position), Failure.timeout(self.timeout or 0.0))


class LocalBackend:
    """With a `grace`, a job that is stopped gets SIGTERM, and SIGKILL only so many seconds later."""

    local = True

    def __init__(
        self,
        placements: Sequence[Placement],
        setup: Packed | None = None,
        preload: Sequence[str] = (),
        batch_limit: float = BATCH_LIMIT,
        caller: CallerState | None = None,
        on_record: Callable[[Logged], None] = Logged.handle,
        grace: float = 0.0,
    ) -> None:
        self.placements, self.capacity = list(placements), len(placements)
        self._grace, self.on_close = grace, ExitStack()
        self._setup, self._batch_limit, self._on_record = setup, batch_limit, on_record
        self._preload = preload_for(placements, [serve.__module__, *preload])
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._wakeup).atexit = False
        forkserver.warm_up(self._preload)
        self._caller = caller or CallerState()
        self._workers: dict[int, _LocalWorker] = {}
        for placement in placements:
            self._add(placement)

    def _add(self, placement: Placement) -> None:
        self._workers[placement.rank] = _LocalWorker(placement, self._caller, self._grace)

    def admits(self, rank: int) -> bool:
        return True

    def interrupt(self, batches: Mapping[int, list[int]]) -> None:
        for rank in batches.keys() & self._workers.keys():
            self._workers[rank].kill()

    def recall(self, rank: int) -> None:
        """No batch waits at a local worker."""

    def require(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        """A local worker sees what the caller does."""

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def send(self, rank: int, message: RunJobs) -> None:
        worker = self._workers[rank]
        worker.busy, worker.timeout = True, message.timeout
        worker.progress[POSITION], worker.progress[STARTED] = NOT_BEGUN, 0.0
        if message.script:  # a new process runs `setup` under the first settings, but with this code
            worker.caller = replace(worker.caller, script=worker.caller.script.with_code_of(message.script))
        if worker.process:
            worker.process.send(message)

    def dismiss(self, rank: int) -> None:
        if worker := self._workers.pop(rank, None):
            worker.kill()

    def close(self) -> None:
        workers, self._workers = self._workers.values(), {}
        with self.on_close:
            for worker in workers:
                worker.terminate()
            self._let_save([worker.termination for worker in workers if worker.termination])
            for worker in workers:
                if worker.busy or not worker.ready:
                    worker.kill()
            stop(worker.process for worker in workers if worker.process)

    def _let_save(self, terminations: list[Termination]) -> None:
        note_at = time.monotonic() + QUIET_SECONDS
        while terminations := [each for each in terminations if not each.is_over()]:
            if time.monotonic() >= note_at:
                jobs, note_at = counted(len(terminations), "jobs"), math.inf
                note(f"giving {jobs} up to {self._grace:g} s to save; Ctrl-C kills at once")
            time.sleep(INTERVAL)

    def poll(self, unserved: int = 0, longest: float | None = None) -> list[tuple[int, Event]]:
        workers = list(self._workers.values())
        # One start at a time, so that the first worker gets jobs while the others are still to come.
        empty = [worker for worker in workers if worker.process is None]
        if empty and (event := self._start(empty[0])):
            return [(empty[0].placement.rank, event)]
        limits = [left for worker in workers if (left := worker.time_left()) is not None]
        timeout = 0.0 if empty[1:] else min(limits if longest is None else [*limits, longest], default=None)
        running = [worker.process for worker in workers if worker.process and not worker.termination]
        received = dict(receive(running, timeout, [self._wakeup]))
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        events = []
        for worker in workers:
            message = worker.process and received.get(worker.process)
            if event := self._on_message(worker, message) if message else worker.check_timeout():
                events.append((worker.placement.rank, event))
        return events

    def _start(self, worker: _LocalWorker) -> Event | None:
        worker.starts += 1
        args = (worker.segment, self._setup, self._batch_limit)
        try:
            worker.process = Worker(
                worker.placement,
                serve,
                args,
                preload=self._preload,
                caller=worker.caller,
                on_record=self._on_record,
            )
        except (GpujobsError, OSError) as error:
            self.wake()
            return self._failed_to_start(worker, Failure(str(error)))
        return None

    def _failed_to_start(self, worker: _LocalWorker, failure: Failure, killed: bool = False) -> Event | None:
        worker.kill()
        if worker.starts < (MOST_KILLED_STARTS if killed else MOST_STARTS):
            return None
        self.dismiss(worker.placement.rank)
        return Left(failure)

    def _on_message(self, worker: _LocalWorker, message: Event | Death) -> Event | None:
        if isinstance(message, JobResults) and message.last:
            worker.busy, worker.deaths = False, 0
            if message.restarting:
                worker.kill()
        elif isinstance(message, Ready):
            worker.ready, worker.starts = True, 0
        elif isinstance(message, Left) and message.failure:
            return self._failed_to_start(worker, message.failure)
        elif isinstance(message, Death):
            return self._on_death(worker, message)
        return message

    def _on_death(self, worker: _LocalWorker, death: Death) -> Event | None:
        killed = death.code == -signal.SIGKILL
        if not worker.ready:
            return self._failed_to_start(worker, Failure(f"the worker {death} while it was starting"), killed)
        worker.kill()
        worker.deaths += 1
        position = int(worker.progress[POSITION])
        # A death before the first job began counts against no job. If that keeps happening, it counts against
        # the first one, or the batch would be sent to new processes for ever.
        position = max(position, 0) if worker.deaths > MOST_STARTS else position
        hint = " (as happens when memory runs out)" if killed else ""
        return Lost(position, Failure(f"its worker {death}{hint}", lost=True))
