"""The automatic choices: tile size, blocks, panels and batch size.

They follow from the model, the volume's shape and the kind of device, and never from the number of devices.
"""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.planning.axis_grid import Axis, round_up
from gpujobs.inference.planning.layout import GridLayout, PointLayout
from gpujobs.inference.tiling import Windows
from gpujobs.kernels.batch_runner import Head

MOST_ITEMS = 2048
"""The most windows, tiles or patches in a batch, however small they are."""
TILES_WANTED, TILE_OVERHEAD, LEAST_TILE = 16, 1.55, 1 << 18
"""Tiles that fit in memory are split further for more devices, while halos add no more work than this."""
WASTEFUL = 8
"""From this overhead on, tiles are more work than windows that overlap by half in 3-D."""
SMALL_REGION = 8
"""Tiles are cut down to a region that needs at most one in so many of their voxels."""
LAYERS = 12
"""The fewest layers of blocks where windows overlap. A run that stops loses the sums of the last one."""
_WINDOWS_IN_A_BLOCK = 2
"""A block may have the voxels of so many large windows. Adding within it is cheaper than across seams."""
_MANY_PASSES = 4
SMALL_SEAMS, FEW_REPEATS = 2 << 30, 1.05
"""Seams beyond this size are cut into panels even within their budget, while that adds so little work."""
MOST_ELEMENTS = 2**31 - 1
"""Of one tensor on a GPU, where many kernels count in 32 bits."""


@dataclass(frozen=True)
class ModelProfile:
    """What trying a model has shown. It is true on any volume of one rank and channel count."""

    tiling: Any
    """With a number for each axis of the volume. Tiles may lack their size, and more while `thin` is set."""
    channels: int
    """Of the input."""
    sliced: int | None
    heads: tuple[Head, ...]
    crop: tuple[int, ...]
    voxel_bytes: int
    """The memory that the model works in, for each voxel of its input."""
    budget: int
    """The memory that a worker may use on its device."""
    on_gpu: bool
    seam_budget: int = SMALL_SEAMS
    voxel_elements: int = 1
    """At most the elements of the model's largest tensor, for each voxel of its input."""
    batch: int | None = None
    """The batch size, if the model fixes it; 1 if its output depends on the rest of the batch."""
    passes: int = 1
    """How often a network runs for each input, with an ensemble and mirroring."""
    fixed: bool = False
    """Tiles must have the size in `tiling`, halo included."""
    single: bool = False
    """The halo is unknown, so the volume must be one tile."""
    thin: tuple[int, ...] = ()
    """While the halo or alignment is still to be found: a short length for each axis that the model takes."""
    sample: Any = None
    """With `thin`, values that the model takes."""
    spread: float | None = None
    """The range of the outputs, if the halo was probed."""
    exact_halo: bool = False
    """The model states its halo, and the tiles have it."""
    is_global: bool = False
    """Probing found no halo."""
    size_steps: tuple[int, ...] = ()
    """What the lengths that the model takes are multiples of, where that may be less than the alignment."""
    resizes: tuple[bool, ...] = ()
    """For each axis, whether a length that isn't aligned changes the output everywhere."""
    whole: tuple[str | None, ...] = ()
    """As in `Layout`."""
    is_random: bool = False
    reference: Any = None
    """Its output on a fixed sample, unless it is random or refuses that."""
    note: str = ""
    lead: tuple[int, ...] = ()
    """As in `GridLayout`, for fixed tiles."""
    margin: tuple[int, ...] = ()
    """As in `GridLayout`. This and the next are set for one volume."""
    resampling_bytes: int = 0
    """What a block takes of the scan's own grid, for each voxel of the model's."""


@dataclass(frozen=True)
class SizeTargets:
    block_bytes: int
    window_block_bytes: int
    """Less on a host, which also holds all workers' seams and the shards on their way."""
    units: int
    """So many are wanted at least, so that many devices finish together. Each more adds seams."""
    batch_voxels: int
    patch_voxels: int
    """The same for a batch of patches, which is small enough for a CPU to keep every layer in its cache."""
    batch_bytes: int


