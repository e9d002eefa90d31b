"""Training on images and their label maps."""

from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.autotrain import configure, dataset, file_pairs
from gpujobs.autotrain.configure import Budget, ClassVoxels, Size
from gpujobs.autotrain.dataset import BatchChoices, Dataset, HeldOutScores, Segmenter
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders import label_placement
from gpujobs.loaders.augment import RandomAffine, RandomIntensity
from gpujobs.loaders.base import Loader, draws_only_from_rng
from gpujobs.loaders.crops import CropLoader, crops_to_cover
from gpujobs.loaders.randomness import RandomStream, generator
from gpujobs.loaders.training_scan import Scratch, TrainingScan
from gpujobs.loaders.training_volumes import LabelMap, label_axes, open_for_training, read_blocks
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize, NormalizedVolume
from gpujobs.loaders.volumes.views import region_of
from gpujobs.text import counted, note
from gpujobs.training.metrics import overall

IGNORED = -1
USER_MODEL_MULTIPLE = 16
"""Most U-Nets halve their input up to four times."""


@dataclass(frozen=True)
class _Part:
    """A scan, or with a `box` the region of it that is trained on or held out."""

    scan: TrainingScan
    labels: LabelMap
    """On the model's grid and within the box, whereas `scan` is always whole."""
    truth: Volume
    """The same on the scan's own grid, where it is scored."""
    box: Box | None = None
    """In the scan's own indices."""

    def normalized(self, normalize: Normalize, scratch: Scratch) -> NormalizedVolume:
        """Normalised by the whole image, as it will be in inference."""
        image = self.scan.image(normalize, scratch)
        return replace(image, volume=region_of(image.volume, self.scan.box(self.box))) if self.box else image

    @property
    def name(self) -> str:
        box = ",".join(f"{part.start}:{part.stop}" for part in self.box or ())
        return f"{self.scan.stored.name}[{box}]" if box else self.scan.stored.name


