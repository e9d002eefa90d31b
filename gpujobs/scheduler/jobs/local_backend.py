"""A pool's worker processes on this machine: started, timed, and replaced when they die."""

import os
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.jobs.messages import Event, JobResults, Left, Lost, Ready, RunJobs
from gpujobs.scheduler.jobs.worker_loop import POSITION, STARTED, serve
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers import forkserver, process
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.preload import preload_for
from gpujobs.scheduler.workers.startup import CallerState

MOST_STARTS = 3
MOST_KILLED_STARTS = 10
"""SIGKILL comes from outside, and says less about the next start than an error or a crash does."""
PATIENCE = 0.02
NOT_BEGUN = -1


class _LocalWorker:
    """One placement, and the process that fills it now."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.segment = Segment(16)
        self.board = memoryview(self.segment.memory).cast("d")
        self.process: process.Worker | None = None
        self.ready = self.busy = False
        self.timeout: float | None = None
        self.starts = 0
        """Since a process last became ready."""
        self.losses = 0
        """Since a process last reported."""

    def time_left(self) -> float | None:
        if not self.busy or self.timeout is None:
            return None
        started = self.board[STARTED]
        return started + self.timeout - time.monotonic() if started else max(self.timeout, 0.01)

    def vacate(self) -> None:
        if self.process:
            self.process.kill()
        self.process, self.ready, self.busy = None, False, False


class LocalBackend:
    local = True

    def __init__(
        self,
        placements: Sequence[Placement],
        setup: Packed | None = None,
        preload: Sequence[str] = (),
        patience: float = PATIENCE,
        surroundings: CallerState | None = None,
    ) -> None:
        self.placements = list(placements)
        self._seats = {placement.rank: _LocalWorker(placement) for placement in placements}
        self._setup, self._patience = setup, patience
        self._preload = preload_for(placements, [serve.__module__, *preload])
        self._surroundings = surroundings or CallerState()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._bell).atexit = False
        forkserver.warm_up(self._preload)

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def send(self, rank: int, order: RunJobs) -> None:
        seat = self._seats[rank]
        seat.busy, seat.timeout = True, order.timeout
        seat.board[POSITION], seat.board[STARTED] = NOT_BEGUN, 0.0
        if seat.process:
            seat.process.send(order)

    def dismiss(self, rank: int) -> None:
        if seat := self._seats.pop(rank, None):
            seat.vacate()

    def close(self) -> None:
        seats = list(self._seats.values())
        self._seats.clear()
        for seat in seats:
            if seat.busy or not seat.ready:
                seat.vacate()
        process.stop(seat.process for seat in seats if seat.process)

    def poll(self, timeout: float | None = None) -> list[tuple[int, Event]]:
        seats = list(self._seats.values())
        # One start at a time, so that the first worker is fed while the others are still to come.
        empty = [seat for seat in seats if seat.process is None]
        if empty and (event := self._start(empty[0])):
            return [(empty[0].placement.rank, event)]
        limits = [timeout, 0.0 if empty[1:] else None, *(seat.time_left() for seat in seats)]
        soonest = min((limit for limit in limits if limit is not None), default=None)
        heard = process.wait([seat.process for seat in seats if seat.process], soonest, [self._bell])
        with suppress(BlockingIOError):
            os.eventfd_read(self._bell)
        events = [(seat, self._hear(seat) if seat.process in heard else self._time(seat)) for seat in seats]
        return [(seat.placement.rank, event) for seat, event in events if event]

    def _start(self, seat: _LocalWorker) -> Event | None:
        seat.starts += 1
        arguments = (seat.segment, self._setup, self._patience)
        try:
            seat.process = process.Worker(
                seat.placement, serve, arguments, preload=self._preload, surroundings=self._surroundings
            )
        except (GpujobsError, OSError) as error:
            self.wake()
            return self._failed_to_start(seat, Failure(str(error)))
        return None

    def _failed_to_start(self, seat: _LocalWorker, failure: Failure, most: int = MOST_STARTS) -> Event | None:
        seat.vacate()
        if seat.starts < most:
            return None
        self.dismiss(seat.placement.rank)
        return Left(failure)

    def _hear(self, seat: _LocalWorker) -> Event | None:
        assert seat.process
        try:
            message: Event = seat.process.recv()
        except EOFError:
            return self._bury(seat, seat.process.reap())
        if isinstance(message, Left) and message.failure:
            return self._failed_to_start(seat, message.failure)
        if isinstance(message, Ready):
            seat.ready, seat.starts = True, 0
        elif isinstance(message, JobResults) and message.last:
            seat.busy, seat.losses = False, 0
            if message.spoiled:
                seat.vacate()
        return message

    def _bury(self, seat: _LocalWorker, ending: str) -> Event | None:
        killed = ending.endswith("SIGKILL")
        if not seat.ready:
            failure = Failure(f"the worker {ending} while it was starting")
            return self._failed_to_start(seat, failure, MOST_KILLED_STARTS if killed else MOST_STARTS)
        seat.vacate()
        hint = " (as happens when memory runs out)" if killed else ""
        seat.losses += 1
        position = int(seat.board[POSITION])
        # One that was dead before its order came is not the job's fault, but excusing that must end.
        position = max(position, 0) if seat.losses > MOST_STARTS else position
        return Lost(position, Failure(f"its worker {ending}{hint}", lost=True))

    def _time(self, seat: _LocalWorker) -> Event | None:
        position = seat.board[POSITION]
        left = seat.time_left()
        if left is None or left > 0 or seat.board[POSITION] != position:
            return None
        seat.vacate()
        return Lost(int(position), Failure.timeout(seat.timeout or 0.0))