CPU = SizeTargets(128 << 20, 64 << 20, 24, 1 << 20, 1 << 18, 256 << 20)
GPU = SizeTargets(512 << 20, 512 << 20, 16, 8 << 20, 8 << 20, 16 << 30)


def for_points(profile: ModelProfile, positions: int, batch: int | None, threads: int) -> PointLayout:
    targets, size = GPU if profile.on_gpu else CPU, profile.tiling.size
    layout = PointLayout(**_common(profile), threads=threads)
    voxels = math.prod(size)
    item_bytes = voxels * (profile.voxel_bytes + 4 * profile.channels)
    row_bytes = 8 * (profile.channels * voxels + layout.channels)
    rows = max(1, min(_block_limit(profile) // row_bytes, ceil_div(positions, targets.units)))
    batch = batch or _batch_size(profile, targets.patch_voxels, voxels, item_bytes, rows)
    unit_bytes = rows * row_bytes + min(batch, rows) * item_bytes
    whole_batches = rows // batch * batch or rows
    return replace(layout, size=size, blocks=(whole_batches,), batch=batch, unit_bytes=unit_bytes)


def for_grid(profile: ModelProfile, shape: tuple[int, ...], batch: int | None, threads: int) -> GridLayout:
    targets, windows = GPU if profile.on_gpu else CPU, isinstance(profile.tiling, Windows)
    method = "windows" if windows else "tiles"
    layout = GridLayout(
        **_common(profile), method=method, crop=profile.crop, threads=threads, margin=profile.margin
    )
    layout = _windows(layout, profile) if windows else _tiles(layout, profile, shape)
    axes, (working, stored) = layout.axes(shape), _voxel_bytes(profile)
    limit = _block_limit(profile, math.prod(layout.size) * stored if windows else 0)
    cuts = _cuts_in_a_block(axes, limit // stored, targets.units, profile.passes)
    layout = with_panels(replace(layout, blocks=_blocks(axes, cuts)), shape, profile.seam_budget)
    voxels, items = _input_voxels(axes, layout.crop), math.prod(cuts)
    batch = batch or _batch_size(profile, targets.batch_voxels, voxels, voxels * working, items)
    unit_bytes = math.prod(layout.block_shape(shape)) * stored + min(batch, items) * voxels * working
    return replace(layout, batch=batch, unit_bytes=unit_bytes)


def for_region(layout: GridLayout, profile: ModelProfile, region: tuple[int, ...]) -> GridLayout:
    """A large region, and one in tiles of a given size, keeps the tiles of a whole run, and so its bits."""
    if layout.method != "tiles" or any(layout.fixed) or profile.tiling.size:
        return layout
    kept = math.prod(map(min, region, layout.size))
    return replace(layout, clipped=SMALL_REGION * kept <= math.prod(layout.size))


def _common(profile: ModelProfile) -> dict[str, Any]:
    return {
        "heads": profile.heads,
        "whole": profile.whole,
        "sliced": profile.sliced,
        "on_gpu": profile.on_gpu,
    }


def one_tile_voxels(profile: ModelProfile, shape: tuple[int, ...]) -> int | None:
    """At most the voxels of a volume, or a slice, as one tile. None if memory or the options forbid that."""
    axes, size = [axis for axis in range(len(shape)) if axis != profile.sliced], profile.tiling.size or shape
    voxels = math.prod(round_up(shape[i] + 2 * profile.crop[i], profile.thin[i]) for i in axes)
    allowed = profile.tiling.halo is None and all(size[axis] >= shape[axis] for axis in axes)
    return voxels if allowed and voxels <= most_tile_voxels(profile) else None


def resized_axes(profile: ModelProfile, shape: tuple[int, ...]) -> list[int]:
    """Those along which one pass over this shape stretches its features, as no tile of it would."""
    columns = zip(shape, profile.size_steps, profile.tiling.align, profile.resizes, strict=False)
    return [i for i, (n, step, align, resizes) in enumerate(columns) if resizes and round_up(n, step) % align]


def _block_limit(profile: ModelProfile, window_bytes: int = 0) -> int:
    targets = GPU if profile.on_gpu else CPU
    limit = min(targets.window_block_bytes if window_bytes else targets.block_bytes, profile.budget // 4)
    return max(limit, min(_WINDOWS_IN_A_BLOCK * window_bytes, profile.budget // 2))


def _voxel_bytes(profile: ModelProfile) -> tuple[int, int]:
    """What a voxel takes while the model works on it, and in its block's input and sums."""
    outputs = sum(channels for _, (channels,) in profile.heads)
    stored = 8 * profile.channels + 4 * (outputs + 1) + profile.resampling_bytes
    return profile.voxel_bytes + 4 * (profile.channels + outputs), stored


def most_tile_voxels(profile: ModelProfile) -> int:
    return min(profile.budget // sum(_voxel_bytes(profile)), _indexable_voxels(profile))


def _indexable_voxels(profile: ModelProfile) -> int:
    outputs = sum(math.prod(shape) for _, shape in profile.heads if len(shape) == 1)
    widest = max(profile.voxel_elements, profile.channels, outputs + 1)
    return MOST_ELEMENTS // widest if profile.on_gpu else sys.maxsize


def _batch_size(
    profile: ModelProfile, wanted_voxels: int, voxels: int, item_bytes: int, in_a_block: int
) -> int:
    wanted = min(wanted_voxels, _indexable_voxels(profile)) // voxels
    room = min((GPU if profile.on_gpu else CPU).batch_bytes, profile.budget // 2) // item_bytes
    fitting = max(1, min(wanted, room, MOST_ITEMS))
    return profile.batch or min(1 << (fitting.bit_length() - 1), in_a_block)


def _windows(layout: GridLayout, profile: ModelProfile) -> GridLayout:
    size = tuple(length - 2 * crop for length, crop in zip(profile.tiling.size, layout.crop, strict=True))
    exact = tuple(max(1.0, length * (1 - profile.tiling.overlap)) for length in size)
    layout = replace(layout, size=size, step=tuple(map(int, exact)), blend=profile.tiling.blend)
    # 1 - 0.9 is just below 0.1, which would make one more window where they fit exactly.
    even = tuple(max(1.0, length * round(1 - profile.tiling.overlap, 12)) for length in size)
    return replace(layout, even_step=even) if profile.tiling.even else layout


def _tiles(layout: GridLayout, profile: ModelProfile, shape: tuple[int, ...]) -> GridLayout:
    tiling, align, crop = profile.tiling, profile.tiling.align, profile.crop
    halo = tuple(round_up(max(0, h - c), a) for h, c, a in zip(tiling.halo, crop, align, strict=True))
    fixed = tuple(axis != layout.sliced and (profile.fixed or profile.single) for axis in range(len(shape)))
    layout = replace(layout, halo=halo, align=align, fixed=fixed, single=profile.single)
    if profile.size_steps:
        steps = (
            a if resizes else n
            for n, a, resizes in zip(profile.size_steps, align, profile.resizes, strict=True)
        )
        layout = replace(layout, size_steps=tuple(steps))
    layout = replace(layout, checked=not (any(fixed) or profile.exact_halo), spread=profile.spread)
    whole = tuple(1 if axis == layout.sliced else round_up(n, align[axis]) for axis, n in enumerate(shape))
    if profile.single:
        size = tuple(round_up(n + 2 * c, a) - 2 * c for n, c, a in zip(whole, crop, align, strict=True))
        return replace(layout, size=size)
    if profile.fixed:
        size = tuple((n - 2 * (h + c)) for n, h, c in zip(tiling.size, halo, crop, strict=True))
        if any(n < 1 or n % a for n, a in zip(size, align, strict=True)):
            raise InputError(
                f"a halo of {max(halo)} and align {max(align)} don't fit the model's fixed input"
            )
        return replace(layout, size=size, lead=profile.lead)
    if tiling.size:
        return replace(layout, size=tuple(map(round_up, tiling.size, align)))
    return _split_tiles(replace(layout, size=whole), shape, most_tile_voxels(profile))


def _split_tiles(layout: GridLayout, shape: tuple[int, ...], most_voxels: int) -> GridLayout:
    """From one tile for everything, always splitting the axis on which that adds the least work."""
    while options := [split for axis in range(len(shape)) if (split := _split(layout, shape, axis))]:
        voxels = _input_voxels(layout.axes(shape), layout.crop)
        best = min(options, key=lambda option: (option.overhead(shape), max(option.size)))
        few = math.prod(axis.count for axis in layout.axes(shape)) < TILES_WANTED
        worthwhile = few and voxels >= 2 * LEAST_TILE and best.overhead(shape) <= TILE_OVERHEAD
        if voxels <= most_voxels and not worthwhile:
            break
        layout = best
    return layout


def _split(layout: GridLayout, shape: tuple[int, ...], axis: int) -> GridLayout | None:
    """More tiles along an axis. Their number stays even while it is small, as that of most devices is."""
    count = ceil_div(shape[axis], layout.size[axis])
    size = round_up(ceil_div(shape[axis], 2 * count if count < 8 else count * 5 // 4), layout.align[axis])
    if size >= layout.size[axis] or size < (layout.halo[axis] + layout.crop[axis]) // 2:
        return None
    return replace(layout, size=(*layout.size[:axis], size, *layout.size[axis + 1 :]))


def _input_voxels(axes: list[Axis], crop: tuple[int, ...]) -> int:
    """The voxels that the model gets for the largest window or tile."""
    voxels = 1
    for axis, margin in zip(axes, crop, strict=True):
        cuts = map(axis.cut, {0, axis.count // 2})
        voxels *= max(cut.stop - cut.start for cut in cuts) + 2 * margin
    return voxels


def _cuts_in_a_block(axes: list[Axis], most_voxels: int, units: int, passes: int) -> list[int]:
    each = [axis.count for axis in axes]
    # The first axis that is long enough, as slabs across it are the quickest to read and write.
    deep = next(axis for axis, count in enumerate(each) if 2 * count >= min(max(each), 2 * LAYERS))
    if axes[deep].overlap:
        each[deep] = max(1, each[deep] // LAYERS)
    while True:
        too_large = math.prod(axis.covered(n) for axis, n in zip(axes, each, strict=True)) > most_voxels
        too_few = math.prod(ceil_div(axis.count, n) for axis, n in zip(axes, each, strict=True)) < units
        # A block thinner than its seam would mostly make sums for others, which only memory is worth,
        # or windows that take many passes.
        thin_too = too_large or passes >= _MANY_PASSES
        thick = [
            i
            for i, axis in enumerate(axes)
            if each[i] > 1 and (thin_too or axis.covered(each[i] - 1) >= 2 * axis.overlap)
        ]
        if not thick or not (too_large or too_few):
            return each
        # Where windows don't overlap, a cut makes no seam.
        seamless = [i for i in thick if not axes[i].overlap]
        place = seamless[0] if seamless else max(thick, key=lambda i: axes[i].covered(each[i]))
        count = axes[place].count
        each[place] = ceil_div(count, ceil_div(count, min(each[place] - 1, each[place] * 9 // 10)))


def _blocks(axes: list[Axis], cuts: list[int]) -> tuple[int, ...]:
    """On the slowest axis, a last window that has moved back joins its neighbour, to avoid a thick seam."""
    blocks = [ceil_div(axis.count, n) for axis, n in zip(axes, cuts, strict=True)]
    while True:
        axis = axes[slowest := blocks.index(max(blocks))]
        if not (blocks[slowest] == axis.count > 2 and axis.seam > axis.overlap):
            return tuple(blocks)
        blocks[slowest] -= 1


def with_panels(layout: GridLayout, shape: tuple[int, ...], budget: int) -> GridLayout:
    """One panel, which is halved across the slowest axis until the seams that wait are small enough."""
    layout = replace(layout, panel=layout.blocks, seam_budget=budget)
    slowest, block = layout.blocks.index(max(layout.blocks)), layout.block_shape(shape)
    while (needed := layout.seam_bytes(shape)) > min(budget, SMALL_SEAMS):
        panel = list(layout.panel)
        if not (wide := [axis for axis, blocks in enumerate(panel) if axis != slowest and blocks > 1]):
            break
        widest = max(wide, key=lambda axis: panel[axis] * block[axis])
        panel[widest] = ceil_div(panel[widest], 2)
        halved = replace(layout, panel=tuple(panel))
        if needed <= budget and halved.repeats(shape) > FEW_REPEATS:
            break
        layout = halved
    return layout
