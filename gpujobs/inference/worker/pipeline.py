"""One volume's blocks in one worker. Reading, the model and writing overlap, also from one job to the next.

    reading thread   the next unit, and other workers' shards --> pinned memory --> device
    main thread      queues the model and the additions, and never looks at a value
    writing thread   waits for those, checks them, and downloads shards to send and finished values to write

A GPU still has a job's work queued when the job returns, so it isn't idle while the next is handed out.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from gpujobs.errors import InputError
from gpujobs.inference.planning.plan import Shard
from gpujobs.inference.worker.jobs import BlockJob, Computed, JobReport, Work
from gpujobs.inference.worker.joins import OpenJoin
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.frameworks.predictor import is_out_of_memory

PATIENCE = 0.02
"""A job waits for its own writes for this share of its time. Reported at once, they outlast a kill."""

Shards = list[tuple[Shard, list[Any]]]


class _Task(NamedTuple):
    """Work of the writing thread."""

    serial: int
    mark: Any
    report: Future[JobReport]


class Pipeline:
    def __init__(self, runner: BatchRunner) -> None:
        self.serial = 0
        """The number of jobs that it has had."""
        self._runner, self._arrays = runner, runner.ensemble.arrays
        self._reader, self._writer = (ThreadPoolExecutor(1, f"gpujobs-{name}") for name in ("read", "write"))
        self._read_ahead: dict[int, Future[Work]] = {}
        self._joins: dict[int, OpenJoin] = {}
        self._tasks: deque[_Task] = deque()
        self._drained, self._spilled = True, False
        self._unchecked: list[Callable[[], list[str]]] = []
        """Checks for which the writing thread found no memory. Only the main thread can make room."""

    def run(self, job: BlockJob) -> JobReport:
        report, began = JobReport(), time.perf_counter()
        self._compute_and_join(job, report)
        self.serial += 1
        last = self._tasks[-1].serial if job.assignment.upcoming is None and self._tasks else self.serial - 2
        self._collect(report, last, PATIENCE * (time.perf_counter() - began))
        return report

    def run_alone(self, job: BlockJob) -> JobReport:
        """Send all the unit's shards, for want of the sums that they were to be added to."""
        given = job.assignment
        alone = replace(given, kept=frozenset(), sent=given.sent | given.kept, upcoming=None)
        try:
            report = self.run(replace(job, assignment=alone, joins={}, parcels=[]))
        finally:
            self.close()
        report.lost = True
        report.notes.append(f"a worker was lost, so its sums for {job.context.volume.name} are made again")
        return report

    def drain(self) -> bool:
        """Wait until the writing thread holds nothing on the device. False if that was so already."""
        if self._drained or not self._arrays.is_gpu:
            return False
        self._drained = True
        wait([task.report for task in self._tasks])
        return True

    def spill(self) -> bool:
        """From now on, keep the sums that wait on the host. False if that frees nothing."""
        if self._spilled or not self._arrays.is_gpu:
            return False
        self._spilled = True
        for join in self._joins.values():
            join.spill()
        return True

    def close(self) -> None:
        """Return once nothing more can be written."""
        self._writer.shutdown(cancel_futures=True)
        self._reader.shutdown(cancel_futures=True)
        self._arrays.wait(self._arrays.mark())  # the device may still be reading what was uploaded

    def _compute_and_join(self, job: BlockJob, report: JobReport) -> None:
        unit, upcoming, runner = job.assignment.unit, job.assignment.upcoming, self._runner
        read, self._read_ahead = self._read_ahead, {}
        if unit is not None and unit not in read:
            read = {unit: self._reader.submit(job.load, unit, self._arrays)}
        received = self._reader.submit(self._receive, job)
        if upcoming is not None:
            self._read_ahead = {upcoming: self._reader.submit(job.load, upcoming, self._arrays)}
        own: Shards = []
        if unit is not None:
            with report.timing("read"):
                work = self._loaded(read.pop(unit), partial(job.load, unit, self._arrays))
            with report.timing("compute"):
                own = self._compute(job, work, job.units[unit].shards)
            checked = self._tasks[-1].report
        with report.timing("exchange"):
            others = self._loaded(received, partial(self._receive, job))
        with report.timing("compute"):
            self._joins |= {n: OpenJoin(join, runner, spilled=self._spilled) for n, join in job.joins.items()}
            for shard, arrays in (*others, *own):
                self._joins[shard.target].add(shard, arrays)
            whole = sorted(
                {shard.target for shard, _ in (*others, *own) if self._joins[shard.target].is_whole}
            )
            finished = {n: runner.retrying(partial(self._finished, job, self._joins[n])) for n in whole}
            self._later(self._write, job, {n: (self._joins.pop(n).join, finished[n]) for n in whole}, others)
        if unit is not None and not self._arrays.is_gpu:
            with report.timing("exchange"):
                wait([checked])  # so that two blocks never take the host's memory at once

    def _loaded(self, reading: Future[Any], again: Callable[[], Any]) -> Any:
        """What didn't fit while the model was at work may well fit now."""
        error = reading.exception()
        return self._runner.retrying(again) if error and is_out_of_memory(error) else reading.result()

    def _receive(self, job: BlockJob) -> Shards:
        opened = zip(job.parcels, job.context.shards.open(job.parcels), strict=True)
        return [(each.shard, [*map(self._arrays.upload, arrays)]) for each, arrays in opened]

    def _compute(self, job: BlockJob, work: Work, shards: tuple[Shard, ...]) -> Shards:
        """The shards that stay here. The others are on their way when this returns."""
        kept = [shard for shard in shards if shard.target in job.assignment.kept]
        sent = [shard for shard in shards if shard.target in job.assignment.sent]
        doubts = self._runner.ensemble.doubts

        def attempt() -> tuple[Computed, Shards]:
            doubts.clear()
            computed = work.compute(self._runner, [*sent, *kept])
            return computed, [*zip(sent, map(self._compact, computed.arrays), strict=False)]

        computed, outgoing = self._runner.retrying(attempt)
        self._later(self._send, job, outgoing, doubts.copy(), computed.check)
        return [*zip(kept, computed.arrays[len(sent) :], strict=True)]

    def _finished(self, job: BlockJob, join: OpenJoin) -> dict[int, list[Any]]:
        parts = job.context.joined(self._arrays.xp, join.join, join.totals())
        return {part: self._compact(arrays) for part, arrays in parts.items()}

    def _compact(self, arrays: list[Any]) -> list[Any]:
        """Ready for a download, which would otherwise need memory at a moment when it can't back off."""
        return [*map(self._arrays.xp.ascontiguousarray, arrays)] if self._arrays.is_gpu else arrays

    def _later(self, step: Callable[..., None], *args: Any) -> None:
        """A step for the writing thread, after the device's work so far. Till then, `args` stay alive."""
        mark, report = self._arrays.mark(), JobReport()

        def task(*args: Any) -> JobReport:
            with self._arrays.after(mark):
                step(report, *args)
            return report

        self._drained = False
        self._tasks.append(_Task(self.serial, mark, self._writer.submit(task, *args)))

    def _send(self, report: JobReport, job: BlockJob, shards: Shards, doubts: Any, check: Any) -> None:
        for condition, reason in doubts:
            if condition:
                raise InputError(reason)
        try:
            report.notes += check()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._unchecked.append(check)
        on_host = [(shard, [*map(self._arrays.download, arrays)]) for shard, arrays in shards]
        report.sent += job.context.shards.send(on_host, job.outbox)

    def _write(self, report: JobReport, job: BlockJob, finished: dict[int, Any], _uploaded: Shards) -> None:
        for target, (join, parts) in finished.items():
            job.context.write(
                join, {part: [*map(self._arrays.download, each)] for part, each in parts.items()}
            )
            report.written.append(target)

    def _collect(self, report: JobReport, last: int, patience: float) -> None:
        """Take in the tasks of the jobs up to `last`, and any later ones that end within `patience`."""
        deadline = time.monotonic() + patience
        while self._tasks:
            task = self._tasks[0]
            if task.serial <= last:
                with report.timing("compute"):
                    self._arrays.wait(task.mark)
            with report.timing("write"):
                if not wait([task.report], None if task.serial <= last else deadline - time.monotonic()).done:
                    return
            done = self._tasks.popleft().report.result()
            while self._unchecked:
                report.notes += self._runner.retrying(self._unchecked.pop())
            report.notes += done.notes
            report.sent += done.sent
            report.written += done.written
