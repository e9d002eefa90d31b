"""Tiles are checked while they run, since real values may reach further than the probe's did.

A piece of a tile, at a seam, is computed again with just a halo around it. If the halo is enough, that gives
the same. Which tiles are checked follows from the layout alone.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import Cut, TileAxis, round_up
from gpujobs.inference.planning.layout import GridLayout

_SHARE, _SMALL_SHARE, _MORE_VOXELS = 0.01, 0.12, 1 << 19
"""The checks compute the first share of a volume, and the second too while that is at most so many voxels."""
_THICKNESS, _LEAST_THICKNESS = 16, 4
_GOLDEN = (5**0.5 - 1) / 2


class SeamError(InputError):
    """The tiles that are done can't be trusted either."""


def pieces_to_check(layout: GridLayout, shape: tuple[int, ...], tile: Sequence[Cut]) -> list[tuple[Cut, ...]]:
    """The central tile is always checked, and others are picked evenly. Clipped ones are few, and all are."""
    axes = cast(list[TileAxis], layout.axes(shape))
    inplane = [index for index in range(len(axes)) if index != layout.sliced]
    if layout.checked and layout.clipped:
        pairs = zip(axes, tile, strict=True)
        return [tuple(axis.around(cut.low, min(cut.high, cut.low + axis.least)) for axis, cut in pairs)]
    if not layout.checked or not (split := [index for index in inplane if axes[index].count > 1]):
        return []
    counts, total = [axis.count for axis in axes], math.prod(shape)
    allowed = _SHARE * total + min(_SMALL_SHARE * total, _MORE_VOXELS)

    def voxels(kept: dict[int, int]) -> int:
        margins = {index: 2 * (axes[index].halo + axes[index].crop) for index in inplane}
        return math.prod(min(length + margins[index], shape[index]) for index, length in kept.items())

    kept = {index: round_up(_THICKNESS, axes[index].align) for index in inplane}
    checks = min(max(min(2, _MORE_VOXELS // voxels(kept)), allowed // voxels(kept)), math.prod(counts))
    places = [cut.low // axis.size for cut, axis in zip(tile, axes, strict=True)]
    number = int(
        np.ravel_multi_index(places, counts) - np.ravel_multi_index([n // 2 for n in counts], counts)
    )
    if not checks:
        return [] if number else [_least_piece(axes, tile, inplane, split[0])]
    if number * _GOLDEN % 1 >= checks / math.prod(counts):
        return []
    across = split[number % len(split)]
    # What is left of the allowance widens the piece along its seam, and then adds parallel ones.
    for index in inplane:
        while index != across and kept[index] < axes[index].size:
            if voxels(kept | {index: 2 * kept[index]}) > allowed / checks:
                break
            kept[index] *= 2
    piece = [_towards_the_middle(axes[i], cut, kept[i]) if i in kept else cut for i, cut in enumerate(tile)]
    cut, length = tile[across], kept[across]
    lows = sorted(range(cut.low, cut.high, length), key=lambda low: abs(low - piece[across].low))
    further = lows[2::2][: max(0, int(allowed / checks) // voxels(kept) - 1)]
    cuts = [piece[across], *(axes[across].around(low, min(cut.high, low + length)) for low in further)]
    return [(*piece[:across], each, *piece[across + 1 :]) for each in cuts]


def _least_piece(
    axes: list[TileAxis], tile: Sequence[Cut], inplane: list[int], across: int
) -> tuple[Cut, ...]:
    """For a halo so long that one piece passes the allowance: a thin one, at a face of the volume if it can.

    That spares it the halo on one side.
    """
    lengths = {index: round_up(_LEAST_THICKNESS, axes[index].align) for index in inplane}
    piece = [
        _towards_the_middle(axes[i], cut, lengths[i]) if i in lengths else cut for i, cut in enumerate(tile)
    ]
    for index in [index for index in inplane if index != across and not tile[index].low][:1]:
        piece[index] = axes[index].around(0, min(tile[index].high, lengths[index]))
    return tuple(piece)


def _towards_the_middle(axis: TileAxis, cut: Cut, length: int) -> Cut:
    """The middle of a volume is the least likely to be empty."""
    low = min(axis.length // 2 - length // 2, cut.high - length)
    low = max(cut.low, round_up(low, axis.align))
    return axis.around(low, min(cut.high, low + length))
