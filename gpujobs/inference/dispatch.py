"""Hands a plan's blocks to the workers, and carries word of the shards that they send each other."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from gpujobs.errors import JobError
from gpujobs.grouping import by_key
from gpujobs.inference.model_pool import outcome
from gpujobs.inference.planning.next_work import Assignment, BlockQueue, Part
from gpujobs.inference.stages.base import VolumeRun
from gpujobs.inference.worker.jobs import BlockJob, JobReport
from gpujobs.inference.worker.shards import Outbox, Parcel
from gpujobs.inference.worker.state import close_volume, run_job
from gpujobs.loaders.volumes.normalize import AnyScaling
from gpujobs.scheduler.jobs.dispatcher import PoolClosedError
from gpujobs.scheduler.jobs.engine import Done
from gpujobs.scheduler.workers.waiting import first_ended

UNITS_AHEAD = 6
"""For each worker: how far it may run ahead of a slow one, beyond the layer or row that they divide."""
WORTH_SHARING = 10.0
"""Seconds. One of many volumes gets the workers that are left over only if it needs longer than this."""
MOST_SETBACKS = 5
"""For each worker: so many deaths with no block computed or written in between end the run."""


class BlockDispatcher:
    """An earlier attempt has made the joins before `joined` and those in `beyond`."""

    def __init__(self, run: VolumeRun, joined: int, beyond: Sequence[int], *, trust_files: bool) -> None:
        self._run, self._pool, self._plan = run, run.pool, run.plan
        self._parcels = self._left_in_files(joined, beyond) if trust_files else {}
        self._outboxes: dict[Part, Outbox] = {}
        """Shared memory is freed once no part refers to it."""
        self.queue = BlockQueue(run.plan, joined, beyond, self._parcels.keys())
        self._running: dict[Future[Done], Assignment] = {}
        self._used: set[int] = set()
        self._computed, self._setbacks, self._began = 0, 0, time.monotonic()

    def remove_other_files(self) -> None:
        """Those of shards that aren't needed, or can't be believed."""
        self._run.shards.keep_only(name for each in self._parcels.values() for name in self._files(each))

    def run(self, scalings: Sequence[AnyScaling]) -> Generator[None, None, None]:
        """Finish the plan. Yields whenever more joins are done."""
        with self._pool.shares.admitted(self._plan.seam_bytes / self._seam_budget()) as workers:
            self._began = time.monotonic()
            while self.queue.joined < self._plan.count:
                self._hand_out(workers, scalings)
                assert self._running or self.queue.joined == self._plan.count
                ended = first_ended(self._running)
                if sum(len(self._take_in(future).written) for future in ended):
                    yield
        self._close()

    def halt(self) -> None:
        """Return once no worker can write anything more. Other volumes' workers are spared."""
        if self._pool.overall is None:
            self._pool.engine.dispatcher.close(kill=True)
        wait([future for future in self._running if not future.cancel()])
        wait(self._close())

    def _left_in_files(self, joined: int, beyond: Sequence[int]) -> dict[Part, list[Parcel]]:
        """The parts of unfinished joins of which an earlier attempt has left every file."""
        found: dict[Part, list[Parcel]] = {}
        for target, names in self._run.shards.names_by_target().items():
            if joined <= target < self._plan.count and target not in beyond:
                parts = _by_part(map(Parcel, self._plan.join(target).shards))
                found |= {part: each for part, each in parts.items() if names.issuperset(self._files(each))}
        return found

    def _close(self) -> list[Future[Done]]:
        with suppress(PoolClosedError):
            return [
                self._pool.submit(close_volume, self._run.context.token, rank=n, light=True)
                for n in self._used
            ]
        return []

    def _hand_out(self, workers: Callable[[bool], list[int]], scalings: Sequence[AnyScaling]) -> None:
        left = self._plan.count - self.queue.reused - self._computed
        is_long = (
            self._computed > 0 and (time.monotonic() - self._began) / self._computed * left > WORTH_SHARING
        )
        while not (ranks := workers(is_long)):
            self._pool.load_model()  # which waits for a worker, or says why there will be none
        self.queue.use(ranks)
        ahead, lead = self._limits(len(ranks))
        for rank in ranks:
            if assignment := self.queue.take(rank, ahead, lead):
                self._used.add(rank)
                job = self._job(assignment, scalings)
                future = self._pool.submit(run_job, job, rank=rank, light=assignment.unit is None)
                self._running[future] = assignment

    def _seam_budget(self) -> int:
        """That of all devices together."""
        devices = {(each.host, each.gpu) for each in self._pool.engine.workers}
        return max(1, len(devices)) * max(1, self._run.manifest.layout.seam_budget, self._plan.seam_bytes)

    def _limits(self, workers: int) -> tuple[int, int]:
        """The lead is a layer or a row. Short of memory it is less, and more shards are sent."""
        layout, plan, cycle = self._run.manifest.layout, self._plan, self._plan.cycle(workers)
        spare = self._seam_budget() - plan.seam_bytes - (0 if layout.on_gpu else workers * layout.unit_bytes)
        lead = min(cycle, max(2 * workers, spare // max(1, plan.shard_bytes)))
        ahead = lead + UNITS_AHEAD * workers
        return ahead, lead if plan.lag else ahead

    def _job(self, assignment: Assignment, scalings: Sequence[AnyScaling]) -> BlockJob:
        units = {n: self._plan.unit(n) for n in (assignment.unit, assignment.upcoming) if n is not None}
        needed = {time: scalings[time] for unit in units.values() for time in unit.times}
        joins = {target: self._plan.join(target) for target in assignment.opened}
        parcels = [parcel for part in assignment.delivered for parcel in self._parcels[part]]
        outbox = self._outbox(assignment)
        return BlockJob(assignment, self._run.context, units, needed, joins, parcels, outbox)

    def _outbox(self, job: Assignment) -> Outbox | None:
        """Without one, what a worker sends goes to files."""
        if job.unit is None or not job.sent or job.stores or not self._pool.engine.local:
            return None
        outbox = Outbox(self._plan.shard_bytes, len(self._run.shards.names(self._plan.unit(job.unit).shards)))
        # A worker that stands in for a dead one sends the kept parts too.
        self._outboxes |= {Part(n, job.unit): outbox for n in job.sent | job.kept}
        return outbox

    def _take_in(self, future: Future[Done]) -> JobReport:
        assignment = self._running.pop(future)
        index = self.queue.joined if assignment.unit is None else assignment.unit
        done = outcome(future, what := f"block {index} of {self._run.domain.volume.name}", index)
        report: JobReport = done.value
        sent = _by_part(report.sent)
        self._parcels |= sent
        for part in self.queue.finish(assignment, sent, report.written, lost=report.lost):
            self._run.shards.spent(self._files(self._parcels.pop(part, [])))
            self._outboxes.pop(part, None)
        count = int(assignment.unit is not None and not assignment.is_repeat)
        self._computed += count
        self._run.reporter.blocks(done, count)
        # The pool sees no such failure, since a job that it runs again has no sums to work on.
        self._setbacks = self._setbacks + report.lost if assignment.unit is None and not report.written else 0
        if self._setbacks > MOST_SETBACKS * len(self._used):
            raise JobError(f"{what} failed: workers keep dying as they add up or write its sums", index)
        return report

    def _files(self, parcels: list[Parcel]) -> list[str]:
        return self._run.shards.names(parcel.shard for parcel in parcels if parcel.shared is None)


def _by_part(parcels: Iterable[Parcel]) -> dict[Part, list[Parcel]]:
    return by_key(parcels, lambda parcel: Part(parcel.shard.target, parcel.shard.source))
