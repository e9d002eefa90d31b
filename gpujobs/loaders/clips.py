"""Clips of consecutive frames from videos that are stored as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.arrays import ArrayLoader
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng
from gpujobs.loaders.crop_and_mirror import CropAndMirror
from gpujobs.loaders.stored import StoredArray, open_all


class ClipLoader(Loader):
    """One clip from each video in an epoch: `length` frames, `step` apart, as float32 `(N, C, T, Y, X)`.

    `videos` is a list of arrays or of .npy or HDF5 files, or a folder; `axes` gives their order of axes.
    A clip's frames share one crop and one mirroring. `centred` takes the middle in space and in time.
    With `flow`, the two channels are horizontal and vertical motion, and a mirror negates the first.
    `stacked` gives `(N, T * C, Y, X)` for a 2-D network.
    """

    def __init__(
        self,
        videos: Any,
        labels: Any,
        length: int,
        minibatch: int = 16,
        *,
        step: int = 1,
        axes: str = "TYXC",
        dataset: str | None = None,
        flow: bool = False,
        stacked: bool = False,
        mean: Any = None,
        crop: int | Sequence[int] | None = None,
        centred: bool = False,
        mirror: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        if axes.upper() not in ("TYXC", "TCYX"):
            raise InputError(f"axes must be 'TYXC' or 'TCYX', not {axes!r}")
        videos = list(videos) if getattr(videos, "ndim", 0) == 5 else videos
        self._videos = open_all(videos, "videos", dataset)
        if labels is not None and len(labels) != len(self._videos):
            raise InputError(f"there are {len(labels)} labels for {len(self._videos)} videos; give one each")
        self._length, self._step = whole_number("length", length), whole_number("step", step)
        self._span = (self._length - 1) * self._step + 1
        self._order = tuple(axes.upper().index(axis) for axis in "TCYX")
        self._flow, self._stacked, self._centred = flow, stacked, centred
        self._cropping = CropAndMirror(mean, crop, centred, mirror)
        self._shape = self._cropping.common_shape({v.name: self._frame_shape(v) for v in self._videos})
        if flow and mirror and mean is None and any(v.source.dtype.kind == "u" for v in self._videos):
            raise InputError(
                "a mirror can't negate unsigned flow; give the value of no motion, as in mean=128"
            )
        self._picks = ArrayLoader(np.arange(len(self._videos)), labels, minibatch, shuffle, seed)

    def __len__(self) -> int:
        return len(self._picks)

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        picks = self._picks.make(epoch, index, rng)
        numbers, y = picks if isinstance(picks, tuple) else (picks, None)
        channels, *size = self._shape
        if self._stacked:
            x = np.empty((len(numbers), self._length * channels, *size), np.float32)
            by_frame = x.reshape(len(numbers), self._length, channels, *size)
        else:
            x = np.empty((len(numbers), channels, self._length, *size), np.float32)
            by_frame = x.swapaxes(1, 2)
        for number, out in zip(numbers, by_frame, strict=True):
            self._read_clip(self._videos[number], rng, out)
        return x if y is None else (x, y)

    def _read_clip(self, video: StoredArray, rng: np.random.Generator, out: np.ndarray) -> None:
        room = video.shape[0] - self._span
        first = room // 2 if self._centred else int(rng.integers(room + 1))
        frames = video.read(first, first + self._span)[:: self._step].transpose(self._order)
        mirrored = self._cropping.apply(frames, out, rng)
        if self._flow and mirrored:
            out[:, 0] *= -1

    def _frame_shape(self, video: StoredArray) -> tuple[int, ...]:
        if len(video.shape) != 4:
            raise InputError(f"{video.name} has the shape {video.shape}, but a video has four axes")
        frames, channels, *size = (video.shape[axis] for axis in self._order)
        if frames < self._span:
            raise InputError(f"{video.name} has {frames} frames, but a clip spans {self._span}; shorten it")
        if self._flow and channels != 2:
            raise InputError(f"optical flow has 2 channels, but {video.name} has {channels}; check axes")
        return (channels, *size)
