"""The automatic choices: tile size, blocks, panels and batch size.

They follow from the model, the volume's shape and the kind of device, and never from the number of devices.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.planning.axis_grid import Axis, TileAxis, round_up
from gpujobs.inference.planning.layout import Layout
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.inference.worker.inspect_model import Traits

MOST_ITEMS = 2048
"""In a batch, however small they are."""
TILES_WANTED, TILE_OVERHEAD, LEAST_TILE = 16, 1.55, 1 << 18
"""Tiles that fit in memory are split further for more devices, while halos add no more work than this."""
WASTEFUL = 8
"""From this overhead on, tiles are more work than windows that overlap by half in 3-D."""
SEAM_BYTES = 4 << 30
LEAST_PANEL = 4
"""Blocks along a panel's side. Panels compute their border windows twice, which this keeps cheap."""


@dataclass(frozen=True)
class Appetite:
    block_bytes: int
    units: int
    """Wanted at least, so that many devices finish together. Each more adds seams."""
    batch_voxels: int
    patch_voxels: int
    """In a batch of patches. Theirs are small enough for a CPU to keep every layer in its cache."""
    batch_bytes: int


CPU = Appetite(128 << 20, 24, 1 << 20, 1 << 18, 256 << 20)
GPU = Appetite(512 << 20, 16, 8 << 20, 8 << 20, 16 << 30)


