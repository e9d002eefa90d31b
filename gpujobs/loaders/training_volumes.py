"""Volumes made ready for sampling: mapped, normalised, and cut into crops of one size."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.balanced import members
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.boxes import Box, blocks, extent, overlap, whole, within
from gpujobs.loaders.volumes.normalize import Normalize, NormalizedVolume, normalized
from gpujobs.log.files import temporary_folder

SEVERAL = (list, tuple, Iterator)
MOST_VALUES = 2**16
VOXELS_KEPT = 2048
"""How many voxels of each class in a label map are remembered, for foreground crops to aim at."""


class Scratch:
    """A folder for plain copies of compressed volumes, for as long as this object lives."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def __reduce__(self) -> tuple[type["Scratch"], tuple[()]]:
        return Scratch, ()  # a worker's copy must not remove the folder

    def mapped(self, volume: Volume) -> Volume:
        if volume.source.direct or volume.in_memory:
            return volume
        if self._folder is None:
            stack = ExitStack()
            self._folder = stack.enter_context(temporary_folder())
            weakref.finalize(self, stack.close)
        return volume.staged(self._folder)


def open_for_training(source: Any, axes: str | None, dataset: str | None = None) -> Volume:
    volume = open_volume(source, axes=axes, dataset=dataset)
    if (volume.times or 1) > 1:
        raise InputError(f"{volume.name} has {volume.times} time points; save each by itself to train on it")
    return volume


def label_axes(axes: str | None) -> str | None:
    """A label map has its image's axes, without the channels."""
    return axes and axes.upper().replace("C", "")


def crop_size(size: int | Sequence[int], volumes: Sequence[Volume]) -> tuple[int, ...]:
    """One length per axis, or two for slices of 3-D volumes. Refuses volumes that can't share a batch."""
    first = volumes[0]
    for volume in volumes:
        if (volume.channels, len(volume.shape)) != (first.channels, len(first.shape)):
            both = " and ".join(f"{v.name} is {len(v.shape)}-D with {v.channels}" for v in (first, volume))
            raise InputError(f"all volumes need the same axes and channels, but {both}")
    lengths = tuple(whole_number("size", length) for length in np.atleast_1d(size).tolist())
    if len(lengths) > len(first.shape) or not lengths:
        raise InputError(f"the size {lengths} doesn't fit {first.name}, of shape {first.shape}")
    return lengths * len(first.shape) if len(lengths) == 1 else lengths


def extent_in(volume: Volume, size: tuple[int, ...], across: int = 1) -> np.ndarray:
    """A crop's length along each of the volume's axes. For a slice, that is `across` along the depth."""
    return np.array(size) if len(size) == len(volume.shape) else np.insert(size, volume.depth_axis, across)


def read_blocks(volume: Volume) -> Iterator[tuple[Box, np.ndarray]]:
    """All the values, a bounded block at a time."""
    return ((box, volume.read(box)) for box in blocks(volume.shape, 8 * volume.channels))


