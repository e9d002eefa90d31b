"""The mask of a volume: on the same grid, or anywhere in the same world."""

from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import Volume, aligned, open_volume
from gpujobs.loaders.volumes.axes import KNOWN
from gpujobs.loaders.volumes.axis_names import AxisMatch
from gpujobs.loaders.volumes.formats import open_array
from gpujobs.loaders.volumes.source import DatasetChoiceError
from gpujobs.text import note


class Mask:
    def __init__(self, source: Any, scan: Volume) -> None:
        self.volume, self._scan = _open(source, scan), scan
        mask, self._match = self.volume, AxisMatch.of(self.volume, scan)
        self._mapping = None if self._match.remark else _mapping(mask, scan)
        if self._match.remark:
            note(f"{mask.name} is applied to {scan.name} {self._match.remark}")
        if self._mapping is None and self._match.turn.shape != scan.shape:
            raise InputError(f"the mask has the shape {mask.shape}, and {scan.name} has {scan.shape}")
        if mask.times not in (None, 1, scan.times):
            raise InputError(
                f"the mask has {mask.times} time points, and {scan.name} has {scan.times or 'none'}"
            )

    def fingerprint(self) -> str:
        return self.on_the_scan(self.volume).fingerprint()

    def on_the_scan(self, staged: Volume) -> Volume:
        if self._mapping is None:
            return self._match.turn.view(staged)
        return aligned.aligned(staged, self._scan, self._mapping)


def _open(source: Any, scan: Volume) -> Volume:
    try:
        return open_volume(source, axes=_axes(open_array(source, None, "the mask").shape, scan))
    except DatasetChoiceError as error:
        raise InputError(
            f"the mask can't be used: {error.problem}; save the mask in a file of its own"
        ) from None
    except InputError as error:
        raise type(error)(f"the mask can't be used: {error}") from None


def _axes(shape: tuple[int, ...], scan: Volume) -> str | None:
    """A mask that is stored like the volume, with or without its channels, has the volume's axes."""
    for letters in (KNOWN, KNOWN.replace("C", "")):
        axes = {a: n for a, n in zip(scan.axes, scan.source.shape, strict=True) if a in letters}
        if tuple(axes.values()) == shape:
            return "".join(axes)
    return None


def _mapping(mask: Volume, scan: Volume) -> np.ndarray | None:
    """None to take it voxel by voxel."""
    if (matrix := aligned.placement(mask, scan)) is not None:
        note(f"{mask.name} lies on another grid than {scan.name}, and is applied by world coordinates")
    elif mask.shape != scan.shape and aligned.mapping(mask, scan) is not None:
        raise InputError(f"the mask {mask.name} lies outside {scan.name}; is it that of another scan?")
    elif aligned.other_affine(mask, scan):
        note(f"{mask.name} has another affine than {scan.name}; it is applied voxel by voxel all the same")
    return matrix
