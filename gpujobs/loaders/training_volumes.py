"""Volumes made ready for sampling: mapped, normalised, and cut into crops of one size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders import label_placement
from gpujobs.loaders.balanced import members
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.training_scan import Scratch, TrainingScan
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.boxes import Box, blocks, box_at, extent, overlap, whole, within
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize, NormalizedVolume

SEVERAL = (list, tuple, Iterator)
AS_STORED = Geometry()
MOST_VALUES = 2**16
VOXELS_KEPT = 2048
"""How many voxels of each class in a label map are remembered, for foreground crops to aim at."""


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

    def __init__(
        self,
        given: Any,
        size: Any,
        normalize: Normalize = None,
        axes: str | None = None,
        geometry: Geometry = AS_STORED,
    ) -> None:
        # Every file is opened before any is read, so that a bad one is refused at once.
        given = as_list(given)
        opened = [v.volume if isinstance(v, NormalizedVolume) else open_for_training(v, axes) for v in given]
        for volume in opened:
            geometry.require(volume)
        self.size, self._scratch = crop_size(size, opened), Scratch()
        slices = len(self.size) == 2
        self.scans = [TrainingScan.of(self._scratch.mapped(v), geometry, slices=slices) for v in opened]
        self._images = [
            each if isinstance(each, NormalizedVolume) else scan.image(normalize, self._scratch)
            for each, scan in zip(given, self.scans, strict=True)
        ]
        self.volumes = [image.volume for image in self._images]
        """On the model's grid."""
        self.extents = np.array([extent_in(volume, self.size) for volume in self.volumes])

    def label_maps(self, given: list[Any], axes: str | None, seed: int) -> list["LabelMap"]:
        """One for each image, or none. `LabelMap`s are taken as they are."""
        if all(isinstance(each, LabelMap) for each in given):
            return given
        opened = [open_for_training(each, label_axes(axes)).as_labels() for each in given]
        pairs = [(scan.stored, labels) for scan, labels in zip(self.scans, opened, strict=True)]
        for image, labels in pairs:
            if label_placement.shapes_differ(labels, image):
                raise InputError(
                    f"the labels ({labels.name}) have the shape {labels.shape}, "
                    f"but their image ({image.name}) has {image.shape}"
                )
        label_placement.note_placements(pairs)
        placed = (
            scan.labels(label_placement.on_the_scan(labels, scan.stored, self._scratch), self._scratch)
            for scan, labels in zip(self.scans, opened, strict=True)
        )
        return [LabelMap.sample(labels, generator(seed, RandomStream.SAMPLING)) for labels in placed]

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