class TrainingVolumes:
    """Normalised images, from which samples of one `size` are cut. A `NormalizedVolume` is taken as it is."""

    def __init__(self, given: Any, size: Any, normalize: Normalize = None, axes: str | None = None) -> None:
        # Every file is opened before any is read, so that a bad one is refused at once.
        opened = [
            v if isinstance(v, NormalizedVolume) else open_for_training(v, axes) for v in as_list(given)
        ]
        self._scratch = Scratch()
        self._images = [
            normalized(self._scratch.mapped(v), normalize) if isinstance(v, Volume) else v for v in opened
        ]
        self.volumes = [image.volume for image in self._images]
        self.size = crop_size(size, self.volumes)
        self.extents = np.array([extent_in(volume, self.size) for volume in self.volumes])

    def label_map(self, number: int, given: Any, axes: str | None, seed: int) -> "LabelMap":
        if isinstance(given, LabelMap):
            return given
        image, volume = self.volumes[number], open_for_training(given, label_axes(axes)).as_labels()
        if volume.shape != image.shape:
            raise InputError(
                f"the labels ({volume.name}) have the shape {volume.shape}, "
                f"but their image ({image.name}) has {image.shape}"
            )
        return LabelMap.sample(self._scratch.mapped(volume), generator(seed, RandomStream.SAMPLING))

    def crop(self, number: int, box: Box) -> np.ndarray:
        """Float32 `(C, *size)`, with zeros outside the volume."""
        return self._images[number].values(box).reshape(-1, *self.size)

    def patches(self, numbers: np.ndarray, centres: np.ndarray) -> np.ndarray:
        """Likewise `(N, C, *size)`, around a voxel in each of these volumes."""
        x = np.zeros((len(numbers), self.volumes[0].channels, *self.size), np.float32)
        extents = self.extents[numbers]
        for out, number, start, lengths in zip(x, numbers, centres - extents // 2, extents, strict=True):
            self._images[number].values(box_at(start, lengths), out.reshape(-1, *lengths))
        return x


def box_at(start: np.ndarray, lengths: np.ndarray) -> Box:
    return tuple(map(slice, start.tolist(), (start + lengths).tolist()))


@dataclass(frozen=True)
class LabelMap:
    """A volume of whole numbers, and a fair sample of the voxels that hold each, as flat indices."""

    volume: Volume
    voxels: dict[int, np.ndarray]

    @classmethod
    def sample(cls, volume: Volume, rng: np.random.Generator, most: int = MOST_VALUES) -> "LabelMap":
        if volume.channels > 1:
            raise InputError(f"{volume.name} has {volume.channels} channels; labels are one class per voxel")
        volume = volume.unmarked()  # in labels, such a mark is the background or the value to ignore
        kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for box, values in read_blocks(volume):
            flat = _whole_numbers(values, volume.name).reshape(-1)
            before = np.ravel_multi_index([part.start for part in box], volume.shape)  # a block is contiguous
            if len(groups := members(flat)) > most or len(kept) > most:
                raise InputError(
                    f"{volume.name} has too many values for a label map; "
                    "give classes, not intensities or a number for each object"
                )
            for places in groups:
                chosen = rng.choice(places, min(len(places), VOXELS_KEPT), replace=False) + before
                # Keeping the lowest keys gives each block a share in proportion to its count.
                keys = (np.arange(len(chosen)) + rng.random(len(chosen))) / len(places)
                if (value := int(flat[places[0]])) in kept:
                    keys, chosen = map(np.concatenate, zip(kept[value], (keys, chosen), strict=True))
                lowest = np.argsort(keys)[:VOXELS_KEPT]
                kept[value] = keys[lowest], chosen[lowest]
        return cls(volume, {value: kept[value][1] for value in sorted(kept)})

    def crop(self, box: Box) -> np.ndarray:
        """Int64, with zeros outside the volume."""
        out, inside = np.zeros(extent(box), np.int64), overlap(box, whole(self.volume.shape))
        (values,) = self.volume.read(inside)
        out[within(inside, box)] = np.rint(values) if values.dtype.kind == "f" else values
        return out


def _whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    # NIfTI's scaling leaves whole numbers a little off.
    if not np.isfinite(values).all():
        raise InputError(f"{name} has missing values; give unlabelled voxels a number for the loss to ignore")
    if not np.abs(values - (rounded := np.rint(values))).max() < 0.01:
        raise InputError(f"{name} holds fractions, but labels are whole numbers; round or threshold it")
    return rounded.astype(np.int16 if np.abs(rounded).max() < 2**15 else np.int64)


def as_list(volumes: Any) -> list[Any]:
    """One volume or several."""
    items = list(volumes) if isinstance(volumes, SEVERAL) else [volumes]
    if not items:
        raise InputError("the list of volumes is empty; give at least one")
    return items
