"""The chunks of a lazy array, and how one of them is made."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any, Self

import numpy as np

from gpujobs.loaders.volumes.boxes import Box

_LEAST_VALUES, _UNCHUNKED_VALUES = 16**3, 64**3


@dataclass(frozen=True)
class ChunkGrid:
    """Chunks of any lengths, numbered in C order."""

    edges: tuple[tuple[int, ...], ...]

    @classmethod
    def of_lengths(cls, lengths: Sequence[Sequence[int]]) -> Self:
        return cls(tuple(tuple(accumulate(map(int, axis), initial=0)) for axis in lengths))

    @classmethod
    def regular(cls, shape: Sequence[int], stored: Sequence[int] | None) -> Self:
        """The `stored` chunks, or groups of them if they are too small to be worth a file each."""
        size = list(map(min, stored or [1] * len(shape), shape))
        while math.prod(size) < min(_LEAST_VALUES if stored else _UNCHUNKED_VALUES, math.prod(shape)):
            _, axis = min((length, axis) for axis, length in enumerate(size) if length < shape[axis])
            size[axis] = min(2 * size[axis], shape[axis])
        return cls(tuple((*range(0, length, step), length) for length, step in zip(shape, size, strict=True)))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(axis) - 1 for axis in self.edges)

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def box(self, number: int) -> Box:
        place = np.unravel_index(number, self.counts)
        return tuple(slice(axis[i], axis[i + 1]) for axis, i in zip(self.edges, place, strict=True))

    def touched(self, box: Box) -> Iterator[int]:
        """Those that hold one of the box's values. A box with steps may pass over some."""
        spans = (
            np.unique(np.searchsorted(axis, np.arange(part.start, part.stop, part.step), "right") - 1)
            for axis, part in zip(self.edges, box, strict=True)
        )
        return (int(np.ravel_multi_index(place, self.counts)) for place in product(*spans))


class Recipe(ABC):
    """Numbers from `grid.count` on stand for values that several chunks are made from."""

    grid: ChunkGrid

    @abstractmethod
    def compute(self, number: int, value_of: Callable[[int], Any]) -> Any: ...

    def inputs(self, number: int) -> list[int]:
        """The shared values that `compute` will ask for. Those of a shared value have lower numbers."""
        return []

    def kind(self, number: int) -> str:
        """Values of one kind come from the same code."""
        return ""


@dataclass(frozen=True)
class Slicing(Recipe):
    """For an array that reads what is sliced out of it."""

    array: Any
    grid: ChunkGrid

    def compute(self, number: int, value_of: Callable[[int], Any]) -> Any:
        return self.array[self.grid.box(number)]
