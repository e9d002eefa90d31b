"""Hands stretches to the workers, and gives their outputs back in the order of the rows."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError, JobError
from gpujobs.inference.rows.kept_work import KeptWork, Pieces, any_bad
from gpujobs.inference.rows.sources import Rows
from gpujobs.inference.rows.task import Layout
from gpujobs.inference.rows.worker import BatchError, Job, Report, run_job
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done, Engine
from gpujobs.scheduler.jobs.file_use import WithFiles
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.waiting import first_ended, result_of

JOB_SECONDS, JOB_BYTES, GROWTH = 2.0, 4 << 20, 4
"""A job is sized to take so long and to carry so much at most. A kill loses one for each worker."""
LEADS, LONGEST_SECONDS = 10, 10.0
"""Nothing overlaps the preparing of a job's first batch. So a job lasts so many of those, up to a limit."""
RUNNING, HELD = 2, 6
"""For each worker: the jobs that are handed out, and those that may wait for an earlier one besides."""
HALVED = (
    "a batch didn't fit the memory and was halved, which may change the last bits; give a smaller batch size"
)


@dataclass(eq=False)
class _Part:
    start: int
    stop: int
    digest: bytes = b""
    pieces: Pieces | None = None
    worker: str = ""


class RowDispatcher:
    def __init__(
        self, engine: Engine, rows: Rows, first: Job, kept: KeptWork | None, tracker: Tracker
    ) -> None:
        self._engine, self._rows, self._template = engine, rows, first
        self._kept, self._tracker = kept, tracker
        self._layout: Layout = first.layout
        self._kept_starts = sorted(kept.ranges) if kept else []
        self._parts: deque[_Part] = deque()
        self._running: dict[Future[Done], _Part] = {}
        self._next, self._stretches, self._is_read, self._has_halved = 0, 1, False, False

    def parts(self) -> Iterator[tuple[Pieces, str]]:
        """Each with the worker that made it."""
        while self._hand_out():
            waits = self._parts[0].pieces is None
            for future in first_ended(self._running) if waits else wait(self._running, 0).done:
                self._take_in(future)
            if (pieces := self._parts[0].pieces) is not None:
                yield pieces, self._parts.popleft().worker

    def _hand_out(self) -> bool:
        workers = max(1, len(self._engine.workers), self._engine.dispatcher.capacity)
        while (
            not self._is_read
            and len(self._running) < RUNNING * workers
            and len(self._parts) < (RUNNING + HELD) * workers
        ):
            self._add_part(workers)
        return bool(self._parts)

    def _add_part(self, workers: int) -> None:
        start, count, kept = self._next, self._rows.count, self._kept
        stop = self._end_of_part(start, workers)
        rows = self._rows.read(start, stop) if count is None else None
        part = _Part(start, min(stop, start + len(rows) if rows is not None else count or 0))
        self._next, self._is_read = part.stop, part.stop < stop or part.stop == count
        if part.stop == start:
            return
        self._parts.append(part)
        if kept:
            part.digest = kept.digest(rows)
            if (pieces := kept.load(start, part.digest)) is not None:
                part.pieces = pieces
                self._tracker.advance((part.stop - start) * kept.checks_parts)
                return
        if rows is None and not self._rows.in_workers:
            rows = self._rows.read(start, part.stop)
        job = self._template._replace(start=start, stop=part.stop, rows=rows)
        self._running[self._engine.submit_unit(run_job, job)] = part

    def _end_of_part(self, start: int, workers: int) -> int:
        """Towards the end parts shrink, so that the workers finish together."""
        stretch, count = self._layout.stretch, self._rows.count
        if self._kept and start in self._kept.ranges:
            return -(-self._kept.ranges[start] // stretch) * stretch
        fair = self._stretches if count is None else (count - start) // (2 * RUNNING * workers * stretch)
        later = self._kept_starts[(place := bisect_right(self._kept_starts, start)) : place + 1]
        return min([start + stretch * max(1, min(self._stretches, fair)), *later])

    def _take_in(self, future: Future[Done]) -> None:
        part = self._running.pop(future)
        done = outcome(future, self._rows, part.start, part.stop)
        report: Report = done.value.value if type(done.value) is WithFiles else done.value
        part.pieces, part.worker, count = report.pieces, done.worker, part.stop - part.start
        if not self._template.goes_on and any_bad(report.pieces):
            self._is_read = True  # it has stopped at that row, and so will the run
            return
        if self._kept:
            self._kept.save(part.start, part.stop, part.digest, report.pieces)
        seconds = max(done.end - done.start, 1e-6)
        self._stretches = max(1, int(count / self._layout.stretch * growth(report, seconds)))
        waited = min(seconds, report.waited)
        self._tracker.work(done.worker, count, done.start, done.end, read=waited, compute=seconds - waited)
        self._tracker.advance(count)
        if report.halved and not self._has_halved:
            self._has_halved = True
            self._tracker.note(HALVED)


def growth(report: Report, seconds: float) -> float:
    """How many times larger than this one the next job is to be."""
    wanted = max(JOB_SECONDS, min(LEADS * report.lead, LONGEST_SECONDS))
    return min(GROWTH, wanted / seconds, JOB_BYTES / report.nbytes)


def outcome(future: Future[Done], rows: Rows, start: int, stop: int) -> Done:
    """A job's result, or its failure in terms of rows."""
    try:
        return result_of(future)
    except JobError as failed:
        error: Any = failed
    if isinstance(cause := error.__cause__, InputError):
        raise cause
    if isinstance(cause, BatchError):
        subject = f"a batch of {cause.count} rows from {rows.place(cause.first)} on, whose halves work,"
        raise cause.failure.error(cause.first, error.device, subject).like_its_cause()
    if error.index < 0:  # no worker could start
        raise error.like_its_cause()
    subject = f"one of the {stop - start:,} rows from {rows.place(start)} on"
    raise Failure(error.reason, error.traceback).error(start, error.device, subject) from cause
