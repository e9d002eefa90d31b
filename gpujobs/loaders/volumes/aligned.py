"""A mask or labels on a scan's grid, by world coordinates."""

import itertools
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


def same_grid(other: Volume, scan: Volume, matrix: np.ndarray) -> bool:
    corners = _corners(scan.shape)
    return other.shape == scan.shape and bool(abs(matrix @ corners - corners).max() < _SAME_PLACE)


def may_overlap(other: Volume, scan: Volume, matrix: np.ndarray) -> bool:
    corners = (matrix @ _corners(scan.shape))[:3]
    return bool((corners.max(axis=1) >= -0.5).all() and (corners.min(axis=1) + 0.5 < other.shape).all())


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