def choose(
    traits: Traits, shape: tuple[int, ...], channels: int, *, positions: int, batch: int | None, threads: int
) -> Layout:
    appetite = GPU if traits.on_gpu else CPU
    layout = Layout(
        "points", traits.heads, (), traits.crop, traits.sliced, threads=threads, on_gpu=traits.on_gpu
    )
    tiling: Any = traits.tiling
    block_limit = min(appetite.block_bytes, traits.budget // 4)
    stored = 8 * channels + 4 * (layout.channels + 1)
    if isinstance(tiling, Windows | Tiles):
        working = traits.voxel_bytes + 4 * (channels + layout.channels)
        if isinstance(tiling, Windows):
            layout = _windows(layout, tiling)
        else:
            layout = _tiles(layout, traits, shape, traits.budget // (working + stored))
        axes = layout.axes(shape)
        each = _cuts_in_a_block(axes, block_limit // stored, appetite.units)
        layout = replace(
            layout, blocks=tuple(ceil_div(axis.count, n) for axis, n in zip(axes, each, strict=True))
        )
        layout = replace(layout, panel=_panel(layout, shape))
        voxels, most = _input_voxels(axes, layout.crop), math.prod(each)
        item_bytes, block_bytes = voxels * working, math.prod(block_shape(layout, shape)) * stored
    else:
        layout, voxels = replace(layout, size=tiling.size), math.prod(tiling.size)
        item_bytes = voxels * (traits.voxel_bytes + 4 * channels)
        row_bytes = 8 * (channels * voxels + layout.channels)
        most = max(1, min(block_limit // row_bytes, ceil_div(positions, appetite.units)))
        block_bytes = most * row_bytes
    if batch is None:
        room = min(appetite.batch_bytes, traits.budget // 2) // item_bytes
        wanted = appetite.patch_voxels if layout.method == "points" else appetite.batch_voxels
        fitting = max(1, min(wanted // voxels, room, MOST_ITEMS))
        batch = traits.batch or min(1 << (fitting.bit_length() - 1), most)
    if layout.method == "points":
        layout = replace(layout, blocks=(most // batch * batch or most,))
    return replace(layout, batch=batch, unit_bytes=block_bytes + min(batch, most) * item_bytes)


def _windows(layout: Layout, tiling: Any) -> Layout:
    size = tuple(length - 2 * crop for length, crop in zip(tiling.size, layout.crop, strict=True))
    step = tuple(max(1, int(length * (1 - tiling.overlap))) for length in size)
    return replace(layout, method="windows", size=size, step=step, blend=tiling.blend)


def _tiles(layout: Layout, traits: Traits, shape: tuple[int, ...], most_voxels: int) -> Layout:
    tiling: Any = traits.tiling
    align = tiling.align
    halo = tuple(round_up(max(0, h - c), a) for h, c, a in zip(tiling.halo, layout.crop, align, strict=True))
    layout = replace(layout, method="tiles", halo=halo, align=align, fixed=traits.fixed)
    if any(traits.fixed):
        size = tuple((n - 2 * (h + c)) for n, h, c in zip(tiling.size, halo, layout.crop, strict=True))
        if any(n < 1 or n % a for n, a in zip(size, align, strict=True)):
            raise InputError(
                f"a halo of {max(halo)} and align {max(align)} don't fit the model's fixed input"
            )
        return replace(layout, size=size)
    if tiling.size:
        return replace(layout, size=tuple(map(round_up, tiling.size, align)))
    size = tuple(1 if axis == layout.sliced else round_up(n, align[axis]) for axis, n in enumerate(shape))
    return _split_tiles(replace(layout, size=size), shape, most_voxels)


def _split_tiles(layout: Layout, shape: tuple[int, ...], most_voxels: int) -> Layout:
    """From one tile for everything, always splitting the axis on which that adds the least work."""
    while options := [split for axis in range(len(shape)) if (split := _split(layout, shape, axis))]:
        voxels = _input_voxels(layout.axes(shape), layout.crop)
        best = min(options, key=lambda option: (overhead(option, shape), max(option.size)))
        few = math.prod(axis.count for axis in layout.axes(shape)) < TILES_WANTED
        if voxels <= most_voxels and not (
            few and voxels >= 2 * LEAST_TILE and overhead(best, shape) <= TILE_OVERHEAD
        ):
            break
        layout = best
    return layout


def _split(layout: Layout, shape: tuple[int, ...], axis: int) -> Layout | None:
    """More tiles along an axis. Their number stays even while it is small, as that of most devices is."""
    count = ceil_div(shape[axis], layout.size[axis])
    size = round_up(ceil_div(shape[axis], 2 * count if count < 8 else count * 5 // 4), layout.align[axis])
    if size >= layout.size[axis] or size < (layout.halo[axis] + layout.crop[axis]) // 2:
        return None
    return replace(layout, size=(*layout.size[:axis], size, *layout.size[axis + 1 :]))


def overhead(layout: Layout, shape: tuple[int, ...]) -> float:
    """The voxels that are computed for each that is kept."""
    margins = (2 * (halo + crop) for halo, crop in zip(layout.halo, layout.crop, strict=True))
    return math.prod(
        1 + m * (axis.count - 1) / axis.length for m, axis in zip(margins, layout.axes(shape), strict=True)
    )


def _input_voxels(axes: list[Axis], crop: tuple[int, ...]) -> int:
    """Of the largest window or tile."""
    voxels = 1
    for axis, margin in zip(axes, crop, strict=True):
        cuts = map(axis.cut, {0, axis.count // 2})
        voxels *= max(cut.stop - cut.start for cut in cuts) + 2 * margin
    return voxels


def _length(axis: Axis, cuts: int) -> int:
    if isinstance(axis, TileAxis):
        return min(axis.length, cuts * axis.size + (2 * axis.halo if axis.count == 1 else 0))
    return min(axis.length, (cuts - 1) * axis.step + axis.width)


def _shared(axis: Axis) -> int:
    """The thickness of a seam."""
    return 0 if isinstance(axis, TileAxis) or axis.count == 1 else axis.width - axis.step


def _cuts_in_a_block(axes: list[Axis], most_voxels: int, units: int) -> list[int]:
    each = [axis.count for axis in axes]
    while True:
        too_large = math.prod(map(_length, axes, each)) > most_voxels
        too_few = math.prod(ceil_div(axis.count, n) for axis, n in zip(axes, each, strict=True)) < units
        # A block thinner than its seam would mostly write sums for others, which only memory is worth.
        thick = [
            i
            for i, axis in enumerate(axes)
            if each[i] > 1 and (too_large or _length(axis, each[i] - 1) >= 2 * _shared(axis))
        ]
        if not thick or not (too_large or too_few):
            return each
        # Where windows don't overlap, a cut makes no seam.
        place = max(
            thick, key=lambda i: (not _shared(axes[i]), _length(axes[i], each[i]) if _shared(axes[i]) else -i)
        )
        count = axes[place].count
        each[place] = ceil_div(count, ceil_div(count, min(each[place] - 1, each[place] * 9 // 10)))


def block_shape(layout: Layout, shape: tuple[int, ...]) -> list[int]:
    """Of the largest block's sums."""
    pairs = zip(layout.axes(shape), layout.blocks, strict=True)
    return [_length(axis, ceil_div(axis.count, blocks)) for axis, blocks in pairs]


def seam_bytes(layout: Layout, shape: tuple[int, ...], panel: tuple[int, ...]) -> int:
    """About the sums that wait on the disk for the next layer of blocks."""
    slowest, block = layout.blocks.index(max(layout.blocks)), block_shape(layout, shape)
    section = math.prod(block[axis] * panel[axis] for axis in range(len(shape)) if axis != slowest)
    return 4 * (layout.channels + 1) * section * _shared(layout.axes(shape)[slowest])


def _panel(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    panel, slowest = list(layout.blocks), layout.blocks.index(max(layout.blocks))
    while seam_bytes(layout, shape, tuple(panel)) > SEAM_BYTES:
        widest = max((axis for axis in range(len(shape)) if axis != slowest), key=panel.__getitem__)
        if panel[widest] <= LEAST_PANEL:
            break
        panel[widest] = max(LEAST_PANEL, ceil_div(panel[widest], 2))
    return tuple(panel)
