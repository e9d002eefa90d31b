"""The workers of one call with its model loaded, which all of its volumes share."""

import errno
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.devices import DeviceList
from gpujobs.devices.limits import usable_memory
from gpujobs.errors import InputError, JobError
from gpujobs.inference.channel_advice import advising, rounding_note, time_series_note
from gpujobs.inference.model_files import files_of
from gpujobs.inference.planning.choose_layout import ModelProfile
from gpujobs.inference.tiling import Tiling
from gpujobs.inference.worker.reference import Reference, still_holds
from gpujobs.inference.worker.state import WorkerState, load_model
from gpujobs.inference.worker_shares import WorkerShares
from gpujobs.kernels.batch_runner import ModelFailure
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.intensity import Normalization
from gpujobs.loaders.volumes.moments import Moments
from gpujobs.loaders.volumes.normalize import NormalizedVolume, scaling_for, with_steps
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done, Engine, open_engine
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.waiting import result_of
from gpujobs.text import note

SAMPLE_VOXELS, _LEAST_SAMPLE = 1 << 18, 16
RANDOM = (
    "the model gives different outputs for the same input, as one with dropout does that was traced or "
    "exported without eval()"
)
_WORKER_MODULES = [f"gpujobs.inference.worker.{name}" for name in ("resampled", "patches", "inspect_grid")]
Inspection = Callable[..., ModelProfile]


class UnsuitedModelError(InputError, JobError):
    """In a trial, the model raised what its framework raises for an input that doesn't suit it."""


