"""A job's stretches in one worker.

preparing thread   reads a stretch, sorts and cuts it, and prepares its batches, two ahead
main thread        calls the function, and puts the outputs back into the order of the rows
"""

import contextvars
import copy
import secrets
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import GpujobsError, InputError
from gpujobs.inference.rows.columns import Bad, Columns, Good, as_columns, joined, picked
from gpujobs.inference.rows.sources import Rows, Unreadable
from gpujobs.inference.rows.stored_columns import store
from gpujobs.inference.rows.task import Layout, Task
from gpujobs.kernels.frameworks.predictor import is_out_of_memory
from gpujobs.nested import map_leaves
from gpujobs.scheduler.jobs.worker_loop import taking_a_job
from gpujobs.scheduler.pickling import pack_result
from gpujobs.scheduler.seeding import Seeder
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import keep_heap
from gpujobs.text import listed

T = TypeVar("T")
AHEAD = 2


class Job(NamedTuple):
    start: int
    stop: int
    layout: Layout
    seed: int | None
    goes_on: bool
    """Whether rows after a bad one are still wanted."""
    rows: Any = None
    """None if the worker reads them."""
    folder: Path | None = None
    """Where it may store its outputs."""


@dataclass
class Report:
    pieces: list[Good | Bad] = field(default_factory=list)
    nbytes: int = 0
    """Of its results, and of its rows if they were sent."""
    waited: float = 0.0
    """The seconds in which the function had no batch."""
    lead: float = 0.0
    """Those before its first."""
    halved: bool = False


class BatchError(GpujobsError):
    """A batch fails although each half of it works."""

    def __init__(self, first: int, count: int, failure: Failure) -> None:
        super().__init__(first, count, failure)
        self.first, self.count, self.failure = first, count, failure


class _OutOfMemory(Failure):
    pass


@dataclass
class _Stretch:
    start: int
    rows: Any
    kept: dict[str, list[Any]] = field(default_factory=dict)
    bad: dict[int, Failure] = field(default_factory=dict)
    outputs: list[tuple[list[int], Columns]] = field(default_factory=list)


class _Batch(NamedTuple):
    stretch: _Stretch
    indices: list[int]
    """Within the stretch. None at all marks its end."""
    prepared: Any = None
    failure: Failure | None = None


