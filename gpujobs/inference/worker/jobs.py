"""A worker's side of inference: its loaded model, and the jobs that it is given."""

import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.inference.planning.plan import Join, Unit
from gpujobs.inference.worker.shards import ShardFolder
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import Volume, Writer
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
            gc.disable()  # a framework's import makes many objects that all stay, and needn't be searched
            try:
                self._runner = BatchRunner(Ensemble(self._model, self._device, threads))
            finally:
                gc.freeze()
                gc.enable()
            self._threads = threads
            limit_threads(threads)
        return self._runner


@dataclass(frozen=True)
class JobContext(ABC):
    """What a worker must know of a volume's run. It is small, and travels with every job."""

    volume: Volume
    layout: Any
    postprocess: Postprocess
    shards: ShardFolder
    writers: tuple[Writer, ...]
    digest: str
    """The hash that the networks must have which the model's factories build."""

    @property
    def missing_note(self) -> str:
        return (
            f"{self.volume.name} has missing values (NaN or infinity), which reach the model and change the "
            "result around them, perhaps in whole windows; fill them in first"
        )

    @abstractmethod
    def load(self, volumes: list[NormalizedVolume], unit: Any, arrays: HostArrays) -> Any:
        """Read a unit's voxels and send them to the device. `volumes` has one for each of its time points.

        The result's `compute(runner)` gives each shard's name and values. It may run in another thread.
        """

    @abstractmethod
    def join(self, join: Join) -> None:
        """Write that part of the results. It can be repeated, and gives the same bytes."""


@dataclass(frozen=True)
class BlockJob:
    context: JobContext
    units: list[Unit]
    scalings: dict[int, Scaling]
    """Only those of its units' time points."""
    joins: list[Join]
    used_up: list[str]
    """The names of shards that no join needs any more."""

    def load(self, unit: Unit, arrays: HostArrays) -> Any:
        volumes = [NormalizedVolume(self.context.volume, time, self.scalings[time]) for time in unit.times]
        return self.context.load(volumes, unit, arrays)

    def store(self, shards: list[tuple[str, Any]], arrays: HostArrays) -> None:
        for name, array in shards:
            self.context.shards.save(name, array if isinstance(array, np.ndarray) else arrays.download(array))

    def join(self) -> None:
        self.context.shards.remove(self.used_up)
        for join in self.joins:
            self.context.join(join)


class JobReport:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("read", "compute", "write"), 0.0)
        """Where the worker's main thread spent its time."""
        self.notes: list[str] = []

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
        job.join()
    for unit in job.units:
        with report.timing("read"):
            work = job.load(unit, arrays)
        with report.timing("compute"):
            shards = work.compute(runner)
        with report.timing("write"):
            job.store(shards, arrays)
        del work, shards


def _overlapped(job: BlockJob, runner: BatchRunner, report: JobReport) -> None:
    """While a block computes, the next one goes up, the last one comes down, and the joins are made."""
    arrays = runner.ensemble.arrays
    with ThreadPoolExecutor(3, "gpujobs-copy") as threads:
        joined, stored = threads.submit(job.join), None
        loads = (threads.submit(job.load, unit, arrays) for unit in job.units)
        loading = next(loads, None)
        while loading:
            with report.timing("read"):
                work = loading.result()
            loading = next(loads, None)
            with report.timing("compute"):
                shards = [(name, _contiguous(values, arrays)) for name, values in work.compute(runner)]
                arrays.wait()  # the block's memory is free for another stream only after this
            with report.timing("write"):
                if stored:
                    stored.result()
                stored = threads.submit(job.store, shards, arrays)
            del work, shards
        with report.timing("write"):
            if stored:
                stored.result()
            joined.result()


def _contiguous(values: Any, arrays: HostArrays) -> Any:
    return values if isinstance(values, np.ndarray) else arrays.xp.ascontiguousarray(values)
