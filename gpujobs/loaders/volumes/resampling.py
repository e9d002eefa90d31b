"""Interpolation onto another grid, one axis after another, on any device.

A voxel's arithmetic is the same in whichever box it is asked for, so blocks leave no seams.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpujobs.loaders.volumes.boxes import Box, blocks, extent, moved, within

_POLE = 3**0.5 - 2
_DISTANCES = (1, 2, 4)
"""A cubic spline's recursive prefilter is a product of three-point filters at doubling distances. The next
would change a value by 5e-5 of the contrast 8 voxels away."""
_REACH = {0: 0, 1: 0, 3: 1 + sum(_DISTANCES)}


@dataclass(frozen=True)
class Interpolation:
    """From `length` voxels to `count`, of which number i lies at `step * (i + 0.5) + shift` of the former.

    The first and the last voxel go on for ever.
    """

    length: int
    count: int
    step: float = 1.0
    shift: float = -0.5
    order: int = 1
    """0 takes the nearest voxel, 1 is linear and 3 a cubic spline."""

    @classmethod
    def resizing(cls, length: int, count: int, order: int = 1) -> Self:
        """Both grids have the same outer edges."""
        return cls(length, count, length / count, order=order)

    @property
    def is_identity(self) -> bool:
        return (self.length, self.step, self.shift) == (self.count, 1, -0.5)

    def positions(self, indices: Any) -> Any:
        return self.step * (indices + 0.5) + self.shift

    def neighbours(self, indices: Any) -> tuple[Any, Any]:
        """The voxels below and above each of these, which may be the same."""
        positions = np.clip(self.positions(indices), 0, self.length - 1)
        below, above = (
            (np.floor(positions), np.ceil(positions)) if self.order else [np.floor(positions + 0.5)] * 2
        )
        return below.astype(np.int64), above.astype(np.int64)

    def needs(self, part: slice) -> slice:
        """The voxels that `part` is made from."""
        if self.is_identity:
            return part
        (low, _), (_, high), reach = (
            *self.neighbours(np.array([part.start, part.stop - 1])),
            _REACH[self.order],
        )
        return slice(max(0, int(low) - reach), min(self.length, int(high) + 1 + reach + bool(reach)))

    def ending_in(self, part: slice) -> slice:
        """The voxels whose neighbour above is in `part`."""
        return part if self.is_identity else slice(self._first(1, part.start), self._first(1, part.stop))

    def touching(self, part: slice) -> slice:
        """The voxels with a neighbour in `part`."""
        return part if self.is_identity else slice(self._first(1, part.start), self._first(0, part.stop))

    def __call__(self, xp: Any, values: Any, axis: int, have: slice, part: slice) -> Any:
        """From `values` that cover `have` along `axis`, those for `part`."""
        if self.is_identity:
            return values[_along(axis, part.start - have.start, part.stop - have.start)]
        indices = np.arange(part.start, part.stop)
        if self.order == 3:
            return self._spline(xp, values, axis, have, self.positions(indices))
        below, above = self.neighbours(indices)
        result = xp.take(values, xp.asarray(below - have.start), axis)
        if self.order:
            rise = xp.take(values, xp.asarray(above - have.start), axis)
            rise -= result
            rise *= _weights(xp, np.clip(self.positions(indices), below, above) - below, values.ndim - axis)
            result += rise
        return result

    def _spline(self, xp: Any, values: Any, axis: int, have: slice, positions: np.ndarray) -> Any:
        below = np.floor(positions).astype(np.int64)
        wide = np.arange(below[0] - _REACH[3], below[-1] + 2 + _REACH[3])
        values = xp.take(values, xp.asarray(np.clip(wide, 0, self.length - 1) - have.start), axis)
        for distance in _DISTANCES:
            middle = values[_along(axis, distance, -distance)]
            values = (
                values[_along(axis, 2 * distance, None)] - middle + values[_along(axis, 0, -2 * distance)]
            )
            values -= middle
            values *= _POLE**distance / (1 + _POLE**distance) ** 2
            values += middle
        up = positions - below
        down = 1 - up
        centre = xp.take(values, xp.asarray(below - below[0] + 1), axis)
        result = xp.copy(centre, "C")  # the others count by their difference, so a constant stays one
        for tap, weights in ((0, down**3 / 6), (2, 2 / 3 - down**2 + down**3 / 2), (3, up**3 / 6)):
            other = xp.take(values, xp.asarray(below - below[0] + tap), axis)
            other -= centre
            other *= _weights(xp, weights, values.ndim - axis)
            result += other
        return result

    def _first(self, side: int, voxel: int) -> int:
        return bisect_left(range(self.count), voxel, key=lambda index: self.neighbours(index)[side])


def _along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _weights(xp: Any, weights: np.ndarray, rank: int) -> Any:
    return xp.asarray(weights.astype(np.float32).reshape(-1, *[1] * (rank - 1)))


@dataclass(frozen=True)
class Resampler:
    axes: tuple[Interpolation, ...]

    @classmethod
    def none(cls, shape: Sequence[int]) -> Self:
        return cls(tuple(Interpolation(length, length) for length in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def is_identity(self) -> bool:
        return all(axis.is_identity for axis in self.axes)

    def nearest(self) -> Self:
        """The same for labels, which can't be averaged."""
        return replace(self, axes=tuple(replace(axis, order=0) for axis in self.axes))

    def needs(self, box: Box) -> Box:
        return tuple(axis.needs(part) for axis, part in zip(self.axes, box, strict=True))

    def ending_in(self, box: Box) -> Box:
        return tuple(axis.ending_in(part) for axis, part in zip(self.axes, box, strict=True))

    def touching(self, box: Box) -> Box:
        return tuple(axis.touching(part) for axis, part in zip(self.axes, box, strict=True))

    def __call__(self, xp: Any, values: Any, have: Box, box: Box) -> Any:
        """From `(C, *have)` values to `(C, *box)`. They must be floats, unless the nearest are taken."""
        needed = self.needs(box)
        values = values[:, *within(needed, have)]
        # Axes that shrink go first, and then the inner ones, which are the slowest to gather along.
        for axis in sorted(range(len(box)), key=lambda axis: (self.axes[axis].step <= 1, -axis)):
            values = self.axes[axis](xp, values, 1 + axis, needed[axis], box[axis])
        return values


def pieces(box: Box, voxel_bytes: float) -> Iterator[Box]:
    """`box` in parts that take little memory."""
    for piece in blocks(extent(box), max(1, round(voxel_bytes))):
        yield moved(piece, box)
