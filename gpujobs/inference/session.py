"""The workers of one call, with its model, shared by all of its volumes."""

import errno
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.devices import DeviceList
from gpujobs.errors import InputError, JobError
from gpujobs.inference.batching import ModelFailure
from gpujobs.inference.request import Subject
from gpujobs.inference.worker import inspect_model
from gpujobs.inference.worker import jobs as station
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes.normalize import Moments, NormalizedVolume, scaling_for
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done, Engine, open_engine

SAMPLE_VOXELS = 1 << 18


class Session(ExitStack):
    """A context manager. Its workers start when the first volume has passed its checks."""

    engine: Engine

    def __init__(
        self, recipe: ResolvedModel, device_list: DeviceList, cluster: Any, threads: int | None
    ) -> None:
        super().__init__()
        self.recipe, self.cluster = recipe, cluster
        self.overall: Tracker | None = None
        """Follows all volumes, where there are several."""
        self._devices, self._threads = device_list, threads
        self._lock = threading.RLock()
        self._traits: dict[tuple[int, ...], inspect_model.Traits] = {}
        self._digest: str | None = None if recipe.has_factory else ""

    def start(self, paths: Iterable[Path | None]) -> None:
        """`paths` are what a cluster's workers must be able to see."""
        if not hasattr(self, "engine"):
            self.engine = self.enter_context(
                open_engine(
                    self._devices,
                    cluster=self.cluster,
                    threads=self._threads,
                    preload=(inspect_model.__name__, *self.recipe.preload),
                    paths=[*filter(None, paths), *self.recipe.files],
                    setup=partial(station.Station, self.recipe),
                )
            )

    @property
    def threads(self) -> int:
        return self._threads or min((worker.threads for worker in self.engine.workers), default=1)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Done]:
        return self.engine.submit_unit(function, *args)

    def in_order(self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]]) -> Iterator[Done]:
        waiting: deque[Future[Done]] = deque()
        for args in jobs:
            waiting.append(self.submit(function, *args))
            if len(waiting) > 2 * len(self.engine.workers):
                yield outcome(waiting.popleft())
        yield from map(outcome, waiting)

    def halt(self, futures: Sequence[Future[Done]]) -> None:
        """Return once none of these jobs can write anything more. Other volumes' workers are spared."""
        if self.overall is None:
            self.engine.dispatcher.close(kill=True)
        wait([future for future in futures if not future.cancel()])

    def digest(self) -> str:
        """Of what the model's factories build."""
        with self._lock:
            if self._digest is None:
                self._digest = self.load_network()
            return self._digest

    def load_network(self) -> str:
        return outcome(self._load_everywhere(len(self.engine.workers) or 1)[0]).value

    def traits(self, subject: Subject) -> tuple[inspect_model.Traits, bool]:
        """What a trial finds for volumes of this kind, and whether this is the first of them."""
        volume = subject.volume
        kind = (volume.channels, len(volume.shape), volume.depth_axis)
        with self._lock:
            first = kind not in self._traits
            if first:
                sample = _sample(subject, self.recipe.options.normalize)
                future = self.submit(
                    inspect_model.examine, sample, volume.depth_axis, subject.tiling, self.threads
                )
                self._load_everywhere(len(self.engine.workers) - 1)
                self._traits[kind] = outcome(future).value
            return self._traits[kind], first

    def _load_everywhere(self, count: int) -> list[Future[Done]]:
        return [self.submit(station.load_network, self.threads) for _ in range(count)]


def outcome(future: Future[Done], what: str = "", index: int = -1) -> Done:
    """A job's result, or its failure in the terms of a volume."""
    try:
        return future.result()
    except JobError as failed:
        error, cause = failed, failed.__cause__
    if isinstance(cause, InputError):
        raise cause
    if isinstance(cause, ModelFailure):
        error = cause.failure.error(index, error.device)
    full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "; free some space, and run it again to continue" if full else ""
    where = " ".join(filter(None, [what and f"{what} failed", error.device and f"on {error.device}"]))
    error.index, error.args = index, (f"{where and f'{where}: '}{error.reason}{advice}",)
    raise error


def _sample(subject: Subject, normalize: Any) -> np.ndarray:
    """From the middle, or from the corner of a file that would have to be unpacked up to there."""
    volume = subject.volume
    side = round(math.pow(SAMPLE_VOXELS, 1 / len(volume.shape)))
    cheap = volume.source.direct or volume.path is None
    starts = [max(0, length - side) // 2 * cheap for length in volume.shape]
    box = tuple(slice(start, min(start + side, n)) for start, n in zip(starts, volume.shape, strict=True))
    stored = volume.read(box)
    scaling = scaling_for(normalize, [Moments.of(channel) for channel in stored])
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            NormalizedVolume(volume, 0, scaling).prepare(np, stored, box), posinf=0, neginf=0
        )
