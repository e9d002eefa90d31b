"""A volume as numbered units. A plan is lazy, and never looks at the devices.

Unit n computes a block of windows. What no other block adds to, it finishes. The rest it leaves as sums for
the join of the unit that owns those voxels, whose number is never below n.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from gpujobs.grouping import ceil_div
from gpujobs.inference.planning.axis_grid import AxisBlocks, Cut, Span, TileAxis, round_up
from gpujobs.inference.planning.layout import GridLayout, PointLayout
from gpujobs.loaders.volumes.boxes import Box, extent, overlap

FINISHED = -1
_GPU_RUN = 3
"""The fewest blocks that a GPU gets of a row, if rows are divided. Uneven shares make more shards travel."""
_CELL = {2: 256, 3: 64}
"""Positions are taken cell by cell, so that those of a unit lie close together."""


class Shard(NamedTuple):
    """What unit `source` gives to the join of `target`: `FINISHED` values, or sums for an axis's seam."""

    target: int
    part: int
    source: int
    box: Box


@dataclass(frozen=True)
class Block:
    index: int
    times: tuple[int]
    cuts: tuple[tuple[Cut, ...], ...]
    """Along each axis. The block's windows are all their combinations."""
    reach: Box
    """All voxels that its windows add to."""
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Patches:
    times: Sequence[int]
    corners: np.ndarray
    shards: tuple[Shard, ...]


Unit = Block | Patches


@dataclass(frozen=True)
class Join:
    time: int
    place: Box | np.ndarray
    """The voxels that it finishes, or the rows."""
    seams: dict[int, Box]
    shards: tuple[Shard, ...]


