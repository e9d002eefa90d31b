"""Batches that were prepared beforehand, one in each file, and the arrays that such files hold."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng
from gpujobs.loaders.crop_and_mirror import CropAndMirror
from gpujobs.loaders.randomness import Deck
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.formats import is_folder, is_path, open_array, volumes_in
from gpujobs.loaders.volumes.source import Source


@dataclass(frozen=True)
class StoredArray:
    """An array that is no volume, such as a batch or a video."""

    name: str
    source: Source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some rows, or all. It may be a read-only view of the file."""
        box = whole(self.shape)
        return self.source.read(box if stop is None else (slice(start, stop), *box[1:]))


def open_all(given: Any, name: str, dataset: str | None = None) -> list[StoredArray]:
    """A list of files or arrays, the files of a folder, or a single file or array."""
    if is_path(given) and is_folder(folder := Path(given).expanduser()):
        items = volumes_in(folder)
    else:
        items = [given] if is_path(given) or hasattr(given, "shape") else list(given)
    if not items:
        raise InputError(f"{name} is empty; give at least one file or array")
    names = [os.fspath(item) if is_path(item) else f"{name}[{number}]" for number, item in enumerate(items)]
    return [StoredArray(own, open_array(item, dataset, own)) for own, item in zip(names, items, strict=True)]


class FileLoader(Loader):
    """One batch `(N, C, *size)` from each .npy or HDF5 file, as float32 with `mean` subtracted.

    `files` is a list or a folder. `labels` is likewise one file for each batch, or else one array or file
    with a row for every sample. The crop's place and the mirroring are drawn for each sample, or once for
    the batch if `per_sample` is false. `centred` takes the crop from the middle, as for validation.
    `dataset` and `label_dataset` name the arrays in files that hold several; with `label_dataset` alone,
    the labels are read from `files` too.
    """

    def __init__(
        self,
        files: Any,
        labels: Any = None,
        *,
        dataset: str | None = None,
        label_dataset: str | None = None,
        mean: Any = None,
        crop: int | Sequence[int] | None = None,
        centred: bool = False,
        mirror: bool = False,
        per_sample: bool = True,
        shuffle: bool = True,
        seed: int = 0,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        self._files = open_all(files, "files", dataset)
        for file in self._files:
            if len(file.shape) < 2:
                raise InputError(f"{file.name} has the shape {file.shape}, but a batch is (N, C, *size)")
        self._cropping, self._per_sample = CropAndMirror(mean, crop, centred, mirror), per_sample
        self._shape = self._cropping.common_shape({file.name: file.shape[1:] for file in self._files})
        if labels is None and label_dataset is not None:
            labels = [file.name for file in self._files]
        self._labels = None if labels is None else _labels_by_batch(labels, label_dataset, self._files)
        self._deck = Deck(len(self), self.seed) if shuffle else None

    def __len__(self) -> int:
        return len(self._files)

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        if self._deck is not None:
            index = self._deck.at(epoch * len(self) + index)
        images = self._files[index].read()
        x = np.empty((len(images), *self._shape), np.float32)
        for rows in [slice(i, i + 1) for i in range(len(x))] if self._per_sample else [slice(None)]:
            self._cropping.apply(images[rows], x[rows], rng)
        if self._labels is None:
            return x
        y = self._labels[index].read()
        return x, y.astype(y.dtype.newbyteorder("="))


def _labels_by_batch(labels: Any, dataset: str | None, files: list[StoredArray]) -> list[StoredArray]:
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Number):
        labels = np.array(labels)
    parts, counts = open_all(labels, "labels", dataset), [file.shape[0] for file in files]
    if len(parts) == 1:
        if parts[0].shape[:1] != (sum(counts),):
            raise InputError(
                f"the labels have the shape {parts[0].shape}, but there are {sum(counts)} samples"
            )
        return open_all(np.split(np.array(parts[0].read()), np.cumsum(counts)[:-1]), "labels")
    if len(parts) != len(files):
        raise InputError(f"there are {len(parts)} sets of labels for {len(files)} batches; give one for each")
    for part, file, count in zip(parts, files, counts, strict=True):
        if part.shape[:1] != (count,):
            raise InputError(f"{part.name} has the shape {part.shape}, but {file.name} has {count} samples")
    return parts
