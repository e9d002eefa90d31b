"""One axis cut into windows or tiles, and those gathered into blocks. All of it is computed on demand."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from gpujobs.grouping import ceil_div


class Cut(NamedTuple):
    """The model's output covers `start:stop`, which may leave the volume. Of that, `low:high` is used."""

    start: int
    stop: int
    low: int
    high: int


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class WindowAxis:
    length: int
    width: int
    step: int

    @property
    def count(self) -> int:
        return max(0, ceil_div(self.length - self.width, self.step)) + 1

    @property
    def overlap(self) -> int:
        return self.width - self.step if self.count > 1 else 0

    @property
    def seam(self) -> int:
        """The widest overlap, which is that of the last window, since it may have moved back."""
        return self.width - (self.length - self.width - 1) % self.step - 1 if self.count > 1 else 0

    @property
    def least_step(self) -> int:
        """That between any two windows but the last two."""
        return self.step

    def covered(self, cuts: int) -> int:
        """The length of so many in a row."""
        return min(self.length, (cuts - 1) * self.step + self.width)

    def cut(self, index: int) -> Cut:
        spare = self.length - self.width
        start = self._start(index) if spare > 0 else ceil_div(spare, 2)
        return Cut(start, start + self.width, max(start, 0), min(start + self.width, self.length))

    def _start(self, index: int) -> int:
        return min(index * self.step, self.length - self.width)

    def nearest(self, cut: Cut) -> slice:
        """The voxels that are nearer to this window's centre than to another's."""
        index = bisect_left(range(self.count), cut.start, key=lambda index: self.cut(index).start)
        low = (self.cut(index - 1).start + cut.stop) // 2 if index else 0
        high = (self.cut(index + 1).start + cut.stop) // 2 if index + 1 < self.count else self.length
        return slice(low, high)


@dataclass(frozen=True)
class EvenWindowAxis(WindowAxis):
    """As many windows as `most_step` takes, at equal distances from one end to the other."""

    most_step: float

    @property
    def count(self) -> int:
        return max(0, math.ceil((self.length - self.width) / self.most_step)) + 1

    @property
    def overlap(self) -> int:
        return self.width - self.least_step if self.count > 1 else 0

    @property
    def seam(self) -> int:
        return self.overlap

    @property
    def least_step(self) -> int:
        return max(1, int(self._distance))

    @property
    def _distance(self) -> float:
        return (self.length - self.width) / (self.count - 1) if self.count > 1 else self.width

    def covered(self, cuts: int) -> int:
        return min(self.length, math.ceil((cuts - 1) * self._distance) + self.width + (cuts > 1))

    def _start(self, index: int) -> int:
        return round(self._distance * index)


