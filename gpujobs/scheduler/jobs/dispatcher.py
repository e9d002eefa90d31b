"""The thread between those who have jobs and the workers.

    callers ── Batch ──> Dispatcher ── Order ──> Crew (local processes, or a cluster) ──> workers
    Series <── Outcomes ──┘  │  └───── Event ─────┘
                          Schedule

A worker holds one batch at a time, so any idle worker can take whatever waits. Other threads only leave
requests in the inbox; everything else here belongs to the dispatcher's thread.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.jobs.job_queue import JobBatch, JobQueue, next_batch_size
from gpujobs.scheduler.jobs.messages import Backend, Event, JobResults, Joined, Left, Lost, Ready, RunJobs
from gpujobs.scheduler.jobs.submission import Outcomes, Submission
from gpujobs.scheduler.pickling import NUMBERS, Packed
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import note


class PoolClosedError(GpujobsError, RuntimeError):
    """The pool has been shut down. It is a `RuntimeError`, as from any `Executor`."""


@dataclass
class _WorkerState:
    placement: Placement
    ready: bool = False
    batch: JobBatch[Submission] | None = None
    """The part of its order that it has not reported on."""
    reported: int = 0
    seconds: float = 0.0
    heard: float = 0.0
    """When it last got an order or reported."""
    recipe: Packed | None = None


class Dispatcher:
    """Runs batches on a crew. It aims at batches of `batch_seconds`."""

    def __init__(self, crew: Backend, batch_seconds: float) -> None:
        self.workers: tuple[Placement, ...] = ()
        self.note: Callable[[str], None] = note
        self._crew, self._batch_seconds = crew, batch_seconds
        self._schedule: JobQueue[Submission] = JobQueue()
        self._members: dict[int, _WorkerState] = {}
        self._inbox: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._closing = self._killed = self._ended = False
        self._broken: BaseException | None = None
        self._warnings: list[str] = []
        for placement in crew.placements:
            self._join(placement)
        self._thread = threading.Thread(target=self._run, name="gpujobs-dispatcher", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # Ctrl-C while this waits for the thread, which nobody could stop later
            self.close(kill=True, wait=False)
            raise

    def add(self, batch: JobBatch[Submission]) -> None:
        with self._lock:
            if self._closing:
                raise PoolClosedError("the pool has been shut down")
            self._request(partial(self._schedule.add, batch))

    def withdraw(self, series: Submission | None = None) -> None:
        """Cancel the waiting jobs of one series, or of all."""
        if self._ended:  # an unfinished `imap` asks this as late as the interpreter's own end
            return
        self._request(partial(self._schedule.remove, lambda each: series in (None, each) and each.cancel()))

    def close(self, *, kill: bool = False, wait: bool = True) -> None:
        """End the workers once their jobs are done or, with `kill`, now."""
        with self._lock:
            self._closing = True
            self._killed |= kill
        self._crew.wake()
        if wait and threading.current_thread() is not self._thread:
            try:
                self._thread.join()
            except BaseException:
                if not kill:
                    self.close(kill=True)
                raise

    def _request(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        self._crew.wake()

    def _run(self) -> None:
        ending: BaseException = PoolClosedError("the pool was shut down before the job had ended")
        try:
            while self._step():
                for rank, event in self._crew.poll():
                    if isinstance(event, Joined):
                        self._join(event.placement)
                    elif rank in self._members:
                        self._handle(self._members[rank], event)
        except BaseException as error:
            ending = error if isinstance(error, GpujobsError) else GpujobsError(f"the pool failed: {error!r}")
            ending.__cause__ = None if ending is error else error
        with self._lock:
            self._closing = self._ended = True
        try:
            self._crew.close()
        finally:
            self._abort_all(ending)

    def _step(self) -> bool:
        """Take in requests and feed the idle workers. False once it is time to end."""
        closing = self._closing  # read first: whatever was added before it is in the inbox
        self._read_inbox()
        if self._killed:
            return False
        if self._broken:
            self._abort_all(self._broken)
        for member in self._members.values():
            if member.ready and member.batch is None:
                self._feed(member)
        return not closing or bool(self._schedule) or any(m.batch is not None for m in self._members.values())

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _feed(self, member: _WorkerState) -> None:
        while batch := self._schedule.take(member.placement.rank):
            series = batch.series
            if series.begin():
                recipe = None if member.recipe is series.recipe else series.recipe
                member.batch, member.recipe, member.reported, member.seconds = batch, series.recipe, 0, 0.0
                member.heard = time.time()
                self._crew.send(
                    member.placement.rank, RunJobs(recipe, batch.indices, batch.jobs, series.timeout)
                )
                return

    def _abort_all(self, error: BaseException) -> None:
        self._read_inbox()
        if self._killed:
            self._schedule.remove(lambda series: series.cancel())
        running = [member.batch for member in self._members.values() if member.batch]
        for batch in (*running, *self._schedule.remove(lambda _: True)):
            batch.series.abort(error)

    def _join(self, placement: Placement) -> None:
        self._members[placement.rank] = _WorkerState(placement)
        self._schedule.join(placement.rank, placement.gpu or str(placement.device.id))
        self.workers = (*self.workers, placement)

    def _remove(self, member: _WorkerState) -> None:
        if member.batch:
            self._schedule.put_back(member.batch)
        del self._members[member.placement.rank]
        self._schedule.leave(member.placement.rank)
        self.workers = tuple(other.placement for other in self._members.values())

    def _handle(self, member: _WorkerState, event: Event) -> None:
        if isinstance(event, JobResults):
            self._take_report(member, event)
        elif isinstance(event, Ready):
            member.ready, member.recipe = True, None
        elif isinstance(event, Lost):
            self._take_loss(member, event)
        elif isinstance(event, Left):
            self._remove(member)
            if event.failure and self._members:
                self._warnings.append(f"{member.placement.label} is retired: {event.failure.reason}")
            elif event.failure:
                self._broken = event.failure.error(-1, member.placement.label)
        # Held back until some worker runs: if none ever does, the error says it all.
        while self._warnings and any(other.ready for other in self._members.values()):
            self.note(self._warnings.pop(0))

    def _take_report(self, member: _WorkerState, report: JobResults) -> None:
        assert member.batch is not None
        batch, count = member.batch, len(report.values)
        kept = len(batch) - report.returned
        self._schedule.put_back(batch.part(kept))
        member.reported += count
        member.heard = time.time() if count else member.heard
        member.seconds += report.end - report.start if count else 0.0
        series = batch.series
        if report.returned:
            series.batch_size = 1
        elif report.last and series.batched:
            size = next_batch_size(series.batch_size, member.reported, member.seconds, self._batch_seconds)
            series.batch_size = size
        if count:
            self._settle(member, batch.part(0, count), report.values, report.start, report.end)
        member.batch = None if report.last else batch.part(count, kept)
        member.ready = not report.spoiled

    def _take_loss(self, member: _WorkerState, loss: Lost) -> None:
        batch, member.batch, member.ready = member.batch, None, False
        if batch:
            place = 0 if loss.position is None else loss.position - member.reported
            self._schedule.put_back(batch.part(max(place + 1, 0)))
            self._schedule.put_back(batch.part(0, max(place, 0)))
            if 0 <= place < len(batch):
                self._settle(member, batch.part(place, place + 1), [loss.failure], member.heard, time.time())

    def _settle(
        self, member: _WorkerState, batch: JobBatch[Submission], values: list[Any], start: float, end: float
    ) -> None:
        """Deliver what has ended for good, and have the rest run again."""
        rank, label = member.placement.rank, member.placement.label
        indices, errors, nbytes, failures = batch.indices, [], 0, 0
        if not NUMBERS.issuperset(map(type, values)):
            indices, received, values = [], values, []
            for place, (index, value) in enumerate(zip(batch.indices, received, strict=True)):
                size = value.nbytes if type(value) is Packed else 0
                if type(value := _unpacked(value)) is Failure:
                    failures += 1
                    if self._schedule.failed(rank, batch.part(place, place + 1), value.lost):
                        continue
                    value = value.error(index, label)
                    errors.append(value)
                nbytes += size
                indices.append(index)
                values.append(value)
        if failures < len(batch):
            self._retire(self._schedule.succeeded(rank, batch))
        batch.series.deliver(Outcomes(indices, values, errors, label, start, end, nbytes))

    def _retire(self, ranks: list[int]) -> None:
        for rank in ranks:
            member = self._members[rank]
            self._crew.dismiss(rank)
            self._remove(member)
            self.note(f"{member.placement.label} is retired: jobs keep failing there, and succeed elsewhere")


def _unpacked(value: Any) -> Any:
    try:
        return value.unpack() if type(value) is Packed else value
    except Exception as error:
        return Failure.of(error, "its result could not be unpickled")
