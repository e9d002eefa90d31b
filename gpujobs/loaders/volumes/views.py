"""A box of a volume as a volume of its own, which stays on the disk."""

from dataclasses import replace

import numpy as np

from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, extent, moved, whole
from gpujobs.loaders.volumes.source import Source


def region_of(volume: Volume, box: Box) -> Volume:
    """For reading values only: the header still places the whole volume."""
    spatial = dict(zip(volume.spatial_axes, box, strict=True))
    stored = tuple(map(spatial.get, volume.axes, whole(volume.source.shape)))
    return replace(volume, source=_Region(volume.source, stored), copy_of=None)


class _Region(Source):
    def __init__(self, source: Source, box: Box) -> None:
        self._source, self._box = source, box
        self.shape, self.dtype = extent(box), source.dtype

    @property
    def direct(self) -> bool:
        return self._source.direct

    def read(self, box: Box) -> np.ndarray:
        return self._source.read(moved(box, self._box))

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} {self._box}"