@dataclass(frozen=True)
class TileAxis:
    """`size` and `halo` are multiples of `align`."""

    length: int
    size: int
    halo: int
    align: int = 1
    crop: int = 0
    """What the model takes from each side, beyond the halo."""
    fixed: bool = False
    """The model has one input size, so the tiles at the ends move inwards rather than shrink."""
    size_step: int = 0
    """The volume is padded to a multiple of this: `align`, unless the model takes other sizes too."""
    overlap: ClassVar[int] = 0
    seam: ClassVar[int] = 0

    @property
    def count(self) -> int:
        if self.fixed and self.length <= self.size + 2 * self.halo:
            return 1
        return ceil_div(self.length, self.size)

    @property
    def width(self) -> int:
        """The voxels that one tile adds to."""
        return self.size

    least_step = width

    def covered(self, cuts: int) -> int:
        return min(self.length, cuts * self.size + (2 * self.halo if self.count == 1 else 0))

    def cut(self, index: int) -> Cut:
        low = index * self.size
        return self.around(low, low + self.size if index < self.count - 1 else self.length)

    def around(self, low: int, high: int) -> Cut:
        """The tile that gives `low:high`."""
        step = self.size_step if self.size_step and self.length > self.align else self.align
        padded = round_up(self.length, step)
        if self.fixed:
            width = self.size + 2 * self.halo
            start = max(0, min(low - self.halo, round_up(self.length - width, self.align)))
            return Cut(start, start + width, low, high)
        start, stop = max(0, low - self.halo), min(padded, round_up(high, self.align) + self.halo)
        start = min(start, max(0, stop // self.align - 1) * self.align)  # no tile is shorter than a stride
        width = round_up(stop - start + 2 * self.crop, step) - 2 * self.crop
        return Cut(start, start + width, low, high)

    @property
    def least(self) -> int:
        """A clipped tile computes so many, since a model of any size may still have a least one."""
        return min(self.size, round_up(max(16, 2 * self.align), self.align))

    def clipped(self, cut: Cut, low: int, high: int, halos: int) -> Cut:
        """What the region `low:high` takes of a tile, with up to so many halos. It is never the larger."""
        low = low // self.align * self.align
        kept = max(cut.low, low), min(cut.high, high)
        # If it is too short, it grows into the rest of the region first, which is read anyway.
        start = max(0, min(kept[0], max(low, round_up(high, self.align) - self.least)))
        start = min(start, max(0, round_up(self.length, self.align) - self.least))
        stop = max(kept[1], start + self.least)
        spare = max(0, self.size - (stop - start)) // 2 // self.align * self.align
        more = min(spare, (halos - 1) * round_up(max(1, self.halo + self.crop), self.align))
        wider = self.around(max(0, start - more), min(self.length, stop + more))
        return Cut(wider.start, wider.stop, *kept)


@dataclass(frozen=True)
class PaddedTileAxis:
    """Tiles of one size, whose halo reaches past the volume's ends. The last moves back and is all kept."""

    length: int
    width: int
    """Without the halo."""
    halo: int
    lead: int = 0
    """The first tile begins so far before the volume. Then all keep their distance."""
    overlap: ClassVar[int] = 0
    seam: ClassVar[int] = 0

    @property
    def count(self) -> int:
        return ceil_div(self.length + self.lead, self.width)

    @property
    def least_step(self) -> int:
        return self.width

    def covered(self, cuts: int) -> int:
        return min(self.length, cuts * self.width)

    def cut(self, index: int) -> Cut:
        start = self._start(index)
        high = self._start(index + 1) if index + 1 < self.count else self.length
        return Cut(start - self.halo, start + self.width + self.halo, max(0, start), high)

    def _start(self, index: int) -> int:
        start = index * self.width - self.lead
        return start if self.lead else min(start, max(0, self.length - self.width))


Axis = WindowAxis | TileAxis | PaddedTileAxis


@dataclass(frozen=True)
class Span:
    """One block along one axis. Its cuts cover `begin:reach`, and it finishes `start:stop`.

    Its join takes the sums for `first:inner` from all blocks that add to them. What lies from `stop` on is
    left to later ones. Without a margin, `begin` and `first` are `start`.
    """

    cuts: range
    begin: int
    first: int
    start: int
    inner: int
    stop: int
    reach: int


@dataclass(frozen=True)
class AxisBlocks:
    """The blocks of an axis that touch `low:high`.

    They stay where they are in the whole volume, so a region sums the same windows in the same order.
    """

    axis: Axis
    blocks: int
    low: int
    high: int
    margin: int = 0
    """A join needs so many voxels below its own, to interpolate between them."""

    @cached_property
    def cuts(self) -> range:
        return self.cuts_touching(self.lowest, self.high)

    @cached_property
    def indices(self) -> range:
        return self.touching(self.lowest, self.high)

    @property
    def depth(self) -> int:
        """At most so many later cuts begin within one, or just after it. The last may have moved back."""
        return ceil_div(self.axis.width + self.margin, self.axis.least_step)

    @property
    def lowest(self) -> int:
        return max(0, self.low - self.margin)

    def cuts_touching(self, low: int, high: int) -> range:
        every, cut = range(self.axis.count), self.axis.cut
        return range(
            bisect_right(every, low, key=lambda i: cut(i).high),
            bisect_left(every, high, key=lambda i: cut(i).low),
        )

    def touching(self, low: int, high: int) -> range:
        """The blocks that add to `low:high`."""
        cuts = self.cuts_touching(low, high)
        return range(self._block_of(cuts[0]), self._block_of(cuts[-1]) + 1)

    def owners(self, low: int, high: int) -> range:
        """The blocks that finish `low:high`."""
        every = range(self.blocks)
        return range(bisect_right(every, low, key=self.edge) - 1, bisect_left(every, high, key=self.edge))

    def takers(self, low: int, high: int) -> range:
        """The blocks whose joins need sums for `low:high`."""
        return self.owners(max(low, self.low), min(high + self.margin, self.high))

    def edge(self, block: int) -> int:
        """Where a block begins in the whole volume."""
        return self.axis.cut(self._first(block)).low if block < self.blocks else self.axis.length

    def span(self, block: int) -> Span:
        first, after = self._first(block), self._first(block + 1)
        start, stop = self._clip(self.edge(block)), self._clip(self.edge(block + 1))
        inner = min(self._clip(self.axis.cut(first - 1).high), stop) if block else start
        cuts = range(max(first, self.cuts.start), min(after, self.cuts.stop))
        begin, reach = (
            min(max(n, self.lowest), self.high) for n in (self.edge(block), self.axis.cut(after - 1).high)
        )
        return Span(
            cuts, begin, max(0, start - self.margin) if start < stop else start, start, inner, stop, reach
        )

    def _first(self, block: int) -> int:
        return block * self.axis.count // self.blocks

    def _block_of(self, cut: int) -> int:
        return ((cut + 1) * self.blocks - 1) // self.axis.count

    def _clip(self, place: int) -> int:
        return min(max(place, self.low), self.high)
