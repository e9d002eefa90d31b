"""A worker's side of inference: its loaded network, and the jobs that it is given."""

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
from gpujobs.inference.batching import Batcher
from gpujobs.inference.planning.plan import Block, Join, Patches
from gpujobs.inference.worker.blocks import BlockWork
from gpujobs.inference.worker.context import Task
from gpujobs.inference.worker.joining import join
from gpujobs.inference.worker.patches import PatchSeries, PatchWork
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.normalize import Moments, NormalizedVolume, Scaling
from gpujobs.scheduler.workers.startup import keep_heap, limit_threads


class Station:
    """A worker's `state`. The network is loaded by the first job that needs it, so its errors are a job's."""

    def __init__(self, recipe: ResolvedModel, device: Device) -> None:
        self._recipe, self._device = recipe, device
        self._batcher: Batcher | None = None
        self._threads = 0
        keep_heap()

    def batcher(self, threads: int) -> Batcher:
        """`threads` is the run's, which may have begun on another device list: the last bits depend on it."""
        if self._batcher is None or threads != self._threads:
            self._batcher = None
            with _collector_paused():
                self._batcher = Batcher(Ensemble(self._recipe, self._device, threads))
            self._threads = threads
            limit_threads(threads)
        return self._batcher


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
class Job:
    task: Task
    units: list[Block | Patches]
    scalings: dict[int, Scaling]
    """For the time points of its units."""
    joins: list[Join]
    sweep: list[str]


@dataclass
class Receipt:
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


def load_network(threads: int, state: Station) -> str:
    return state.batcher(threads).network.digest


def measure(volume: Volume, time: int, boxes: list[Box]) -> list[Moments]:
    """Each channel's moments over some boxes."""
    totals = [Moments()] * volume.channels
    for box in boxes:
        totals = [
            total + Moments.of(part) for total, part in zip(totals, volume.read(box, time), strict=True)
        ]
    return totals


def run_job(job: Job, state: Station) -> Receipt:
    task, receipt = job.task, Receipt()
    batcher = state.batcher(task.layout.threads)
    if batcher.network.digest != task.digest:
        raise InputError(
            "the model's function builds a different model each time; seed it, or give --weights"
        )
    if batcher.network.backend.is_gpu:
        _overlapped(job, batcher, receipt)
    else:
        _in_turn(job, batcher, receipt)
    receipt.notes, batcher.notes = batcher.notes, []
    return receipt


def _in_turn(job: Job, batcher: Batcher, receipt: Receipt) -> None:
    backend = batcher.network.backend
    with receipt.timing("write"):
        _tidy(job)
    for unit in job.units:
        with receipt.timing("read"):
            work = _load(job, unit, backend)
        with receipt.timing("compute"):
            shards = work.compute(batcher)
        with receipt.timing("write"):
            _store(job.task, shards, backend)
        del work, shards


def _overlapped(job: Job, batcher: Batcher, receipt: Receipt) -> None:
    """While a block computes, the next one goes up, the last one comes down, and the joins are made."""
    backend = batcher.network.backend
    with ThreadPoolExecutor(3, "gpujobs-copy") as threads:
        start: Callable[..., Future[Any]] = threads.submit
        tidied, stored = start(_tidy, job), None
        loads = (start(_load, job, unit, backend) for unit in job.units)
        loading = next(loads, None)
        while loading:
            with receipt.timing("read"):
                work = loading.result()
            loading = next(loads, None)
            with receipt.timing("compute"):
                shards = [(name, _packed(values, backend)) for name, values in work.compute(batcher)]
                backend.wait()  # the block's memory is free for another stream only after this
            with receipt.timing("write"):
                stored = _after(stored) or start(_store, job.task, shards, backend)
            del work, shards
        with receipt.timing("write"):
            _after(stored)
            _after(tidied)


def _after(future: Future[None] | None) -> Any:
    return future and future.result()


def _packed(values: Any, backend: HostArrays) -> Any:
    return values if isinstance(values, np.ndarray) else backend.xp.ascontiguousarray(values)


def _load(job: Job, unit: Block | Patches, backend: HostArrays) -> BlockWork | PatchWork | PatchSeries:
    task = job.task
    scans = {time: NormalizedVolume(task.volume, time, scaling) for time, scaling in job.scalings.items()}
    if isinstance(unit, Block):
        return BlockWork(task, scans[unit.time], unit, backend)
    if task.volume.times:
        return PatchSeries(task, list(scans.values()), unit, backend)
    return PatchWork(task, scans[0], unit, backend)


def _store(task: Task, shards: list[tuple[str, Any]], backend: HostArrays) -> None:
    for name, values in shards:
        task.shards.save(name, values if isinstance(values, np.ndarray) else backend.download(values))


def _tidy(job: Job) -> None:
    job.task.shards.remove(job.sweep)
    for order in job.joins:
        join(job.task, order)
