"""What a worker must know of a volume's run. It is small, and travels with every job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.planning.plan import Join
from gpujobs.inference.worker.shards import ShardFolder
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.loaders.volumes import Volume, Writer
from gpujobs.loaders.volumes.boxes import Box


class LoadedUnit(Protocol):
    """A unit whose voxels have been read and sent to the device."""

    def compute(self, runner: BatchRunner) -> list[tuple[str, Any]]:
        """The name and the values of each shard. It may run in another thread than the loading did."""


@dataclass(frozen=True)
class JobContext:
    volume: Volume
    layout: Any
    postprocess: Postprocess
    shards: ShardFolder
    writers: tuple[Writer, ...]
    digest: str
    """The hash that the networks must have which the model's factories build."""
    load: Callable[..., LoadedUnit]
    """Takes the context, the volume by time point, a unit and the device's arrays."""
    join: Callable[[Any, Join], None]
    """Takes the context and a join, and writes that part of the results."""


@dataclass(frozen=True)
class GridContext(JobContext):
    layout: GridLayout
    mask: Volume | None
    region: Box

    def allowed(self, box: Box, time: int) -> np.ndarray | None:
        """Where the mask is set. None without a mask."""
        if self.mask is None:
            return None
        values = self.mask.read(box, time if (self.mask.times or 1) > 1 else 0)
        inside = values != 0
        if values.dtype.kind == "f":  # resampling tools fill with NaN
            inside &= ~np.isnan(values)
        return inside.any(axis=0)

    def finished(self, xp: Any, sums: Any, allowed: Any) -> list[Any]:
        """Each head's stored values, from a block's sums."""
        weight = sums[-1] if self.layout.blend else None
        values, first = [], 0
        for _, (channels,) in self.layout.heads:
            done = self.postprocess(xp, sums[first : first + channels], weight)
            values.append(done if allowed is None else xp.where(allowed, done, done.dtype.type(0)))
            first += channels
        return values
