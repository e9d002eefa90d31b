"""What a segmentation and a classification have in common."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpujobs.autotrain import configure
from gpujobs.autotrain.configure import Budget, Marks, Size
from gpujobs.autotrain.file_pairs import Problems
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders import training_volumes
from gpujobs.loaders.augment import RandomAffine, RandomIntensity, RandomMirror
from gpujobs.loaders.base import Augment, Loader
from gpujobs.loaders.volumes import Volume
from gpujobs.text import counted, note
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
class Scores:
    metric: str
    by_class: dict[str, float]
    held_out: list[str]

    @property
    def mean(self) -> float:
        return overall(list(self.by_class.values()))

    def table(self) -> list[str]:
        """A class that the held-out data lacks has no score."""
        rows = [("class", f"held-out {self.metric}")]
        for name, value in [*self.by_class.items(), ("mean", self.mean)]:
            rows.append((name, "absent" if math.isnan(value) else f"{value:.4f}"))
        width = max(len(name) for name, _ in rows)
        return [f"{name:<{width}}  {value}" for name, value in rows]


class Dataset(ABC):
    """The data of a run, checked and split. A subclass's constructor sets the attributes."""

    network: str
    metric: str
    turning: RandomAffine
    shading: RandomIntensity
    volumes: list[Volume]
    marks: list[Marks]
    """Of each volume."""
    values: list[int]
    """The label value of each class."""
    digest: str
    """Changes with the data, but not when the files are moved or copied."""
    summary: str

    def __init__(self, request: TrainOptions) -> None:
        self.request, self.scratch = request, training_volumes.Scratch()

    @abstractmethod
    def describe(self, budget: Budget) -> Description: ...

    @abstractmethod
    def loaders(self, description: Description, feeding: BatchChoices) -> tuple[Loader, Loader | None]:
        """For training, and for validation if anything is held out. Targets are class numbers."""

    @abstractmethod
    def score(self, best: dict[str, Any], segment: Segmenter) -> Scores:
        """`best` is the record of the epoch whose weights the folder stands for."""

    def mirror_axes(self, size: Size) -> list[int]:
        """Counted among the patch's axes."""
        if self.request.mirror is not None:
            return list(range(len(size) * self.request.mirror))
        free = configure.mirror_axes(self.marks, [volume.shape for volume in self.volumes])
        return [number for number, axis in enumerate(self._axes(len(size))) if axis in free]

    def typical(self, shapes: Sequence[Size]) -> tuple[list[float], list[float]]:
        """The median shape and spacing, along the axes that a patch has."""
        shape = np.median(shapes, axis=0)
        if self.request.patch:
            rank = len(training_volumes.crop_size(self.request.patch, self.volumes))
        else:
            rank = 2 if shape[self.volumes[0].depth_axis] < configure.THINNEST_VOLUME else len(shape)
        return shape[self._axes(rank)].tolist(), self.spacing(rank)

    def spacing(self, rank: int) -> list[float]:
        known = [volume.spacing for volume in self.volumes if volume.spacing]
        return np.median(known, axis=0)[self._axes(rank)].tolist() if known else [1.0] * rank

    def _axes(self, rank: int) -> list[int]:
        first = self.volumes[0]
        return [
            axis for axis in range(len(first.shape)) if rank == len(first.shape) or axis != first.depth_axis
        ]

    def description(self, size: Size, budget: Budget, **applying: Any) -> Description:
        shape = (self.volumes[0].channels, len(self.values), size, self.spacing(len(size)))
        widths = (self.request.width or budget.width, budget.widest)
        architecture = (
            None if self.request.model else configure.architecture_for(self.network, *shape, *widths)
        )
        labels = None if self.values == list(range(len(self.values))) else tuple(self.values)
        return Description(architecture, self._normalization(), labels=labels, **applying)

    def _normalization(self) -> training_volumes.Normalize:
        """CT has absolute units, which each scan's own statistics would throw away."""
        if self.request.normalize is not None:
            return None if self.request.normalize == "none" else self.request.normalize
        some = list(zip(self.volumes, self.marks, strict=True))[:: 1 + len(self.volumes) // 20]
        if not all(volume.channels == 1 and configure.is_hounsfield(_thinned(volume)) for volume, _ in some):
            return "zscore"
        near = [values for volume, marks in some for values in _surroundings(volume, marks)]
        return (near and configure.intensity_window(np.concatenate(near))) or "zscore"

    def augmentation(
        self, size: Size, normalize: training_volumes.Normalize, feeding: BatchChoices
    ) -> list[Augment]:
        axes = configure.turning_axes(size, self.spacing(len(size)))
        steps: list[Augment] = [replace(self.turning, axes=axes)] if axes else []
        if feeding.mirror_axes:
            steps.append(RandomMirror(feeding.mirror_axes))
        # Without a z-score, the intensities themselves may carry the meaning.
        return [*steps, self.shading if normalize == "zscore" else RandomIntensity(shift=0.02)]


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
    spacings = np.array([volume.spacing for volume in volumes if volume.spacing] or [(1.0,)])
    if (spread := (spacings.max(axis=0) / spacings.min(axis=0)).max()) > 2:
        note(f"voxel sizes differ by up to {spread:.1f} times; resampling the scans to one size may help")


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
    """Of the values. This pass sees every voxel whatever the normalisation, so it also checks them."""
    total = zlib.crc32(repr(volume.shape).encode())
    for _, values in training_volumes.pieces(volume):
        if not np.isfinite(values).all():
            raise InputError(f"{volume.name} holds NaN or infinite values; replace them with numbers")
        total = zlib.crc32(values.tobytes(), total)
    return total


def _thinned(volume: Volume) -> np.ndarray:
    return volume.read(tuple(slice(None, None, 1 + length // 32) for length in volume.shape))


def _surroundings(volume: Volume, marks: Marks) -> list[np.ndarray]:
    """The values at and beside some voxels of each foreground class."""
    voxels = [
        voxel for value, rows in marks.items() if value for voxel in rows[:: 1 + len(rows) // 64].tolist()
    ]
    return [volume.read(tuple(slice(max(i - 3, 0), i + 4) for i in voxel)).ravel() for voxel in voxels]
