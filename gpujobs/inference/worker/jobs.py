"""A worker's side of inference: its loaded model, and the jobs that it is given."""

import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.inference.planning.plan import Join, Unit
from gpujobs.inference.worker.context import JobContext, LoadedUnit
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes.normalize import NormalizedVolume, Scaling
from gpujobs.scheduler.workers.startup import keep_heap, limit_threads


class WorkerState:
    """A worker's `state`. The model is loaded by the first job that needs it, so its errors are a job's."""

    def __init__(self, model: ResolvedModel, device: Device) -> None:
        self._model, self._device = model, device
        self._runner: BatchRunner | None = None
        self._threads = 0
        keep_heap()

    def runner(self, threads: int) -> BatchRunner:
        """`threads` is the run's, which may have begun on another device list: the last bits depend on it."""
        if self._runner is None or threads != self._threads:
            self._runner = None
            with _collector_paused():
                self._runner = BatchRunner(Ensemble(self._model, self._device, threads))
            self._threads = threads
            limit_threads(threads)
        return self._runner


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing a framework makes many objects that all stay, and needn't be searched for cycles."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@dataclass(frozen=True)
class BlockJob:
    context: JobContext
    units: list[Unit]
    scalings: dict[int, Scaling]
    """Only those of its units' time points."""
    joins: list[Join]
    used_up: list[str]
    """The names of shards that no join needs any more."""


@dataclass
class JobReport:
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("read", "compute", "write"), 0.0)
    )
    """Where the worker's main thread spent its time."""
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def load_model(threads: int, state: WorkerState) -> str:
    return state.runner(threads).ensemble.digest


def run_job(job: BlockJob, state: WorkerState) -> JobReport:
    context, report = job.context, JobReport()
    runner = state.runner(context.layout.threads)
    if runner.ensemble.digest != context.digest:
        raise InputError(
            "the model's function builds a different model each time; seed it, or give --weights"
        )
    if runner.ensemble.arrays.is_gpu:
        _overlapped(job, runner, report)
    else:
        _in_turn(job, runner, report)
    report.notes, runner.notes = runner.notes, []
    return report


def _in_turn(job: BlockJob, runner: BatchRunner, report: JobReport) -> None:
    arrays = runner.ensemble.arrays
    with report.timing("write"):
        _join(job)
    for unit in job.units:
        with report.timing("read"):
            work = _load(job, unit, arrays)
        with report.timing("compute"):
            shards = work.compute(runner)
        with report.timing("write"):
            _store(job.context, shards, arrays)
        del work, shards


def _overlapped(job: BlockJob, runner: BatchRunner, report: JobReport) -> None:
    """While a block computes, the next one goes up, the last one comes down, and the joins are made."""
    arrays = runner.ensemble.arrays
    with ThreadPoolExecutor(3, "gpujobs-copy") as threads:
        start: Callable[..., Future[Any]] = threads.submit
        joined, stored = start(_join, job), None
        loads = (start(_load, job, unit, arrays) for unit in job.units)
        loading = next(loads, None)
        while loading:
            with report.timing("read"):
                work = loading.result()
            loading = next(loads, None)
            with report.timing("compute"):
                shards = [(name, _contiguous(values, arrays)) for name, values in work.compute(runner)]
                arrays.wait()  # the block's memory is free for another stream only after this
            with report.timing("write"):
                stored = _wait_for(stored) or start(_store, job.context, shards, arrays)
            del work, shards
        with report.timing("write"):
            _wait_for(stored)
            _wait_for(joined)


def _wait_for(future: Future[None] | None) -> Any:
    return future and future.result()


def _contiguous(values: Any, arrays: HostArrays) -> Any:
    return values if isinstance(values, np.ndarray) else arrays.xp.ascontiguousarray(values)


def _load(job: BlockJob, unit: Unit, arrays: HostArrays) -> LoadedUnit:
    context = job.context
    volumes = {time: NormalizedVolume(context.volume, time, job.scalings[time]) for time in unit.times}
    return context.load(context, volumes, unit, arrays)


def _store(context: JobContext, shards: list[tuple[str, Any]], arrays: HostArrays) -> None:
    for name, values in shards:
        context.shards.save(name, values if isinstance(values, np.ndarray) else arrays.download(values))


def _join(job: BlockJob) -> None:
    job.context.shards.remove(job.used_up)
    for join in job.joins:
        job.context.join(job.context, join)
