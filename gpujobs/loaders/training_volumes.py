"""Volumes made ready for sampling: mapped, surveyed once, and cut into crops of one size."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.balanced import members
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.boxes import Box, blocks, overlap, whole
from gpujobs.log.files import temporary_folder

Normalize = str | tuple[float, float] | None
SEVERAL = (list, tuple, Iterator)
MOST_VALUES = 2**16
VOXELS_KEPT = 2048
"""Of each class in each label map: the places that foreground crops can aim at."""


class Scratch:
    """A folder for plain copies of compressed volumes, for as long as this object lives."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def __reduce__(self) -> tuple[type["Scratch"], tuple[()]]:
        return Scratch, ()  # the folder stays its creator's

    def mapped(self, volume: Volume) -> Volume:
        if volume.source.direct or volume.in_memory:
            return volume
        if self._folder is None:
            stack = ExitStack()
            self._folder = stack.enter_context(temporary_folder())
            weakref.finalize(self, stack.close)
        return volume.staged(self._folder)


def open_still(source: Any, axes: str | None, dataset: str | None = None) -> Volume:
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


def _cut(volume: Volume, start: np.ndarray, out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a crop holds of the volume, and the part of `out`, of shape (C, *extent), where that belongs."""
    box = tuple(map(slice, start.tolist(), (start + out.shape[1:]).tolist()))
    inside = overlap(box, whole(volume.shape))
    place = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(inside, box, strict=True))
    return volume.read(inside), out[(slice(None), *place)]


def pieces(volume: Volume) -> Iterator[tuple[Box, np.ndarray]]:
    """All the values, a bounded block at a time."""
    return ((box, volume.read(box)) for box in blocks(volume.shape, 8 * volume.channels))


@dataclass(frozen=True)
class Scan:
    """An image and the map `(value - shift) * gain` that normalises each channel."""

    volume: Volume
    shift: np.ndarray
    gain: np.ndarray
    clipped: bool = False

    @classmethod
    def survey(cls, volume: Volume, normalize: Normalize) -> "Scan":
        if normalize is None or isinstance(normalize, str):
            shift, span = _statistics(volume, normalize or "none")
        elif np.shape(normalize) == (2,) and normalize[0] < normalize[1]:
            shift, span = np.array(normalize[0]), np.array(normalize[1] - normalize[0])
        else:
            raise InputError(f"normalize needs intensities (low, high), low below high, not {normalize!r}")
        column = (-1, *[1] * len(volume.shape))
        gain = 1 / np.where(span > 0, span, 1)
        clipped = not isinstance(normalize, str | None)
        return cls(volume, shift.astype(np.float64).reshape(column), gain.reshape(column), clipped)

    def patch(self, centre: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        extent = extent_in(self.volume, size)
        return self.crop(centre - extent // 2, extent).reshape(-1, *size)

    def crop(self, start: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """Float32 `(C, *extent)`, normalised, with zeros outside the volume."""
        out = np.zeros((self.volume.channels, *extent), np.float32)
        values, place = _cut(self.volume, start, out)
        np.multiply(values - self.shift, self.gain, out=place, casting="unsafe")
        return np.clip(out, 0, 1, out=out) if self.clipped else out


def _statistics(volume: Volume, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """For each channel, the value that becomes 0 and the difference that becomes 1."""
    if kind == "none":
        return np.array(0), np.array(1)
    if kind not in ("zscore", "minmax"):
        raise InputError(f"normalize must be 'zscore', 'minmax' or intensities (low, high), not {kind!r}")
    counts, rows = [], []
    for _, values in pieces(volume):
        flat = values.astype(np.float64, order="C").reshape(len(values), -1)
        if not np.isfinite(flat).all():
            raise InputError(f"{volume.name} holds NaN or infinite values; replace them with numbers")
        counts.append(flat.shape[1])
        rows.append((flat.mean(1), flat.var(1)) if kind == "zscore" else (flat.min(1), flat.max(1)))
    first, second = np.swapaxes(rows, 0, 1)
    if kind == "minmax":
        return first.min(0), second.max(0) - first.min(0)
    mean = np.average(first, 0, counts)
    return mean, np.sqrt(np.average(second + (first - mean) ** 2, 0, counts))


@dataclass(frozen=True)
class LabelMap:
    """A volume of whole numbers, and a fair sample of the voxels that hold each, as flat indices."""

    volume: Volume
    voxels: dict[int, np.ndarray]

    @classmethod
    def survey(cls, volume: Volume, rng: np.random.Generator, most: int = MOST_VALUES) -> "LabelMap":
        if volume.channels > 1:
            raise InputError(f"{volume.name} has {volume.channels} channels; labels are one class per voxel")
        kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for box, values in pieces(volume):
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

    def crop(self, start: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """Int64 of shape `extent`, with zeros outside the volume."""
        out = np.zeros((1, *extent), np.int64)
        values, place = _cut(self.volume, start, out)
        place[...] = np.rint(values) if values.dtype.kind == "f" else values
        return out[0]


def _whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    # NIfTI's scaling leaves whole numbers a little off.
    if not (np.isfinite(values).all() and np.abs(values - (rounded := np.rint(values))).max() < 0.01):
        raise InputError(f"{name} holds fractions, but labels are whole numbers; round or threshold it")
    return rounded.astype(np.int16 if np.abs(rounded).max() < 2**15 else np.int64)


def as_list(volumes: Any) -> list[Any]:
    """One volume or several."""
    items = list(volumes) if isinstance(volumes, SEVERAL) else [volumes]
    if not items:
        raise InputError("the list of volumes is empty; give at least one")
    return items


def open_scans(images: Any, normalize: Normalize, axes: str | None, scratch: Scratch) -> list[Scan]:
    """All files are opened before the first is read. A `Scan` is taken as it is."""
    opened = [image if isinstance(image, Scan) else open_still(image, axes) for image in as_list(images)]
    return [v if isinstance(v, Scan) else Scan.survey(scratch.mapped(v), normalize) for v in opened]
