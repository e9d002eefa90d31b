"""What a segmentation and a classification have in common."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpujobs.autotrain import common_grid, configure
from gpujobs.autotrain.configure import Budget, ClassVoxels, Size
from gpujobs.autotrain.file_pairs import Problems
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders.augment import RandomAffine, RandomIntensity, RandomMirror
from gpujobs.loaders.base import Augment, Loader
from gpujobs.loaders.training_scan import Scratch, TrainingScan
from gpujobs.loaders.training_volumes import crop_size, read_blocks
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize, not_finite, refuse_not_finite
from gpujobs.text import counted, table
from gpujobs.training.metrics import overall

MOST_CLASSES = 256
EPOCH_BATCHES = (50, 250)
"""An epoch covers the data once, within these bounds: it ends with a validation and a checkpoint."""

Segmenter = Callable[[Volume, tuple[slice, ...] | None], Any]
"""Applies the trained model to a volume, or to a box in it."""


@dataclass(frozen=True)
class BatchChoices:
    """The choices that training needs and inference doesn't."""

    batch_size: int
    microbatch: int
    mirror_axes: Sequence[int]


@dataclass(frozen=True)
class HeldOutScores:
    metric: str
    by_class: dict[str, float]
    held_out: list[str]

    @property
    def mean(self) -> float:
        return overall(list(self.by_class.values()))

    def table(self) -> str:
        """A class that the held-out data lacks has no score."""
        rows = [("class", f"held-out {self.metric}")]
        for name, value in [*self.by_class.items(), ("mean", self.mean)]:
            rows.append((name, "absent" if math.isnan(value) else f"{value:.4f}"))
        return table(rows)


