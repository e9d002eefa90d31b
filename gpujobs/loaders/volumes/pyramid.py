"""Ever smaller copies of a volume, from which a viewer shows the one that fits its zoom."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.boxes import Box

SMALLEST = {2: 256, 3: 64}
"""By the number of axes: no side of the last level is longer."""


def level_shapes(shape: tuple[int, ...], spacing: Sequence[float] | None) -> list[tuple[int, ...]]:
    """Sides are halved, but thick slices only once the other axes have caught up with them."""
    shapes, sizes = [shape], np.array(spacing or np.ones(len(shape)), float)
    while (long := np.greater(shapes[-1], SMALLEST[len(shape)])).any():
        halved = (sizes < 2 * sizes[long].min()) & np.greater(shapes[-1], 1)
        shapes.append(
            tuple(ceil_div(length, 1 + int(h)) for length, h in zip(shapes[-1], halved, strict=True))
        )
        sizes *= 1 + halved
    return shapes


def downsampled(finer: Any, shape: tuple[int, ...], box: Box, *, nearest: bool) -> np.ndarray:
    """A box of the level that has `shape`: the first of the finer voxels under each, or their mean."""
    edges = [_edges(part, *lengths) for part, *lengths in zip(box, finer.shape, shape, strict=True)]
    values = finer[tuple(slice(each[0], max(each[-1], each[-2] + 1)) for each in edges)]
    for axis, each in enumerate(edges):
        if nearest:
            values = values.take(each[:-1] - each[0], axis)
        elif finer.shape[axis] != shape[axis]:
            counts = np.diff(each).reshape(-1, *[1] * (len(shape) - axis - 1))
            values = np.add.reduceat(values, each[:-1] - each[0], axis, float) / counts
    return (values.round() if values.dtype.kind != finer.dtype.kind else values).astype(finer.dtype)


def _edges(part: slice, finer: int, coarser: int) -> np.ndarray:
    """Other programs round a level's shape down, or shrink it by other factors than two."""
    places, factor = np.arange(part.start, part.stop + 1), max(1, round(finer / coarser))
    fits = abs(finer / factor - coarser) < 1
    return np.minimum(places * factor, finer) if fits else places * finer // coarser