class _Panel:
    """A region whose blocks are numbered from 0, with the axes of `order` from slowest to fastest."""

    def __init__(self, axes: Sequence[AxisBlocks], order: Sequence[int]) -> None:
        self.axes, self._spans = axes, [cache(each.span) for each in axes]
        self.strides, self.count = [0] * len(order), 1
        for axis in reversed(order):
            self.strides[axis] = self.count
            self.count *= len(axes[axis].indices)

    def blocks(self, number: int) -> list[int]:
        pairs = zip(self.axes, self.strides, strict=True)
        return [each.indices[number // stride % len(each.indices)] for each, stride in pairs]

    def number(self, blocks: Sequence[int]) -> int:
        parts = zip(blocks, self.axes, self.strides, strict=True)
        return sum((block - each.indices.start) * stride for block, each, stride in parts)

    def spans(self, blocks: Sequence[int]) -> list[Span]:
        return [span(block) for span, block in zip(self._spans, blocks, strict=True)]


class GridPlan:
    """Windows or tiles over `region` of a volume, for each of its time points."""

    def __init__(self, layout: GridLayout, shape: tuple[int, ...], region: Box, times: int = 1) -> None:
        parts = zip(layout.axes(shape), layout.blocks, region, layout.margins, strict=True)
        whole = [AxisBlocks(axis, n, part.start, part.stop, margin) for axis, n, part, margin in parts]
        # With the axis of the most blocks slowest, the seams that wait are those of the smallest section.
        order = sorted(range(len(shape)), key=lambda axis: -layout.blocks[axis])
        by_axis = [_panels(each, size) for each, size in zip(whole, layout.panel, strict=True)]
        self._panels = [_Panel(axes, order) for axes in itertools.product(*by_axis)]
        self._firsts = [0, *itertools.accumulate(panel.count for panel in self._panels)]
        self.count = self._firsts[-1] * times
        self.items = times * sum(math.prod(len(each.cuts) for each in p.axes) for p in self._panels)
        """The number of windows or tiles."""
        self.lag = max(map(_lag, self._panels)) if any(each.axis.seam or each.margin for each in whole) else 0
        """No unit leaves a shard for one further ahead than this."""
        self.shard_bytes = (
            math.prod(layout.block_shape(shape))
            * (8 if layout.whole else 4)
            * (layout.channels + bool(layout.blend))
        )
        """The most that one unit's sums take."""
        self.seam_bytes = layout.seam_bytes(shape, extent(region))
        self._run = _GPU_RUN if layout.on_gpu else 1
        self._halos = layout.clipped * (1 + layout.checked)
        """Around a clipped tile. With a second one, a piece that has only one can be checked against it."""
        self._layers_overlap = bool(whole[order[0]].axis.seam or whole[order[0]].margin)

    def unit(self, index: int) -> Block:
        time, first, panel = self._find(index)
        spans = panel.spans(panel.blocks(index - first))
        pairs = list(zip(panel.axes, spans, strict=True))
        reach = _reach(spans)
        shards = _finished(index, spans)
        for blocks in itertools.product(*(each.takers(span.begin, span.reach) for each, span in pairs)):
            shards += _sums(first + panel.number(blocks), _seams(panel.spans(blocks)), index, reach)
        cuts = tuple(tuple(self._cut(each, n) for n in span.cuts) for each, span in pairs)
        return Block(index, (time,), cuts, reach, tuple(shards))

    def _cut(self, blocks: AxisBlocks, index: int) -> Cut:
        cut = blocks.axis.cut(index)
        if self._halos and isinstance(blocks.axis, TileAxis):
            return blocks.axis.clipped(cut, blocks.lowest, blocks.high, self._halos)
        return cut

    def join(self, index: int) -> Join:
        time, first, panel = self._find(index)
        spans = panel.spans(panel.blocks(index - first))
        seams, shards = _seams(spans), _finished(index, spans)
        if seams:
            pairs = zip(panel.axes, spans, strict=True)
            for blocks in itertools.product(*(each.touching(span.first, span.stop) for each, span in pairs)):
                shards += _sums(index, seams, first + panel.number(blocks), _reach(panel.spans(blocks)))
        return Join(time, tuple(slice(s.start, s.stop) for s in spans), seams, tuple(shards))

    def targets(self, index: int) -> set[int]:
        return {shard.target for shard in self.unit(index).shards}

    def cycle(self, lanes: int) -> int:
        """At most so many units in a row are spread over all lanes."""
        return max(self._cycle(panel, lanes) for panel in self._panels[:1] + self._panels[-1:])

    def lane(self, index: int, lanes: int) -> int:
        """Each layer or row is cut into a run for each lane, so that most neighbours have the same one."""
        _, first, panel = self._find(index)
        cycle = self._cycle(panel, lanes)
        return (index - first if self.lag else index) % cycle * lanes // cycle

    def _cycle(self, panel: _Panel, lanes: int) -> int:
        """A row if it is long enough, since sums wait while the units between neighbours are computed."""
        layer = max(panel.strides) if self.lag else 1
        row = min((stride for stride in panel.strides if stride >= self._run * lanes), default=layer)
        return round_up(lanes, row) if self._layers_overlap else lanes * layer

    def _find(self, index: int) -> tuple[int, int, _Panel]:
        """A unit's time point, the number of its panel's first unit, and that panel."""
        time, number = divmod(index, self._firsts[-1])
        place = bisect_right(self._firsts, number) - 1
        return time, index - number + self._firsts[place], self._panels[place]


def _panels(whole: AxisBlocks, size: int) -> list[AxisBlocks]:
    owners = whole.owners(whole.low, whole.high)
    edges = [whole.low, *(whole.edge(block) for block in owners[size::size]), whole.high]
    return [replace(whole, low=low, high=high) for low, high in itertools.pairwise(edges)]


def _lag(panel: _Panel) -> int:
    lag = 0
    for each, stride in zip(panel.axes, panel.strides, strict=True):
        lag += stride * min(len(each.indices) - 1, ceil_div(each.depth, each.axis.count // each.blocks))
    return lag


def _reach(spans: Sequence[Span]) -> Box:
    return tuple(slice(span.begin, span.reach) for span in spans)


def _finished(index: int, spans: Sequence[Span]) -> list[Shard]:
    box = tuple(slice(span.inner, span.stop) for span in spans)
    return [Shard(index, FINISHED, index, box)] if all(extent(box)) else []


def _seams(spans: Sequence[Span]) -> dict[int, Box]:
    """The voxels that a block's join needs and earlier blocks add to, as one slab for each axis."""
    slabs = {
        axis: (
            *(slice(span.inner, span.stop) for span in spans[:axis]),
            slice(spans[axis].first, spans[axis].inner),
            *(slice(span.first, span.stop) for span in spans[axis + 1 :]),
        )
        for axis in range(len(spans))
    }
    return {axis: box for axis, box in slabs.items() if all(extent(box))}


def _sums(target: int, seams: dict[int, Box], source: int, reach: Box) -> Iterator[Shard]:
    for part, seam in seams.items():
        if all(extent(box := overlap(seam, reach))):
            yield Shard(target, part, source, box)


class PointPlan:
    """A patch at each of `voxels`. A unit has whole rows of the result, with all their time points."""

    lag = seam_bytes = 0

    def __init__(self, layout: PointLayout, voxels: np.ndarray, times: int) -> None:
        self._voxels, self._half, (self._each,) = voxels, np.array(layout.size) // 2, layout.blocks
        cells = voxels // _CELL[voxels.shape[1]]
        self._order = np.lexsort(cells.T[::-1])
        self.count, self.items = ceil_div(len(voxels), self._each), len(voxels)
        self._times, self.shard_bytes = range(times), 4 * self._each * layout.channels * times

    def unit(self, index: int) -> Patches:
        join = self.join(index)
        return Patches(self._times, self._voxels[join.place] - self._half, join.shards)

    def join(self, index: int) -> Join:
        rows = self._order[index * self._each : (index + 1) * self._each]
        return Join(0, rows, {}, (Shard(index, FINISHED, index, ()),))

    def targets(self, index: int) -> set[int]:
        return {index}

    def cycle(self, lanes: int) -> int:
        return lanes

    def lane(self, index: int, lanes: int) -> int:
        return index % lanes


Plan = GridPlan | PointPlan
