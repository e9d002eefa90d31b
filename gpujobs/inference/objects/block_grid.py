"""A volume cut into numbered blocks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.objects.runs import MOST_VOXELS
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.text import dimensions

MOST_BLOCKS = 2_000_000
_VOXELS, _LONGEST_ROW, _CHUNK = 1 << 22, 512, 64


@dataclass(frozen=True)
class BlockGrid:
    shape: tuple[int, ...]
    block: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.count > MOST_BLOCKS:
            raise InputError(f"blocks of {dimensions(self.block)} are too many; give a larger block")
        if (
            math.prod(min(n, size + 1) for n, size in zip(self.shape, self.block, strict=True))
            > MOST_VOXELS // 2
        ):
            raise InputError(f"a block of {dimensions(self.block)} is too large; the limit is 2**30 voxels")

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.shape, self.block))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def box(self, index: int) -> Box:
        places = map(int, np.unravel_index(index, self.counts))
        return tuple(
            slice(i * b, min(n, (i + 1) * b)) for i, b, n in zip(places, self.block, self.shape, strict=True)
        )

    def before(self, index: int, axis: int) -> int:
        """The number of its lower neighbour along an axis, if it has one."""
        return index - math.prod(self.counts[axis + 1 :])

    def widened(self, box: Box, below: tuple[int, ...], above: tuple[int, ...]) -> Box:
        ends = zip(box, below, above, self.shape, strict=True)
        return tuple(slice(max(0, part.start - low), min(n, part.stop + high)) for part, low, high, n in ends)


def default_block(shape: tuple[int, ...], fortran: bool) -> tuple[int, ...]:
    """Long rows, which are quick to read and write, and whole chunks of a Zarr result."""
    if fortran:
        return default_block(shape[::-1], False)[::-1]
    if len(shape) == 2:
        width = min(shape[1], _LONGEST_ROW * max(4, _VOXELS // shape[0] // _LONGEST_ROW))
        return min(shape[0], max(1, _VOXELS // width // _LONGEST_ROW) * _LONGEST_ROW), width
    block = [min(shape[0], _CHUNK), min(shape[1], _CHUNK), min(shape[2], _LONGEST_ROW)]
    for axis in (1, 0, 2):
        block[axis] = min(shape[axis], block[axis] * max(1, _VOXELS // math.prod(block)))
    return tuple(block)
