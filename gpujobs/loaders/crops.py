"""Random crops of volumes and their label maps, for training a segmentation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.grouping import ceil_div
from gpujobs.loaders.balanced import epoch_length
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng, stack
from gpujobs.loaders.randomness import Deck
from gpujobs.loaders.training_volumes import TrainingVolumes, as_list
from gpujobs.loaders.volumes.boxes import box_at
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize


class CropLoader(Loader):
    """Float32 crops `(N, C, *size)` with their int64 labels `(N, *size)`, from each volume in turn.

    `images` and `labels` are a volume each, or lists of them, as arrays or files. Files are mapped, and
    compressed ones first unpacked to a temporary folder. A share `foreground` of the crops holds a
    labelled voxel, of each class of its volume equally often. An epoch has `batches` batches: by default
    as many as would hold all the voxels. With `orientation` and `spacing`, as in `Model`, images and labels
    are turned and resampled first, and `size` counts those voxels.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        size: int | Sequence[int],
        minibatch: int = 2,
        *,
        foreground: float = 1 / 3,
        normalize: Normalize = None,
        axes: str | None = None,
        orientation: str | None = None,
        spacing: Any = None,
        batches: int | None = None,
        seed: int = 0,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        if not 0 <= foreground <= 1:
            raise InputError(f"foreground is a share of the crops, between 0 and 1, not {foreground!r}")
        self._minibatch, self._foreground = whole_number("minibatch", minibatch), foreground
        self._images = TrainingVolumes(images, size, normalize, axes, Geometry.stated(orientation, spacing))
        volumes, labels = self._images.volumes, [] if labels is None else as_list(labels)
        if labels and len(labels) != len(volumes):
            raise InputError(f"there are {len(labels)} label maps for {len(volumes)} images; give one each")
        self._maps = self._images.label_maps(labels, axes, self.seed)
        self._classes = [[value for value in labelled.voxels if value > 0] for labelled in self._maps]
        self._labelled = [number for number, classes in enumerate(self._classes) if classes]
        self._deck = Deck(len(volumes), self.seed)
        crops = sum(crops_to_cover(volume.shape, self._images.size) for volume in volumes)
        self._batches = epoch_length(batches, crops, self._minibatch)

    def __len__(self) -> int:
        return self._batches

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        first = (epoch * len(self) + index) * self._minibatch
        return stack([self._sample(first + i, rng) for i in range(self._minibatch)])

    def _sample(self, index: int, rng: np.random.Generator) -> Any:
        number, voxel = self._deck.at(index), None
        # By the sample's index rather than by chance, so that even small batches get their share.
        if self._labelled and int((index + 1) * self._foreground) > int(index * self._foreground):
            number = number if self._classes[number] else rng.choice(self._labelled)
            labels = self._maps[number]
            flat = rng.choice(labels.voxels[rng.choice(self._classes[number])])
            voxel = np.array(np.unravel_index(flat, labels.volume.shape))
        shape, extent = np.array(self._images.volumes[number].shape), self._images.extents[number]
        box = box_at(crop_start(shape, extent, voxel, rng), extent)
        x = self._images.crop(number, box)
        return (x, self._maps[number].crop(box).reshape(self._images.size)) if self._maps else x


def crop_start(
    shape: np.ndarray, size: np.ndarray, voxel: np.ndarray | None, rng: np.random.Generator
) -> Any:
    """A random corner. The crop has `voxel` in its middle half where the rim allows.

    Along an axis that is shorter than the crop, the volume lies in the middle, as it does for `Windows`.
    """
    room = shape - size
    if voxel is None:
        start = rng.integers(np.maximum(room, 0) + 1)
    else:
        start = np.clip(voxel - rng.integers(size // 4, size - size // 4), 0, np.maximum(room, 0))
    return np.where(room < 0, ceil_div(room, 2), start)


def crops_to_cover(shape: tuple[int, ...], size: tuple[int, ...]) -> int:
    return max(1, round(math.prod(shape) / math.prod(size)))
