"""Hands a plan's blocks and joins to the workers."""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import lru_cache

from gpujobs.inference.model_pool import outcome
from gpujobs.inference.planning.next_work import Assignment, BlockQueue
from gpujobs.inference.planning.plan import Unit
from gpujobs.inference.stages.base import VolumeRun
from gpujobs.inference.worker.jobs import BlockJob, run_job
from gpujobs.loaders.volumes.normalize import Scaling
from gpujobs.scheduler.jobs.engine import Done

JOBS_AHEAD = 6
"""For each worker: how far computing may run ahead of joining, which is what bounds the shards."""
UNITS_IN_A_GPU_JOB = 4
"""Several, so that copying one overlaps computing another."""


class BlockDispatcher:
    """An earlier attempt has made the first `joined` joins, and left the shards in `kept`."""

    def __init__(self, run: VolumeRun, joined: int, kept: set[str]) -> None:
        plan = self._plan = run.plan
        self._run, self._pool, self._first_join = run, run.pool, joined
        first = max(0, joined - plan.lag)
        last = max((int(name.partition("-")[0]) for name in kept), default=joined - 1)
        present = {
            index
            for index in range(first, min(last + 1, plan.count))
            if kept.issuperset(run.shards.names(self._unit(index).shards))
        }
        self._queue = BlockQueue(plan.count, joined, first, present.__contains__)
        self.reused = self._handed_out = first + len(present)
        """The units that need not be computed again."""
        self._join = lru_cache(maxsize=4096)(plan.join)
        self._running: dict[Future[Done], Assignment] = {}

    @property
    def joined(self) -> int:
        return self._queue.joined

    def run(self, scalings: Sequence[Scaling]) -> Iterator[int]:
        """Finish the plan. Yields `joined` when it grows, before any job removes those joins' shards."""
        # Shards that wait for their join may take half of the free disk.
        most_ahead = shutil.disk_usage(self._run.run_dir.path).free // 2 // max(1, self._plan.shard_bytes)
        while (before := self.joined) < self._plan.count:
            self._hand_out(scalings, most_ahead)
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                assignment = self._running.pop(future)
                index = (*assignment.units, assignment.joins.start)[0]
                done = outcome(future, f"block {index} of {self._run.domain.volume.name}", index)
                self._run.reporter.blocks(done, len(assignment.units))
                self._queue.finish(assignment)
            if self.joined != before:
                yield self.joined

    def halt(self) -> None:
        self._pool.halt(list(self._running))

    def _hand_out(self, scalings: Sequence[Scaling], most_ahead: int) -> None:
        workers = max(1, len(self._pool.engine.workers))
        most_units = UNITS_IN_A_GPU_JOB if self._run.manifest.layout.on_gpu else 1
        ahead = max(workers + 1, min(JOBS_AHEAD * workers * most_units, most_ahead))
        while len(self._running) <= workers + workers // 4:
            # Smaller jobs towards the end, so that all workers finish together.
            units = max(1, min(most_units, (self._plan.count - self._handed_out) // (2 * workers)))
            if (assignment := self._queue.take(units, ahead)) is None:
                return
            self._handed_out += len(assignment.units)
            self._running[self._pool.submit(run_job, self._job(assignment, scalings))] = assignment

    def _job(self, assignment: Assignment, scalings: Sequence[Scaling]) -> BlockJob:
        units = [self._unit(index) for index in assignment.units]
        needed = {time: scalings[time] for unit in units for time in unit.times}
        used_up = (shard for index in assignment.acknowledged for shard in self._join(index).shards)
        joins = [self._join(index) for index in assignment.joins]
        return BlockJob(self._run.context, units, needed, joins, self._run.shards.names(used_up))

    def _unit(self, index: int) -> Unit:
        """A unit without the shards for joins that an earlier attempt has made."""
        unit = self._plan.unit(index)
        return replace(unit, shards=tuple(shard for shard in unit.shards if shard.target >= self._first_join))
