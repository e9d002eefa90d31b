"""Hands a plan's units and joins to the workers, and keeps the record of how far they are."""

import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from gpujobs.inference.manifest import Record
from gpujobs.inference.planning.next_work import Errand, Frontier
from gpujobs.inference.planning.plan import Block, Patches, Plan
from gpujobs.inference.planning.resource_estimate import JOBS_AHEAD, RUN_ON_GPU
from gpujobs.inference.session import Session, outcome
from gpujobs.inference.worker.context import Task
from gpujobs.inference.worker.jobs import Job, run_job
from gpujobs.loaders.volumes.normalize import Scaling
from gpujobs.log.files import sync
from gpujobs.log.rundir import RunDir
from gpujobs.scheduler.jobs.engine import Done

SYNC_INTERVAL = 30.0
"""Seconds of work that a power cut can cost."""


class Driver:
    def __init__(self, session: Session, run: RunDir, record: Record, plan: Plan, task: Task) -> None:
        self._session, self._run, self._record, self._plan, self._task = session, run, record, plan, task
        self._start, sound = record.progress(run)
        if not sound:
            shutil.rmtree(task.shards.path, ignore_errors=True)
        self._present = self._units_present(task.shards.keep_from(self._start))
        first = max(0, self._start - plan.lag)
        self._frontier = Frontier(plan.count, self._start, first, self._present.__contains__)
        self.reused = first + len(self._present)
        """Units that an earlier attempt has computed."""
        self._join = lru_cache(maxsize=4096)(plan.join)
        self._flying: dict[Future[Done], Errand] = {}
        self._handed = self.reused

    def _units_present(self, names: set[str]) -> set[int]:
        """Those that have left every shard that is still needed."""
        last = max((int(name.partition("-")[0]) for name in names), default=self._start - 1)
        present = set()
        for index in range(max(0, self._start - self._plan.lag), min(last + 1, self._plan.count)):
            if names.issuperset(self._task.shards.names(self._unit(index).shards)):
                present.add(index)
        return present

    def _unit(self, index: int) -> Block | Patches:
        """Without the shards for joins that an earlier attempt has made."""
        unit = self._plan.unit(index)
        return replace(unit, shards=tuple(shard for shard in unit.shards if shard.target >= self._start))

    def drive(
        self, scalings: Sequence[Scaling], most_ahead: int, report: Callable[[Done, int], None]
    ) -> None:
        """Finish the plan. `report` gets each job's outcome and its number of units."""
        record, run = self._record, self._run
        record.note_progress(run, self._start)
        if record.at_rest:
            record.at_rest = False
            record.write(run)
        with ThreadPoolExecutor(1, "gpujobs-sync") as background:
            try:
                self._loop(scalings, most_ahead, report, background)
            except BaseException:
                self._session.halt(list(self._flying))
                background.shutdown()
                with suppress(OSError):  # the disk may be why we stop
                    self._rest()
                raise

    def _loop(
        self,
        scalings: Sequence[Scaling],
        most_ahead: int,
        report: Callable[[Done, int], None],
        background: ThreadPoolExecutor,
    ) -> None:
        syncing: Future[None] | None = None
        due, frontier = time.monotonic() + SYNC_INTERVAL, self._frontier
        while frontier.joined < self._plan.count:
            self._hand_out(scalings, most_ahead)
            before = frontier.joined
            for future in wait(self._flying, return_when=FIRST_COMPLETED).done:
                errand = self._flying.pop(future)
                index = (*errand.units, errand.joins.start)[0]
                report(
                    outcome(future, f"block {index} of {self._task.volume.name}", index), len(errand.units)
                )
                frontier.finish(errand)
            if frontier.joined != before:  # before any job is told to remove those joins' shards
                self._record.note_progress(self._run, frontier.joined)
            if time.monotonic() > due and not self._run.temporary and (syncing is None or syncing.done()):
                if syncing:
                    syncing.result()
                syncing, due = (
                    background.submit(self._sync, frontier.joined),
                    time.monotonic() + SYNC_INTERVAL,
                )

    def _hand_out(self, scalings: Sequence[Scaling], most_ahead: int) -> None:
        workers = max(1, len(self._session.engine.workers))
        longest = RUN_ON_GPU if self._task.layout.on_gpu else 1
        ahead = max(workers + 1, min(JOBS_AHEAD * workers * longest, most_ahead))
        while len(self._flying) <= workers + workers // 4:
            # Shorter runs towards the end, so that all workers finish together.
            run = max(1, min(longest, (self._plan.count - self._handed) // (2 * workers)))
            if (errand := self._frontier.take(run, ahead)) is None:
                return
            self._handed += len(errand.units)
            self._flying[self._session.submit(run_job, self._job(errand, scalings))] = errand

    def _job(self, errand: Errand, scalings: Sequence[Scaling]) -> Job:
        units = [self._unit(index) for index in errand.units]
        times = {
            t for unit in units for t in ([unit.time] if isinstance(unit, Block) else range(len(scalings)))
        }
        sweep = self._task.shards.names(shard for index in errand.sweep for shard in self._join(index).shards)
        joins = [self._join(index) for index in errand.joins]
        return Job(self._task, units, {t: scalings[t] for t in sorted(times)}, joins, sweep)

    def _sync(self, joined: int, *, at_rest: bool = False) -> None:
        for result in self._task.results:
            result.sync()
        self._record.synced, self._record.at_rest = joined, at_rest
        self._record.write(self._run)

    def _rest(self) -> None:
        """Leave the run so that another host can continue it, as after Slurm's SIGTERM."""
        if not self._run.temporary:
            self._record.note_progress(self._run, self._frontier.joined)
            for name in self._task.shards.keep_from(self._frontier.joined):
                sync(self._task.shards.path / name)
            self._sync(self._frontier.joined, at_rest=True)