class ModelPool(ExitStack):
    """A context manager. Its workers start when the first volume has passed its checks."""

    engine: Engine

    def __init__(self, model: ResolvedModel, devices: DeviceList, cluster: Any, threads: int | None) -> None:
        super().__init__()
        self.model, self.cluster = model, cluster
        self.overall: Tracker | None = None
        """Follows all volumes, where there are several."""
        self.free_memory = usable_memory()
        """Of this host, before any volume took some."""
        self.shares = WorkerShares(lambda: [each.rank for each in self.engine.workers], self._volumes)
        self._devices, self._threads = devices, threads
        self._lock = threading.RLock()
        self._profiles: dict[tuple[Any, ...], ModelProfile] = {}
        self._references: dict[Reference, bool] = {}
        self._noted: set[str] = set()
        self._digest: str | None = None if model.has_factory else ""

    def start(self, paths: Iterable[Path | None]) -> None:
        """`paths` are what a cluster's workers must be able to see."""
        if hasattr(self, "engine"):
            self.engine.require([*filter(None, paths)])
        else:
            frameworks = [name for member in self.model.members for name in member.preload()]
            engine = open_engine(
                self._devices,
                cluster=self.cluster,
                threads=self._threads,
                preload=(*_WORKER_MODULES, *frameworks),
                paths=[
                    *filter(None, paths),
                    *(path for member in self.model.members for path in files_of(member)),
                ],
                setup=partial(WorkerState, self.model),
            )
            self.engine = self.enter_context(engine)

    @property
    def threads(self) -> int:
        return self._threads or self.engine.threads

    def submit(
        self, function: Callable[..., Any], *args: Any, rank: int | None = None, light: bool = False
    ) -> Future[Done]:
        return self.engine.submit_unit(function, *args, rank=rank, light=light)

    def in_order(self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> Iterator[Done]:
        waiting: deque[Future[Done]] = deque()
        for args in jobs:
            waiting.append(self.submit(function, *args))
            if len(waiting) > 2 * len(self.engine.workers):
                yield outcome(waiting.popleft())
        yield from map(outcome, waiting)

    def digest(self) -> str:
        """A hash of the networks that the model's factories build, which only a worker can know."""
        with self._lock:
            if self._digest is None:
                self._digest = self.load_model()
            return self._digest

    def load_model(self) -> str:
        return outcome(self._start_loading(len(self.engine.workers) or 1)[0]).value

    def inspect(
        self, volume: Volume, inspection: Inspection, tiling: Tiling, region: Box = ()
    ) -> ModelProfile:
        """Have a worker try the model on a sample, once for all volumes of this rank and channel count."""
        box = _sample_box(volume, region)
        with advising(volume):
            if isinstance(normalize := self.model.options.normalize, Normalization):
                normalize.for_channels(volume.channels, volume.name)
            profile = self._once(
                volume,
                inspection,
                lambda: (_sample(volume, box, normalize), volume.depth_axis, tiling),
                size=tiling.size,
            )
        if text := time_series_note(volume, self.model):
            self.note_once("series", text)
        if text := rounding_note(volume, self.model, lambda volume: volume.read(box)):
            self.note_once("rounding", text)
        if profile.is_random:
            self.note_once("random", f"{RANDOM}; the result will differ from run to run")
        return profile

    def gives(self, reference: Reference, threads: int) -> bool:
        """Whether the model's output on a fixed sample is still what an earlier attempt found."""
        with self._lock:
            if reference not in self._references:
                self._references[reference] = outcome(self.submit(still_holds, reference, threads)).value
            return self._references[reference]

    def refine(
        self, volume: Volume, inspection: Inspection, profile: ModelProfile, *more: Any
    ) -> ModelProfile:
        """Have a worker find out more, likewise once for the same arguments."""
        return self._once(volume, inspection, lambda: (profile,), *more)

    def note_once(self, topic: str, text: str) -> None:
        """Say something of the model for the first volume to which it applies."""
        with self._lock:
            if topic not in self._noted:
                self._noted.add(topic)
                note(text)

    def _once(
        self, volume: Volume, inspection: Inspection, args: Any, *more: Any, size: Any = None
    ) -> ModelProfile:
        key = (inspection, volume.channels, len(volume.shape), volume.depth_axis, size, *more)
        with self._lock:
            if key not in self._profiles:
                future = self.submit(inspection, *args(), *more, self.threads)
                if not self._profiles:
                    self._start_loading(len(self.engine.workers) - 1)
                self._profiles[key] = outcome(future).value
            return self._profiles[key]

    def _volumes(self) -> tuple[int, int]:
        total = self.overall and self.overall.total
        return (total, total - self.overall.done) if self.overall and total else (1, 1)

    def _start_loading(self, workers: int) -> list[Future[Done]]:
        return [self.submit(load_model, self.threads) for _ in range(workers)]


def outcome(future: Future[Done], what: str = "preparing the run", index: int = -1) -> Done:
    """A job's result, or its failure in the terms of a volume."""
    try:
        return result_of(future)
    except JobError as failed:
        error, cause = failed, failed.__cause__
    if isinstance(cause, InputError):
        raise cause
    if isinstance(cause, ModelFailure):
        error = cause.failure.error(index, error.device, what)
        if cause.unsuited:
            raise UnsuitedModelError(error.reason, index, error.device, error.traceback) from error.__cause__
        raise error
    full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "; free some space, and run it again to continue" if full else ""
    raise Failure(error.reason + advice, error.traceback).error(index, error.device, what) from cause


def _sample_box(volume: Volume, region: Box) -> Box:
    """The middle, or the corner of a file that would have to be unpacked up to there.

    With a region it is the middle of that, whose chunks are read anyway.
    """
    side = round(SAMPLE_VOXELS ** (1 / len(volume.shape)))
    if region:
        box = []
        for part, length in zip(region, volume.shape, strict=True):
            size = min(max(part.stop - part.start, _LEAST_SAMPLE), side, length)
            start = min(max(0, (part.start + part.stop - size) // 2), length - size)
            box.append(slice(start, start + size))
        return tuple(box)
    cheap = volume.source.direct or volume.path is None
    starts = [max(0, length - side) // 2 * cheap for length in volume.shape]
    return tuple(slice(start, min(start + side, n)) for start, n in zip(starts, volume.shape, strict=True))


def _sample(volume: Volume, box: Box, normalize: Any) -> np.ndarray:
    stored = volume.read(box)
    with np.errstate(all="ignore"):
        if isinstance(normalize, Normalization):
            part = open_volume(stored, axes="C" + volume.spatial_axes)
            values = with_steps(part, normalize).values(whole(part.shape))
        else:
            scaling = scaling_for(normalize, [Moments.of(channel) for channel in stored])
            values = NormalizedVolume(volume, 0, scaling).prepare(np, stored, box)
        return np.nan_to_num(values, posinf=0, neginf=0)
