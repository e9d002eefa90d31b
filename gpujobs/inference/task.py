"""What a worker must know of a volume's run. It is small, and travels with every job."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.inference.layout import Layout
from gpujobs.inference.shards import ShardFolder
from gpujobs.kernels.finishing import Finish
from gpujobs.kernels.normalize import Scaling
from gpujobs.loaders.volumes import Pending, Volume
from gpujobs.loaders.volumes.boxes import Box, extent, overlap, whole


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


@dataclass(frozen=True)
class Scan:
    """One time point of a volume, as the model sees it."""

    volume: Volume
    time: int = 0
    scaling: Scaling = Scaling()  # noqa: RUF009

    @property
    def when(self) -> str:
        """What a message adds to a place."""
        return f" of time point {self.time}" if self.volume.times else ""

    def read(self, box: Box) -> np.ndarray:
        """The stored values of the part of `box` that is inside the volume."""
        return self.volume.read(self._inside(box), self.time)

    def prepare(self, xp: Any, stored: Any, box: Box, out: Any = None) -> Any:
        """From what `read` gave to normalised float32 values for all of `box`, zero outside the volume."""
        if out is None:
            padded = stored.shape[1:] != extent(box)
            out = (xp.zeros if padded else xp.empty)((len(stored), *extent(box)), np.float32)
        self.scaling.apply(xp, stored, out[:, *within(self._inside(box), box)])
        return out

    def values(self, box: Box) -> np.ndarray:
        return self.prepare(np, self.read(box), box)

    def _inside(self, box: Box) -> Box:
        return overlap(box, whole(self.volume.shape))


@dataclass(frozen=True)
class Task:
    volume: Volume
    mask: Volume | None
    region: Box
    layout: Layout
    finish: Finish
    shards: ShardFolder
    results: tuple[Pending, ...]
    digest: str
    """Of what the model's factories must build."""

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
            done = self.finish(xp, sums[first : first + channels], weight)
            values.append(done if allowed is None else xp.where(allowed, done, done.dtype.type(0)))
            first += channels
        return values
