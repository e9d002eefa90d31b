"""A mask or labels on a scan's grid, by the names of their axes: NIfTI stores XYZ, and TIFF or PNG (Z)YX."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpujobs.loaders.volumes.aligned import mapping
from gpujobs.loaders.volumes.axes import spatial
from gpujobs.loaders.volumes.orientation import Turn
from gpujobs.loaders.volumes.volume import Volume

_DESCRIBED_TIFFS = (None, "imagej", "ome")


@dataclass(frozen=True)
class AxisMatch:
    """For two volumes that no world relates."""

    turn: Turn
    """It brings the other into the scan's order."""
    remark: str = ""
    """How it is applied, where that isn't plain."""

    @classmethod
    def of(cls, other: Volume, scan: Volume) -> Self:
        as_stored, (theirs, ours) = Turn.none(other), map(_names, (other, scan))
        if theirs == ours or sorted(theirs) != sorted(ours) or mapping(other, scan) is not None:
            return cls(as_stored)
        by_names = replace(as_stored, order=tuple(map(theirs.index, ours)), letters=scan.spatial_axes)
        if by_names.shape != scan.shape:
            return cls(as_stored)
        restated = spatial(scan.header.axes or "") != scan.spatial_axes
        if other.shape == scan.shape and (restated or not (_is_sure(other) and _is_sure(scan))):
            return cls(as_stored, f"as stored, though the files call their axes {theirs} and {ours}")
        return cls(by_names, f"with the axes {theirs} reordered to the scan's {ours}")


def _names(volume: Volume) -> str:
    """Axes that run exactly to the right, front and top go by those directions, as they do in a result."""
    if not (volume.header.axes and volume.keeps_space):
        return ""
    if (affine := volume.affine) is not None:
        steps = affine[: len(volume.shape), : len(volume.shape)]
        along = steps > (1 - 1e-10) * np.linalg.norm(steps, axis=0)
        if (along.sum(axis=1) == 1).all():
            return "".join("XYZ"[world] for world in along.argmax(axis=0))
    return spatial(volume.header.axes)


def _is_sure(volume: Volume) -> bool:
    """A script that saves a bare array, as a plain TIFF or with `np.eye(4)`, keeps whatever order it had."""
    if volume.affine is None:
        return "nifti" not in volume.header.style and volume.header.style.get("tiff") in _DESCRIBED_TIFFS
    return not np.array_equal(volume.affine, np.eye(4))
