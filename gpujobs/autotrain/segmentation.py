"""Training on images and their label maps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.autotrain import configure, file_pairs
from gpujobs.autotrain.configure import Budget, Marks
from gpujobs.autotrain.dataset import (
    MOST_CLASSES,
    BatchChoices,
    Dataset,
    Scores,
    Segmenter,
    check_alike,
    check_classes,
    checksum,
    epoch_batches,
)
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders import training_volumes
from gpujobs.loaders.augment import RandomAffine, RandomIntensity
from gpujobs.loaders.base import Loader
from gpujobs.loaders.crops import CropLoader, crops_to_cover
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.training_volumes import LabelMap, Scan
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.views import region_of
from gpujobs.text import counted
from gpujobs.training.metrics import overall

IGNORED = -1
USER_MODEL_MULTIPLE = 16
"""Most U-Nets halve their input up to four times."""


@dataclass(frozen=True)
class _Part:
    """A scan, or with a `box` the piece of it that is trained on or held out."""

    image: Volume
    labels: LabelMap
    """Of the piece."""
    box: Box | None = None

    def scan(self, normalize: training_volumes.Normalize) -> Scan:
        """Normalised by the whole image, as it will be in inference."""
        scan = Scan.survey(self.image, normalize)
        return replace(scan, volume=region_of(self.image, self.box)) if self.box else scan

    @property
    def name(self) -> str:
        box = ",".join(f"{part.start}:{part.stop}" for part in self.box or ())
        return f"{self.image.name}[{box}]" if box else self.image.name


class Segmentation(Dataset):
    network, metric = "unet", "dice"
    turning = RandomAffine(degrees=20, zoom=0.2, p=0.7)
    shading = RandomIntensity(scale=0.25, shift=0.2, noise=0.15, gamma=0.5, blur=0.8)

    def __init__(self, request: TrainOptions) -> None:
        super().__init__(request)
        opened = [tuple(map(self.scratch.mapped, pair)) for pair in _open_pairs(request)]
        parts = [_Part(image, self._survey(labels)) for image, labels in opened]
        self.volumes, self.marks = [part.image for part in parts], [_marks(part.labels) for part in parts]
        self.values = sorted({value for marks in self.marks for value in marks})
        check_classes(self.values)
        if self.values[0] < 0:
            raise InputError(
                f"the labels hold {self.values[0]}; if that means unlabelled, use --ignore-label"
            )
        self.digest = str([checksum(volume) for pair in opened for volume in pair])
        self._training, self._held = self._split(parts)
        held = "its far end" if parts[1:] == [] and self._held else len(self._held)
        self.summary = f"{counted(len(parts), 'scans')} ({held} held out)"

    def _survey(self, volume: Volume) -> LabelMap:
        found = LabelMap.survey(volume, generator(self.request.seed, RandomStream.SURVEY), MOST_CLASSES + 1)
        return LabelMap(
            volume, {v: rows for v, rows in found.voxels.items() if v != self.request.ignore_label}
        )

    def _split(self, parts: list[_Part]) -> tuple[list[_Part], list[_Part]]:
        share = self.request.validation
        if len(parts) == 1 and share:
            return self._cut(parts[0], share)
        held = configure.held_out(len(parts), share, generator(self.request.seed, RandomStream.ORDER))
        for value in self.values:  # a class must not be held out whole
            having = [number for number, part in enumerate(parts) if value in part.labels.voxels]
            held[having[0]] &= not held[having].all()
        sides = (
            [part for part, out in zip(parts, held, strict=True) if out == side] for side in (False, True)
        )
        return next(sides), next(sides)

    def _cut(self, part: _Part, share: float) -> tuple[list[_Part], list[_Part]]:
        """Hold out a lone scan's last slices, or the end of its longest axis where it has few."""
        shape, axis = part.image.shape, part.image.depth_axis
        if len(shape) == 2 or shape[axis] < configure.THINNEST_VOLUME:
            axis = int(np.argmax(shape))
        cut = max(1, shape[axis] - max(1, round(shape[axis] * share)))
        before, after = (
            (*whole(shape)[:axis], side, *whole(shape)[axis + 1 :])
            for side in (slice(0, cut), slice(cut, shape[axis]))
        )
        training, held = (
            _Part(part.image, self._survey(region_of(part.labels.volume, box)), box)
            for box in (before, after)
        )
        if lost := [value for value in self.values if value not in training.labels.voxels]:
            raise InputError(
                f"the label {lost[0]} occurs only in {held.name}, which would be held out; use --validation 0"
            )
        return [training], [held]

    def describe(self, budget: Budget) -> Description:
        shape, spacing = self.typical([part.labels.volume.shape for part in self._training])
        multiple = USER_MODEL_MULTIPLE if self.request.model else None
        size = (
            training_volumes.crop_size(self.request.patch, self.volumes)
            if self.request.patch
            else configure.crop_for(shape, spacing, budget.crop_voxels[len(shape)], multiple)
        )
        return self.description(size, budget, activation="argmax", window=size)

    def loaders(self, description: Description, feeding: BatchChoices) -> tuple[Loader, Loader | None]:
        size, normalize = description.window, description.normalize
        assert size

        def crops(parts: list[_Part], batches: int, augment: Any = None) -> Loader:
            images, labels = [part.scan(normalize) for part in parts], [part.labels for part in parts]
            options = {"batches": batches, "seed": self.request.seed, "augment": augment}
            return _Numbered(CropLoader(images, labels, size, feeding.batch_size, **options), self.values)

        training, held = (
            sum(crops_to_cover(part.labels.volume.shape, size) for part in parts)
            for parts in (self._training, self._held)
        )
        batches = epoch_batches(training, feeding.batch_size)
        checked = min(-(-2 * held // feeding.batch_size), batches // 5)
        augment = self.augmentation(size, normalize, feeding)
        return crops(self._training, batches, augment), crops(self._held, checked) if held else None

    def score(self, best: dict[str, Any], segment: Segmenter) -> Scores:
        """On whole scans, unlike the validation after each epoch."""
        found = [
            dice(segment(part.image, part.box), part.labels.volume, self.values, self.request.ignore_label)
            for part in self._held
        ]
        means = {
            str(value): overall(row) for value, row in zip(self.values, np.transpose(found), strict=True)
        }
        means.pop("0", None)
        return Scores(self.metric, means, [part.name for part in self._held])


class _Numbered(Loader):
    """Crops whose label values are replaced by their classes' numbers. Any other value is ignored."""

    def __init__(self, crops: CropLoader, values: list[int]) -> None:
        self._crops, self._values = crops, np.array(values)

    def __len__(self) -> int:
        return len(self._crops)

    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        x, y = self._crops.batch(epoch, index)
        numbers = np.full(y.shape, IGNORED, np.int16)
        for number, value in enumerate(self._values):
            numbers[y == value] = number
        return x, numbers


def dice(predicted: Any, labels: Volume, values: list[int], ignored: int | None) -> np.ndarray:
    """For each value; NaN for one that neither map holds."""
    common, either = np.zeros((2, len(values)))
    for box, block in training_volumes.pieces(labels):
        true = np.rint(block[0]) if block.dtype.kind == "f" else block[0]
        known = ... if ignored is None else true != ignored
        true, found = true[known], np.asarray(predicted[box])[known]
        for number, value in enumerate(values):
            ours, theirs = found == value, true == value
            common[number] += np.count_nonzero(ours & theirs)
            either[number] += np.count_nonzero(ours) + np.count_nonzero(theirs)
    return np.divide(2 * common, either, out=np.full(len(values), np.nan), where=either > 0)


def _marks(labels: LabelMap) -> Marks:
    shape = labels.volume.shape
    return {value: np.column_stack(np.unravel_index(flat, shape)) for value, flat in labels.voxels.items()}


def _open_pairs(request: TrainOptions) -> list[tuple[Volume, Volume]]:
    """Only headers are read, so that all that they show is listed at once."""
    problems, opened = file_pairs.Problems(), []
    for image_path, label_path in _paths(request, problems):
        try:
            image = training_volumes.open_still(image_path, request.axes, request.dataset)
            labels = training_volumes.open_still(
                label_path, training_volumes.label_axes(request.axes), request.label_dataset
            )
        except InputError as error:
            problems.add_unreadable(error)
            continue
        if (labels.shape, labels.channels) != (image.shape, 1):
            shapes = f"{image.name} {image.source.shape} and {labels.name} {labels.source.shape}"
            problems.add("pairs whose shapes differ (for channels, see --axes)", shapes)
        elif len({_orientation(image), _orientation(labels)} - {None}) > 1:
            problems.add("pairs whose axes point different ways", f"{image.name} and {labels.name}")
        opened.append((image, labels))
    check_alike([image for image, _ in opened], problems)
    return opened


def _paths(request: TrainOptions, problems: file_pairs.Problems) -> list[tuple[Path, Path]]:
    assert request.labels
    images, labels = file_pairs.expand(request.images), file_pairs.expand(request.labels)
    same = {path.resolve() for path in images} & {path.resolve() for path in labels}
    if same and request.dataset == request.label_dataset:
        raise InputError(
            f"{min(same).name} is given as an image and as labels; keep them apart, "
            "or name the arrays of one file with --dataset and --label-dataset"
        )
    return file_pairs.pair_given(request.images, images, labels, problems)


def _orientation(volume: Volume) -> tuple[int, ...] | None:
    """Where each axis points. The identity is what tools write that know nothing of the scan."""
    if volume.affine is None or np.array_equal(volume.affine, np.eye(4)):
        return None
    columns = volume.affine[:3, :3].T
    return tuple(np.argmax(np.hstack([columns, -columns]), axis=1).tolist())
