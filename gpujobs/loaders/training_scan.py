"""A scan for training, brought to the grid on which inference will show it to the model."""

import math
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import Volume, npy
from gpujobs.loaders.volumes.boxes import Box, blocks
from gpujobs.loaders.volumes.geometry import Geometry, ModelGrid, spacing_of
from gpujobs.loaders.volumes.normalize import Normalize, NormalizedVolume, normalized
from gpujobs.loaders.volumes.source import Header
from gpujobs.log.files import temporary_folder
from gpujobs.text import dimensions, size


class Scratch:
    """A folder for plain copies of compressed or resampled volumes, for as long as this object lives."""

    def __init__(self) -> None:
        self._copies = 0

    def __reduce__(self) -> tuple[type["Scratch"], tuple[()]]:
        return Scratch, ()  # a worker's copy must not remove the folder

    @cached_property
    def _folder(self) -> Path:
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(temporary_folder())

    def mapped(self, volume: Volume) -> Volume:
        return volume if volume.source.direct or volume.in_memory else volume.staged(self._folder)

    def computed(
        self, like: Volume, shape: tuple[int, ...], dtype: Any, values: Callable[[Box], np.ndarray]
    ) -> Volume:
        """`like` in another `shape`, from the `(C, *box)` values of one block after another."""
        stored, dtype = (like.channels, *shape), np.dtype(dtype)
        if (needed := math.prod(stored) * dtype.itemsize) > shutil.disk_usage(self._folder).free:
            raise InputError(
                f"{like.name} takes {size(needed)} as {dimensions(shape)} voxels, more than is left in "
                f"{self._folder.parent}; choose a coarser spacing, or set TMPDIR to a folder with more room"
            )
        self._copies += 1
        copy = npy.create(path := self._folder / f"computed-{self._copies}.npy", stored, dtype)
        finer = math.ceil(math.prod(like.shape) / math.prod(shape))
        for box in blocks(shape, 4 * like.channels * finer):
            copy.write((slice(0, like.channels), *box), values(box))
        return Volume(like.name, like.path, npy.read_header(path, None)[0], "C" + like.spatial_axes, Header())


@dataclass(frozen=True)
class TrainingScan:
    """Turning is a view. Resampling is done once, into a `Scratch`, so that a crop costs what it did."""

    stored: Volume
    turned: Volume
    grid: ModelGrid
    spacing: tuple[float, ...] | None
    """On the grid: in millimetres, or as the file has it if that names no unit."""

    @classmethod
    def of(cls, volume: Volume, geometry: Geometry, *, slices: bool = False) -> Self:
        """`slices` is for a 2-D model. What the volume doesn't state of itself stays as it is."""
        turned = geometry.turn(volume).view(volume)
        sliced = turned.depth_axis if slices and len(volume.shape) == 3 else None
        own = spacing_of(turned)
        spacing = tuple(geometry.wanted_spacing(turned, own, sliced)) if own else turned.spacing
        return cls(volume, turned, geometry.grid(volume, sliced=sliced), spacing)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.grid.shape

    @property
    def is_turned(self) -> bool:
        turn = self.grid.turn
        return any(turn.flipped) or list(turn.order) != sorted(turn.order)

    @property
    def is_resampled(self) -> bool:
        return not self.grid.forward.is_identity

    def image(self, normalize: Normalize, scratch: Scratch) -> NormalizedVolume:
        """The values that inference would give the model, to the bit."""
        if not self.is_resampled:
            return normalized(self.turned, normalize)
        image = normalized(self.turned, normalize, self.grid.forward)
        return NormalizedVolume(scratch.computed(self.turned, self.shape, np.float32, image.values))

    def labels(self, labels: Volume, scratch: Scratch) -> Volume:
        """From labels for the stored voxels, those of the nearest for the grid's."""
        turned, nearest = self.grid.turn.view(labels.unmarked()), self.grid.forward.nearest()

        def values(box: Box) -> np.ndarray:
            needed = nearest.needs(box)
            return nearest(np, turned.read(needed), needed, box)

        return scratch.computed(turned, self.shape, turned.dtype, values) if self.is_resampled else turned

    def voxels(self, stored: np.ndarray) -> np.ndarray:
        """The grid's voxels for rows of the stored ones, as inference finds them for positions."""
        return self.grid.voxels(stored).astype(np.int64)

    def box(self, stored: Box) -> Box:
        """The grid's voxels that are nearest to one in this box: at least one, however coarse they are."""
        box = self.grid.forward.nearest().ending_in(self.grid.turn.turned_box(stored))
        starts = [min(part.start, length - 1) for part, length in zip(box, self.shape, strict=True)]
        return tuple(slice(start, max(part.stop, start + 1)) for start, part in zip(starts, box, strict=True))

    def turned_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """The nearest voxels of `turned` to rows of the grid's."""
        pairs = zip(self.grid.forward.nearest().axes, voxels.T, strict=True)
        return np.stack([axis.neighbours(each)[0] for axis, each in pairs], 1)
