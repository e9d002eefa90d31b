"""A block's voxels, put together from shards and written to the results."""

from typing import cast

import numpy as np

from gpujobs.inference.planning.plan import FINISHED, Join
from gpujobs.inference.worker.context import GridContext
from gpujobs.loaders.volumes.boxes import Box, extent, within


def join_block(context: GridContext, join: Join) -> None:
    """It can be repeated, and gives the same bytes."""
    parts = [(shard.box, context.shards.load(shard)) for shard in join.shards if shard.part == FINISHED]
    parts += [(seam, _seam(context, join, part, seam)) for part, seam in join.seams.items()]
    parts = [(box, heads) for box, heads in parts if heads]
    place = cast(Box, join.place)
    for head, writer in enumerate(context.writers if parts else ()):
        values = _assembled(place, [(box, heads[head]) for box, heads in parts])
        writer.write(within(place, context.region), values, join.time)


def _seam(context: GridContext, join: Join, part: int, seam: Box) -> list[np.ndarray]:
    sums = None
    for shard in join.shards:  # always in this order, whichever was computed first
        for values in context.shards.load(shard) if shard.part == part else ():
            if sums is None:
                sums = np.zeros((len(values), *extent(seam)), np.float32)
            target = sums[:, *within(shard.box, seam)]
            target += values
    return [] if sums is None else context.finished(np, sums, context.allowed(seam, join.time))


def _assembled(place: Box, parts: list[tuple[Box, np.ndarray]]) -> np.ndarray:
    """One write rather than one for each seam, since a chunked format rewrites every chunk it touches."""
    box, first = parts[0]
    if box == place:
        return first
    values = np.zeros((len(first), *extent(place)), first.dtype)
    for box, part in parts:
        values[:, *within(box, place)] = part
    return values