class RowWorker:
    """It is the worker's `state`. The functions come in one pickle, and so share their script's globals."""

    def __init__(self, task: Task, rows: Rows | None, lone_column: str | None, device: Device) -> None:
        self._task, self._rows, self._lone_column = task, rows, lone_column
        self._refusal: InputError | None = None
        self._preparing, self._seeder = threading.Lock(), Seeder()
        extras: dict[str, Any] = {"device": device}
        keep_heap()
        try:
            if task.setup:
                extras["state"] = task.setup(device)
        except InputError as error:  # which no further try would mend
            self._refusal = error
        self._f, self._prepare, self._sort_by = (
            each and taking_a_job(each, extras) for each in (task.f, task.prepare, task.sort_by)
        )

    def run(self, job: Job) -> Report:
        if self._refusal:
            raise self._refusal
        report = Report()
        if job.seed is None:  # `setup` has left every worker with the same streams
            self._seeder.seed(secrets.randbits(63), job.start)
        # Two threads would draw from the seeded streams in no fixed order.
        overlaps = job.seed is None and (self._prepare or job.rows is None or self._sort_by)
        batches = _ahead(self._batches(job)) if overlaps else self._batches(job)
        try:
            while batch := _timed(batches, report):
                if batch.indices:
                    self._compute(batch, report)
                else:
                    report.pieces += _in_order(batch.stretch)
                    if batch.stretch.bad and not job.goes_on:
                        break
        finally:
            batches.close()
        report.nbytes = pack_result((report.pieces, job.rows)).nbytes
        if job.folder:
            store(report.pieces, job.folder)
        return report

    def _batches(self, job: Job) -> Generator[_Batch, None, None]:
        for start in range(job.start, job.stop, job.layout.stretch):
            stop = min(job.stop, start + job.layout.stretch)
            if job.seed is not None:
                self._seeder.seed(job.seed, start)
            rows = (
                self._rows.read(start, stop) if self._rows else job.rows[start - job.start : stop - job.start]
            )
            stretch = _Stretch(start, rows)
            lengths = self._survey(stretch)
            good = [index for index in range(len(rows)) if index not in stretch.bad]
            for indices in job.layout.batches(good, lengths and picked(lengths, good)):
                yield self._prepared(stretch, indices)
            yield _Batch(stretch, [])

    def _survey(self, stretch: _Stretch) -> list[Any] | None:
        """Take the kept columns, find the rows that are bad already, and return the others' lengths."""
        stretch.kept, lengths = {name: [] for name in self._task.keep}, []
        if not (stretch.kept or self._sort_by or isinstance(stretch.rows, list)):
            return None
        if stretch.kept and not stretch.start:
            self._check_kept(stretch.rows)
        for index, row in enumerate(stretch.rows):
            for name, values in stretch.kept.items():
                values.append(self._cell(row, name))
            if type(row) is Unreadable:
                stretch.bad[index] = Failure(*row)
            if self._sort_by:
                length = None if index in stretch.bad else self._attempt(self._sort_by, row, locked=True)
                if isinstance(length, Failure):
                    stretch.bad[index] = length
                lengths.append(length)
        return lengths if self._sort_by else None

    def _check_kept(self, rows: Any) -> None:
        """A later row may lack a column, but if all of the first do, its name is wrong."""
        readable = [row for row in rows if type(row) is not Unreadable]
        names = {
            name: None
            for row in readable
            for name in (row if isinstance(row, Mapping) else [self._lone_column])
        }
        if readable and (unknown := [name for name in self._task.keep if name not in names]):
            there = listed([*filter(None, names)]) or "none"
            raise InputError(f"there is no column {unknown[0]!r} to keep; the first rows have {there}")

    def _cell(self, row: Any, name: str) -> Any:
        if isinstance(row, Mapping):
            return copy.deepcopy(row.get(name))
        return row if name == self._lone_column and type(row) is not Unreadable else None

    def _prepared(self, stretch: _Stretch, indices: list[int]) -> _Batch:
        # The function may edit its batch before it fails, and then gets those rows again.
        rows = picked(stretch.rows, indices)
        rows = [*map(_own_copy, rows)] if isinstance(rows, list) else rows
        prepared = self._attempt(self._prepare, rows, locked=True) if self._prepare else rows
        return _Batch(stretch, indices, prepared, prepared if isinstance(prepared, Failure) else None)

    def _attempt(self, function: Any, argument: Any, *, locked: bool = False) -> Any:
        """Its result, or its `Failure`, which keeps none of its memory alive."""
        try:
            with self._preparing if locked else nullcontext():
                return function((argument,))
        except Exception as error:
            failure = Failure.of(error)
            if is_out_of_memory(error):
                return _OutOfMemory(**vars(failure))
            if failure.spoils_worker:  # no row can be blamed on a broken device, which is the pool's to mend
                raise
            return failure

    def _compute(self, batch: _Batch, report: Report) -> bool:
        """A batch that fails is halved until its bad rows stand alone. Returns whether any does."""
        stretch, indices = batch.stretch, batch.indices
        output = batch.failure or self._attempt(self._f, batch.prepared)
        if not isinstance(output, Failure):
            stretch.outputs.append((indices, as_columns(output, len(indices))))
            return False
        if len(indices) == 1:
            stretch.bad[indices[0]] = output
            return True
        halves = indices[: len(indices) // 2], indices[len(indices) // 2 :]
        found = [self._compute(self._prepared(stretch, half), report) for half in halves]
        if isinstance(output, _OutOfMemory):
            report.halved = True
        elif not any(found):
            raise BatchError(stretch.start + min(indices), len(indices), output)
        return any(found)


def run_job(job: Job, state: RowWorker) -> Report:
    return state.run(job)


def _own_copy(row: Any) -> Any:
    return row if type(row) in (str, int, float) else map_leaves(_own_array, row)


def _own_array(value: Any) -> Any:
    return (
        value.copy() if isinstance(value, np.ndarray) else value.clone() if hasattr(value, "clone") else value
    )


def _ahead(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, made by another thread. It has the caller's NumPy settings."""
    thread = ThreadPoolExecutor(1, "gpujobs-prepare")
    step: Any = partial(contextvars.copy_context().run, lambda: next(items, None))
    coming = deque(thread.submit(step) for _ in range(AHEAD))
    try:
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(step))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


def _timed(batches: Iterator[_Batch], report: Report) -> _Batch | None:
    began = time.perf_counter()
    batch = next(batches, None)
    report.waited += time.perf_counter() - began
    report.lead = report.lead or report.waited
    return batch


def _in_order(stretch: _Stretch) -> Iterator[Good | Bad]:
    order = [index for indices, _ in stretch.outputs for index in indices]
    columns = joined([columns for _, columns in stretch.outputs]) if order else {}
    places = {index: place for place, index in enumerate(order)}
    for is_bad, group in groupby(range(len(stretch.rows)), stretch.bad.__contains__):
        rows = list(group)
        for indices in [[index] for index in rows] if is_bad else [rows]:
            kept = {name: picked(values, indices) for name, values in stretch.kept.items()}
            if is_bad:
                failure = stretch.bad[indices[0]]
                yield Bad(failure.reason, failure.traceback, failure.cause, kept)
            elif indices == order:
                yield Good(len(order), columns, kept)
            else:
                wanted = [places[index] for index in indices]
                yield Good(
                    len(wanted), {key: picked(column, wanted) for key, column in columns.items()}, kept
                )
