"""Tiles are checked while they run, since real values may reach further than the probe's did.

A piece of a tile, at a seam, is computed again with just a halo around it. If the halo is enough, that gives
the same. Which tiles are checked follows from the layout alone.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from gpujobs.inference.planning.axis_grid import Cut, TileAxis, round_up
from gpujobs.inference.planning.layout import GridLayout

_FREE_VOXELS, _SHARE = 1 << 20, 0.015
"""The checks of a volume may compute so many voxels, and this share of its own."""
_THICKNESS = 16
_GOLDEN = (5**0.5 - 1) / 2


def piece_to_check(layout: GridLayout, shape: tuple[int, ...], tile: Sequence[Cut]) -> tuple[Cut, ...] | None:
    """None for a tile that isn't checked. The central one always is, and the others are spread evenly."""
    axes = cast(list[TileAxis], layout.axes(shape))
    inplane = [index for index in range(len(axes)) if index != layout.sliced]
    if not layout.checked or not (split := [index for index in inplane if axes[index].count > 1]):
        return None
    counts, allowed = [axis.count for axis in axes], _FREE_VOXELS + _SHARE * math.prod(shape)

    def voxels(kept: dict[int, int]) -> int:
        margins = {index: 2 * (axes[index].halo + axes[index].crop) for index in inplane}
        return math.prod(min(length + margins[index], shape[index]) for index, length in kept.items())

    kept = {index: round_up(_THICKNESS, axes[index].align) for index in inplane}
    checks = min(max(2, allowed // voxels(kept)), math.prod(counts))
    places = [cut.low // axis.size for cut, axis in zip(tile, axes, strict=True)]
    number = int(
        np.ravel_multi_index(places, counts) - np.ravel_multi_index([n // 2 for n in counts], counts)
    )
    if number * _GOLDEN % 1 >= checks / math.prod(counts):
        return None
    across = split[number % len(split)]
    # What is left of the allowance widens the piece along its seam.
    for index in inplane:
        while index != across and kept[index] < axes[index].size:
            if voxels(kept | {index: 2 * kept[index]}) > allowed / checks:
                break
            kept[index] *= 2
    return tuple(
        _towards_the_middle(axis, cut, kept[index]) if index in kept else cut
        for index, (axis, cut) in enumerate(zip(axes, tile, strict=True))
    )


def _towards_the_middle(axis: TileAxis, cut: Cut, length: int) -> Cut:
    """The middle of a volume is the least likely to be empty."""
    low = min(axis.length // 2 - length // 2, cut.high - length)
    low = max(cut.low, round_up(low, axis.align))
    return axis.around(low, min(cut.high, low + length))