class Dataset(ABC):
    """The data of a run, checked and split. A subclass's constructor sets the attributes."""

    network: str
    metric: str
    affine: RandomAffine
    intensity: RandomIntensity
    class_voxels: list[ClassVoxels]
    """On the model's grid, as are all shapes and axes here."""
    values: list[int]
    """The label value of each class."""
    digest: str
    """Changes with the data, but not when the files are moved or copied."""
    summary: str

    def __init__(self, options: TrainOptions, volumes: list[Volume], geometry: Geometry | None) -> None:
        """`geometry` is that of the run to continue."""
        self.options, self.scratch = options, Scratch()
        self.geometry = geometry or common_grid.choose(volumes, options)
        common_grid.scans_on(self.geometry, volumes)  # refuses what it must before any file is unpacked
        self.volumes = list(map(self.scratch.mapped, volumes))
        """As they are stored."""
        self.scans = common_grid.scans_on(self.geometry, self.volumes)
        self.depth_axis = self.scans[0].turned.depth_axis
        common_grid.note_leftovers(self.geometry, self.scans, options)

    def digest_of(self, checksums: list[Any]) -> str:
        """A header counts where it changes what the model gets."""
        changed = [
            (number, scan.grid.turn.order, scan.grid.turn.flipped, scan.shape)
            for number, scan in enumerate(self.scans)
            if scan.is_turned or scan.is_resampled
        ]
        return str(checksums + changed)

    @abstractmethod
    def default_size(self, budget: Budget) -> Size:
        """The patch that the model sees, where --patch doesn't say."""

    @abstractmethod
    def inference_fields(self, size: Size) -> dict[str, Any]:
        """The part of the `Description` that says how the model is applied."""

    @abstractmethod
    def loaders(self, description: Description, batching: BatchChoices) -> tuple[Loader, Loader | None]:
        """For training, and for validation if anything is held out. Targets are class numbers."""

    @abstractmethod
    def score(self, best: dict[str, Any], segment: Segmenter) -> HeldOutScores:
        """`best` is the record of the epoch whose weights `infer` will use."""

    def mirror_axes(self, size: Size) -> list[int]:
        """The axes of the patch along which samples may be mirrored."""
        if self.options.mirror is not None:
            return list(range(len(size) * self.options.mirror))
        free = configure.mirror_axes(self.class_voxels, [scan.shape for scan in self.scans])
        return [number for number, axis in enumerate(self._axes(len(size))) if axis in free]

    def typical(self, shapes: Sequence[Size]) -> tuple[list[float], list[float]]:
        """The median shape and spacing, along the axes that a patch has."""
        shape = np.median(shapes, axis=0)
        rank = 2 if shape[self.depth_axis] < configure.THINNEST_VOLUME else len(shape)
        return shape[self._axes(rank)].tolist(), self.spacing(rank)

    def spacing(self, rank: int) -> list[float]:
        known = [scan.spacing for scan in self.scans if scan.spacing]
        return np.median(known, axis=0)[self._axes(rank)].tolist() if known else [1.0] * rank

    def _axes(self, rank: int) -> list[int]:
        """The volumes' axes that a patch of this rank has."""
        axes = range(len(self.volumes[0].shape))
        return [axis for axis in axes if rank == len(axes) or axis != self.depth_axis]

    def describe(self, budget: Budget) -> Description:
        options, channels = self.options, self.volumes[0].channels
        size = crop_size(options.patch, self.volumes) if options.patch else self.default_size(budget)
        shape = (channels, len(self.values), size, self.spacing(len(size)))
        widths = (options.width or budget.width, budget.widest)
        architecture = None if options.model else configure.architecture_for(self.network, *shape, *widths)
        labels = None if self.values == list(range(len(self.values))) else tuple(self.values)
        applied = self.inference_fields(size) | asdict(self.geometry)
        return Description(architecture, self._normalization(), labels=labels, **applied)

    def _normalization(self) -> Normalize:
        """CT has absolute units, which each scan's own statistics would throw away."""
        if self.options.normalize is not None:
            return None if self.options.normalize == "none" else self.options.normalize
        some = list(zip(self.scans, self.class_voxels, strict=True))[:: 1 + len(self.scans) // 20]
        if self.volumes[0].channels > 1 or not all(
            configure.is_hounsfield(_thinned(s.turned)) for s, _ in some
        ):
            return "zscore"
        near = [values for scan, class_voxels in some for values in _surroundings(scan, class_voxels)]
        return (near and configure.intensity_window(np.concatenate(near))) or "zscore"

    def augmentation(self, size: Size, normalize: Normalize, batching: BatchChoices) -> list[Augment]:
        axes = configure.rotation_axes(size, self.spacing(len(size)))
        steps: list[Augment] = [replace(self.affine, axes=axes)] if axes else []
        if batching.mirror_axes:
            steps.append(RandomMirror(batching.mirror_axes))
        # Without a z-score, the intensities themselves may carry the meaning.
        return [*steps, self.intensity if normalize == "zscore" else RandomIntensity(shift=0.02)]


def epoch_batches(samples: int, batch_size: int) -> int:
    return int(np.clip(ceil_div(samples, batch_size), *EPOCH_BATCHES))


def check_alike(volumes: Sequence[Volume], problems: Problems) -> None:
    """All images must go through one network."""
    kinds = [f"{len(v.shape)}-D with {counted(v.channels, 'channels')}" for v in volumes]
    usual = max(dict.fromkeys(kinds), key=kinds.count, default="")
    for volume, kind in zip(volumes, kinds, strict=True):
        if kind != usual:
            problems.add(f"images that are not {usual} like the others", f"{volume.name} ({kind})")
    problems.raise_any()


def check_classes(values: Sequence[Any]) -> None:
    if len(values) < 2:
        found = f"only the value {values[0]}" if values else "nothing but --ignore-label"
        raise InputError(f"the labels hold {found}; training needs two classes or more")
    if len(values) > MOST_CLASSES:
        raise InputError(
            f"the labels have {len(values):,} values, and the limit is {MOST_CLASSES} classes; "
            "give classes, not intensities or a number for each object"
        )


def checksum(volume: Volume) -> int:
    """A CRC of the values. It also refuses NaN, since only some normalisations look at every voxel."""
    if volume.header.marks_missing:
        refuse_not_finite(volume)
    total = zlib.crc32(repr(volume.shape).encode())
    for _, values in read_blocks(volume.unmarked()):
        if not np.isfinite(values).all():
            raise not_finite(volume)
        total = zlib.crc32(values.tobytes(), total)
    return total


def _thinned(volume: Volume) -> np.ndarray:
    return volume.read(tuple(slice(None, None, 1 + length // 32) for length in volume.shape))


def _surroundings(scan: TrainingScan, class_voxels: ClassVoxels) -> list[np.ndarray]:
    """The values at and beside some voxels of each foreground class."""
    samples = [rows[:: 1 + len(rows) // 64] for value, rows in class_voxels.items() if value]
    voxels = [voxel for rows in samples for voxel in scan.turned_voxels(rows).tolist()]
    return [scan.turned.read(tuple(slice(max(i - 3, 0), i + 4) for i in voxel)).ravel() for voxel in voxels]
