"""A mask or labels on a scan's grid, by world coordinates."""

import itertools
import math
from dataclasses import replace

import numpy as np

from gpujobs.loaders.volumes.boxes import Box, extent, within
from gpujobs.loaders.volumes.orientation import orientation_of
from gpujobs.loaders.volumes.resampling import pieces
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.volume import Volume

_SAME_PLACE = 0.1
"""Of a voxel. Headers round their numbers."""
_TIE = 0.5 + 1e-3
"""So that rounding in a header doesn't decide between two voxels that are equally near."""


def mapping(other: Volume, scan: Volume) -> np.ndarray | None:
    """From the scan's indices to the other's. None unless both lie in a world."""
    if not (orientation_of(other) and orientation_of(scan)):
        return None
    return np.linalg.solve(np.asarray(other.affine), np.asarray(scan.affine))


def placement(other: Volume, scan: Volume) -> np.ndarray | None:
    """The `mapping`, if it is needed and can be believed. Without it, voxels pair by their indices."""
    if (matrix := mapping(other, scan)) is None:
        return None
    if other.shape == scan.shape:
        corners = _corners(scan.shape)
        if abs(matrix @ corners - corners).max() < _SAME_PLACE:
            return None
        if (is_unplaced(other) or is_unplaced(scan)) and not same_box(other, scan, matrix):
            return None
    return matrix if shared(other, scan, matrix) > 0 else None


def is_unplaced(volume: Volume) -> bool:
    """Scripts save an array with `np.eye(4)`, and ITK with that in LPS."""
    return volume.affine is not None and np.array_equal(abs(volume.affine), np.eye(4))


def other_affine(other: Volume, scan: Volume) -> bool:
    return not (
        other.affine is None or scan.affine is None or np.allclose(other.affine, scan.affine, atol=0.01)
    )


def same_box(other: Volume, scan: Volume, matrix: np.ndarray) -> bool:
    """Whether both fill the same space, in whatever order and voxel size."""
    low, high = _edges(scan, matrix)
    return bool(max(abs(low).max(), abs(high - other.shape).max()) < _SAME_PLACE)


def shared(other: Volume, scan: Volume, matrix: np.ndarray) -> float:
    """The share of the smaller one that lies in both. Of an oblique scan, the box around it counts."""
    low, high = _edges(scan, matrix)
    both = np.maximum(np.minimum(high, other.shape) - np.maximum(low, 0), 0)
    return float(both.prod() / min((high - low).prod(), math.prod(other.shape)))


def _edges(scan: Volume, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the scan begins and ends, in the other's voxels from its outer edge."""
    corners, half = (matrix @ _corners(scan.shape))[:3] + 0.5, abs(matrix[:3, :3]).sum(axis=1) / 2
    return corners.min(axis=1) - half, corners.max(axis=1) + half


def aligned(other: Volume, scan: Volume, matrix: np.ndarray) -> Volume:
    """At each voxel of the scan, the other's nearest value, or 0 outside it. `other` should be staged."""
    axes = "T" * bool(other.times) + "C" + scan.spatial_axes
    source = _Aligned(other, scan.shape, matrix)
    return replace(
        other, source=source, axes=axes, header=Header(axes, affine=scan.header.affine), copy_of=None
    )


def _corners(shape: tuple[int, ...]) -> np.ndarray:
    return np.array(list(itertools.product(*((0, length - 1) for length in shape), [1]))).T


class _Aligned(Source):
    def __init__(self, volume: Volume, shape: tuple[int, ...], matrix: np.ndarray) -> None:
        self._volume, self._matrix, self.dtype = volume, matrix[:3], volume.dtype
        self.shape = (*([volume.times] if volume.times else []), volume.channels, *shape)

    @property
    def direct(self) -> bool:
        return self._volume.source.direct

    def fingerprint(self) -> str:
        return f"{self._volume.fingerprint()} {self._matrix.tolist()}"

    def read(self, box: Box) -> np.ndarray:
        space, times = box[-3:], range(self._volume.times)[box[0]] if self._volume.times else [0]
        dense = tuple(slice(part.start, part.stop) for part in space)
        values = np.zeros((len(times), self._volume.channels, *extent(dense)), self.dtype)
        finer = max(1, abs(np.linalg.det(self._matrix[:, :3])))
        for piece, (row, time) in itertools.product(pieces(dense, 8 * finer), enumerate(times)):
            self._fill(values[row][:, *within(piece, dense)], piece, time)
        values = values[:, box[-4], *(slice(None, None, part.step) for part in space)]
        return values if self._volume.times else values[0]

    def _fill(self, out: np.ndarray, box: Box, time: int) -> None:
        grid = np.ogrid[box]
        indices = [
            np.floor(sum(map(np.multiply, row, grid), row[3] + _TIE)).astype(int) for row in self._matrix
        ]
        inside = np.all(
            [(each >= 0) & (each < n) for each, n in zip(indices, self._volume.shape, strict=True)], 0
        )
        if inside.any():
            indices = [each[inside] for each in indices]
            values = self._volume.read(tuple(slice(each.min(), each.max() + 1) for each in indices), time)
            out[:, inside] = values[:, *(each - each.min() for each in indices)]
