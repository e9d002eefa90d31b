"""What a worker must know of a volume's run. It is small, and travels with every job."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.inference.planning.layout import Layout
from gpujobs.inference.worker.shards import ShardFolder
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.loaders.volumes import Volume, Writer
from gpujobs.loaders.volumes.boxes import Box


@dataclass(frozen=True)
class Task:
    volume: Volume
    mask: Volume | None
    region: Box
    layout: Layout
    finish: Postprocess
    shards: ShardFolder
    results: tuple[Writer, ...]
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
