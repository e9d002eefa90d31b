"""Arithmetic on boxes: tuples of slices with a start and a stop. Only boxes to read may have a step."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpujobs.grouping import ceil_div

Box = tuple[slice, ...]
BLOCK_BYTES = 16 << 20


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(len(range(part.start, part.stop, part.step or 1)) for part in box)


def explicit(box: Box, shape: Sequence[int]) -> Box:
    """The same box without open ends."""
    return tuple(slice(*part.indices(length)) for part, length in zip(box, shape, strict=True))


def overlap(one: Box, other: Box) -> Box:
    return tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def share(box: Box, cell: Box) -> tuple[Box, Box] | None:
    """Where the box's values lie in `cell`, and where they go in the box. None if it has none there."""
    taken, placed = [], []
    for part, limits in zip(box, cell, strict=True):
        step = part.step or 1
        first = len(range(part.start, limits.start, step))
        last = len(range(part.start, min(part.stop, limits.stop), step))
        if first >= last:
            return None
        start = part.start + first * step - limits.start
        taken.append(slice(start, start + (last - first - 1) * step + 1, step))
        placed.append(slice(first, last))
    return tuple(taken), tuple(placed)


def cells(box: Box, size: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The grid position and the box of each cell of `size` that `box` touches, in C order."""
    spans = [range(part.start // n, ceil_div(part.stop, n)) for part, n in zip(box, size, strict=True)]
    for place in itertools.product(*spans):
        yield place, tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, size, strict=True))


def blocks(shape: Sequence[int], itemsize: int, chunks: Sequence[int] | None = None) -> Iterator[Box]:
    """Cut an array into blocks of up to `BLOCK_BYTES`: whole chunks, or else contiguous in C order."""
    size = list(map(min, chunks or [1] * len(shape), shape))
    for axis in reversed(range(len(shape))):
        size[axis] = min(shape[axis], size[axis] * max(1, BLOCK_BYTES // (math.prod(size) * itemsize)))
        if size[axis] < shape[axis]:
            break
    return cut_up(whole(shape), size)


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def moved(box: Box, outer: Box) -> Box:
    """The reverse of `within`."""
    return tuple(slice(a.start + b.start, a.stop + b.start, a.step) for a, b in zip(box, outer, strict=True))


def box_at(corner: Iterable[Any], size: Iterable[Any]) -> Box:
    return tuple(slice(int(start), int(start + length)) for start, length in zip(corner, size, strict=True))


def cut_up(box: Box, size: Sequence[int]) -> Iterator[Box]:
    """The box's part of each of its `cells`."""
    return (overlap(cell, box) for _, cell in cells(box, size))
