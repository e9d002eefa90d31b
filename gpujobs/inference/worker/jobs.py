"""What the caller and a worker tell each other about a volume's blocks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpujobs.inference.planning.next_work import Assignment
from gpujobs.inference.planning.plan import Join, Shard, Unit
from gpujobs.inference.worker.shards import Outbox, Parcel, Shards
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.loaders.volumes import Volume, Writer
from gpujobs.loaders.volumes.geometry import ModelGrid
from gpujobs.loaders.volumes.normalize import AnyScaling, NormalizedVolume


class Computed(NamedTuple):
    """A unit whose work is queued on its device."""

    arrays: list[list[Any]]
    """Those of each shard that was asked for."""
    check: Callable[[], list[str]]
    """Raises if the values are wrong, and gives notes. It waits for the device, so it is called later."""


class Work(Protocol):
    """A unit whose voxels are on the device."""

    def compute(self, runner: BatchRunner, shards: Sequence[Shard]) -> Computed: ...


@dataclass(frozen=True)
class JobContext(ABC):
    """What a worker must know of a volume's run. It is small, and travels with every job."""

    token: str
    volume: Volume
    """Turned for the model, and not yet resampled."""
    grid: ModelGrid
    layout: Any
    postprocess: Postprocess
    shards: Shards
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
    def load(self, volumes: list[NormalizedVolume], unit: Any, arrays: HostArrays) -> Work:
        """Read a unit's voxels and send them to the device. `volumes` has one for each of its time points."""

    def joined(self, xp: Any, join: Join, totals: dict[int, list[Any]]) -> dict[int, list[Any]]:
        """What `write` takes, from a whole join's finished values and its seams' sums, on the device."""
        return totals

    @abstractmethod
    def write(self, join: Join, parts: dict[int, list[np.ndarray]]) -> None:
        """Write a join's stored values to the results. It can be repeated, and gives the same bytes."""


@dataclass(frozen=True)
class BlockJob:
    """An assignment, with all that its numbers stand for."""

    assignment: Assignment
    context: JobContext
    units: dict[int, Unit]
    scalings: dict[int, AnyScaling]
    """Only those of its units' time points."""
    joins: dict[int, Join]
    parcels: list[Parcel]
    outbox: Outbox | None

    def load(self, index: int, arrays: HostArrays) -> Work:
        unit, volume, forward = self.units[index], self.context.volume, self.context.grid.forward
        volumes = [NormalizedVolume(volume, time, self.scalings[time], forward) for time in unit.times]
        return self.context.load(volumes, unit, arrays)


class JobReport:
    """What was sent and written may be from earlier jobs."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("read", "compute", "exchange", "write"), 0.0)
        """Where the worker's main thread spent its time."""
        self.notes: list[str] = []
        self.sent: list[Parcel] = []
        self.written: list[int] = []
        self.lost = False
        """The job ran in another process than the one that had its worker's sums."""

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start