class Segmentation(Dataset):
    network, metric = "unet", "dice"
    affine = RandomAffine(degrees=20, zoom=0.2, p=0.7)
    intensity = RandomIntensity(scale=0.25, shift=0.2, noise=0.15, gamma=0.5, blur=0.8)

    def __init__(self, options: TrainOptions, geometry: Geometry | None = None) -> None:
        pairs = _open_pairs(options)
        super().__init__(options, [image for image, _ in pairs], geometry)
        label_placement.note_placements(pairs)
        parts = [self._part(scan, labels) for scan, (_, labels) in zip(self.scans, pairs, strict=True)]
        self.class_voxels = [_class_voxels(part.labels) for part in parts]
        self.values = sorted({value for part in parts for value in part.labels.voxels})
        dataset.check_classes(self.values)
        if self.values[0] < 0:
            raise InputError(
                f"the labels hold {self.values[0]}; if that means unlabelled, use --ignore-label"
            )
        self.digest = self.digest_of(
            [dataset.checksum(each) for p in parts for each in (p.scan.stored, p.truth)]
        )
        self._training, self._held = self._split(parts)
        held = "its far end" if len(parts) == 1 and self._held else len(self._held)
        self.summary = f"{counted(len(parts), 'scans')} ({held} held out)"

    def _part(self, scan: TrainingScan, labels: Volume) -> _Part:
        truth = label_placement.on_the_scan(labels, scan.stored, self.scratch)
        found = self._label_map(scan.labels(truth, self.scratch))
        values = self._label_map(truth).voxels if scan.is_resampled else found.voxels
        if marks := [value for value in values if value and value in labels.header.missing]:
            raise InputError(f"{labels.name} marks {marks[0]} as missing; add --ignore-label {marks[0]}")
        if lost := [value for value in values if value not in found.voxels]:
            note(f"the label {lost[0]} in {labels.name} is lost in resampling; a finer --spacing keeps it")
        return _Part(scan, found, truth)

    def _label_map(self, volume: Volume) -> LabelMap:
        rng = generator(self.options.seed, RandomStream.SAMPLING)
        found = LabelMap.sample(volume, rng, dataset.MOST_CLASSES + 1)
        if self.options.ignore_label is not None:
            found.voxels.pop(self.options.ignore_label, None)
        return found

    def _split(self, parts: list[_Part]) -> tuple[list[_Part], list[_Part]]:
        share = self.options.validation
        if len(parts) == 1 and share:
            return self._cut(parts[0], share)
        held = configure.held_out(len(parts), share, generator(self.options.seed, RandomStream.ORDER))
        for value in self.values:  # a class must not be held out whole
            having = [number for number, part in enumerate(parts) if value in part.labels.voxels]
            held[having[0]] &= not held[having].all()
        return list(compress(parts, ~held)), list(compress(parts, held))

    def _cut(self, part: _Part, share: float) -> tuple[list[_Part], list[_Part]]:
        """Hold out a lone scan's last slices, or the end of its longest axis where it has few."""
        shape, axis = part.truth.shape, part.scan.stored.depth_axis
        if len(shape) == 2 or shape[axis] < configure.THINNEST_VOLUME:
            axis = int(np.argmax(shape))
        cut = max(1, shape[axis] - max(1, round(shape[axis] * share)))

        def side(start: int, stop: int) -> _Part:
            box = (*whole(shape)[:axis], slice(start, stop), *whole(shape)[axis + 1 :])
            labels = self._label_map(region_of(part.labels.volume, part.scan.box(box)))
            return _Part(part.scan, labels, region_of(part.truth, box), box)

        training, held = side(0, cut), side(cut, shape[axis])
        if lost := [value for value in self.values if value not in training.labels.voxels]:
            raise InputError(
                f"the label {lost[0]} occurs only in {held.name}, which would be held out; use --validation 0"
            )
        return [training], [held]

    def default_size(self, budget: Budget) -> Size:
        shape, spacing = self.typical([part.labels.volume.shape for part in self._training])
        multiple = USER_MODEL_MULTIPLE if self.options.model else None
        return configure.crop_for(shape, spacing, budget.crop_voxels[len(shape)], multiple)

    def inference_fields(self, size: Size) -> dict[str, Any]:
        return {"activation": "argmax", "window": size}

    def loaders(self, description: Description, batching: BatchChoices) -> tuple[Loader, Loader | None]:
        size, normalize = description.window, description.normalize
        assert size

        def crops(parts: list[_Part], batches: int, augment: Any = None) -> Loader:
            images = [part.normalized(normalize, self.scratch) for part in parts]
            labels = [part.labels for part in parts]
            more = {"batches": batches, "seed": self.options.seed, "augment": augment}
            return _NumberedCrops(self.values, images, labels, size, batching.batch_size, **more)

        training, held = (
            sum(crops_to_cover(part.labels.volume.shape, size) for part in parts)
            for parts in (self._training, self._held)
        )
        batches = dataset.epoch_batches(training, batching.batch_size)
        validated = min(ceil_div(2 * held, batching.batch_size), batches // 5)
        augment = self.augmentation(size, normalize, batching)
        return crops(self._training, batches, augment), crops(self._held, validated) if held else None

    def score(self, best: dict[str, Any], segment: Segmenter) -> HeldOutScores:
        """Dice on whole scans, unlike the validation after each epoch, which is on crops."""
        ignored = self.options.ignore_label
        found = [dice(segment(p.scan.stored, p.box), p.truth, self.values, ignored) for p in self._held]
        by_class = zip(self.values, np.transpose(found), strict=True)
        means = {str(value): overall(by_scan) for value, by_scan in by_class if value != 0}
        return HeldOutScores(self.metric, means, [part.name for part in self._held])


class _NumberedCrops(CropLoader):
    """Crops whose label values are replaced by their classes' numbers. Any other value is ignored."""

    def __init__(self, values: list[int], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._values = values

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        x, y = super().make(epoch, index, rng)
        numbers = np.full(y.shape, IGNORED, np.int16)
        for number, value in enumerate(self._values):
            numbers[y == value] = number
        return x, numbers


def dice(predicted: Any, labels: Volume, values: list[int], ignored: int | None) -> np.ndarray:
    """The Dice score of each value; NaN for one that neither map holds."""
    common, either = np.zeros((2, len(values)))
    for box, block in read_blocks(labels):
        true = np.rint(block[0]) if block.dtype.kind == "f" else block[0]
        known = ... if ignored is None else true != ignored
        true, found = true[known], np.asarray(predicted[box])[known]
        for number, value in enumerate(values):
            ours, theirs = found == value, true == value
            common[number] += np.count_nonzero(ours & theirs)
            either[number] += np.count_nonzero(ours) + np.count_nonzero(theirs)
    return np.divide(2 * common, either, out=np.full(len(values), np.nan), where=either > 0)


def _class_voxels(labels: LabelMap) -> ClassVoxels:
    shape = labels.volume.shape
    return {value: np.column_stack(np.unravel_index(flat, shape)) for value, flat in labels.voxels.items()}


def _open_pairs(options: TrainOptions) -> list[tuple[Volume, Volume]]:
    """Only headers are read, so that every problem that they show can be listed at once."""
    problems, opened = file_pairs.Problems(), []
    for image_path, label_path in _paths(options, problems):
        with problems.reading():
            image = open_for_training(image_path, options.axes, options.dataset)
            labels = open_for_training(
                label_path, label_axes(options.axes), options.label_dataset
            ).as_labels()
            if labels.channels > 1 or label_placement.shapes_differ(labels, image):
                shapes = f"{image.name} {image.source.shape} and {labels.name} {labels.source.shape}"
                problems.add("pairs whose shapes differ (for channels, see --axes)", shapes)
            elif label_placement.directions_differ(labels, image):
                problems.add("pairs whose axes point different ways", f"{image.name} and {labels.name}")
            opened.append((image, labels))
    dataset.check_alike([image for image, _ in opened], problems)
    return opened


def _paths(options: TrainOptions, problems: file_pairs.Problems) -> list[tuple[Path | list[Path], Path]]:
    images, labels = file_pairs.find(options)
    same = {path.resolve() for path in images} & {path.resolve() for path in labels}
    if same and options.dataset == options.label_dataset:
        raise InputError(
            f"{min(same).name} is given as an image and as labels; keep them apart, "
            "or name the arrays of one file with --dataset and --label-dataset"
        )
    scans = file_pairs.scans_among(images, labels)
    return [
        (scans[scan], own) for scan, own in file_pairs.pair_given(options.images, [*scans], labels, problems)
    ]
