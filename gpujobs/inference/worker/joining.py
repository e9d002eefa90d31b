"""A unit's voxels, put together from shards and written to the pending result."""

import numpy as np

from gpujobs.inference.planning.plan import FINISHED, Join
from gpujobs.inference.worker.context import Task
from gpujobs.loaders.volumes.boxes import Box, extent, within


def join(task: Task, order: Join) -> None:
    """It can be repeated, and gives the same bytes."""
    if isinstance(order.place, np.ndarray):
        for result, values in zip(task.results, task.shards.load(order.shards[0]), strict=True):
            result.write(order.place, values)
        return
    parts = [(shard.box, task.shards.load(shard)) for shard in order.shards if shard.part == FINISHED]
    parts += [(seam, _seam(task, order, part, seam)) for part, seam in order.seams.items()]
    parts = [(box, heads) for box, heads in parts if heads]
    for head, result in enumerate(task.results if parts else ()):
        values = _assembled(order.place, [(box, heads[head]) for box, heads in parts])
        result.write(within(order.place, task.region), values, order.time)


def _seam(task: Task, order: Join, part: int, seam: Box) -> list[np.ndarray]:
    sums = None
    for shard in order.shards:  # in one order, whichever came first
        for values in task.shards.load(shard) if shard.part == part else ():
            if sums is None:
                sums = np.zeros((len(values), *extent(seam)), np.float32)
            target = sums[:, *within(shard.box, seam)]
            target += values
    return [] if sums is None else task.finished(np, sums, task.allowed(seam, order.time))


def _assembled(place: Box, parts: list[tuple[Box, np.ndarray]]) -> np.ndarray:
    """One write rather than one for each seam, since a chunked format rewrites every chunk it touches."""
    box, first = parts[0]
    if box == place:
        return first
    values = np.zeros((len(first), *extent(place)), first.dtype)
    for box, part in parts:
        values[:, *within(box, place)] = part
    return values
