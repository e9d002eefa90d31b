"""Intensities as the model should see them: by the whole volume's statistics, never by a block's.

Inference and training both go through this module, so that they give a model the same values.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, blocks, cells, extent, overlap, whole, within
from gpujobs.loaders.volumes.resampling import Resampler, pieces
from gpujobs.loaders.volumes.volume import Volume

Normalize = str | tuple[float, float] | None
# The same boxes and groups for every format and device list, so that the sums round alike.
_SIDE = {2: 1024, 3: 128}
_BOXES_IN_A_GROUP = 8


@dataclass(frozen=True)
class Moments:
    """The statistics of one channel's finite values. Those of parts add up to those of the whole."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, which unlike that of squares doesn't cancel."""
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        flat = values.astype(np.float64, order="C").ravel()
        with np.errstate(invalid="ignore"):  # the sum of both infinities
            if values.dtype.kind == "f" and not np.isfinite(flat.sum()):
                flat = flat[np.isfinite(flat)]
        if not flat.size:
            return cls()
        mean, low, high = float(flat.mean()), float(flat.min()), float(flat.max())
        flat -= mean
        return cls(flat.size, mean, float(np.square(flat, out=flat).sum()), low, high)

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * other.count / count,
            self.squares + other.squares + gap**2 * self.count * other.count / count,
            min(self.low, other.low),
            max(self.high, other.high),
        )

    def shift_and_scale(self, method: str) -> tuple[float, float]:
        """A channel that is constant becomes zero."""
        if not self.count or self.low == self.high:
            return (self.low if self.count else 0.0), 1.0
        if method == "zscore":
            return self.mean, (self.squares / self.count) ** 0.5
        return self.low, self.high - self.low


def box_groups(shape: Sequence[int]) -> Iterator[list[Box]]:
    """The parts of a volume to `measure`, whose moments must be added in this order."""
    everything = whole(shape)
    boxes = (overlap(cell, everything) for _, cell in cells(everything, [_SIDE[len(shape)]] * len(shape)))
    while group := list(itertools.islice(boxes, _BOXES_IN_A_GROUP)):
        yield group


def measure(volume: Volume, time: int, boxes: list[Box]) -> list[Moments]:
    """Each channel's moments over some boxes."""
    parts = [[Moments.of(channel) for channel in volume.read(box, time)] for box in boxes]
    return [sum(channel, Moments()) for channel in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Scaling:
    """`(x - shift) / scale` for each channel, clipped to 0..1 if asked. Without channels, no change."""

    channels: tuple[tuple[float, float], ...] = ()
    clip: bool = False

    def apply(self, xp: Any, values: Any, out: Any) -> None:
        """Fill the float32 `out` from `values` of any dtype; both are (C, ...)."""
        if not self.channels:
            out[...] = values
            return
        # Rounding wide values to float32 first would lose what a large shift is about to uncover.
        wide = values.dtype.itemsize > 2 and xp.result_type(values) != np.float32
        for source, target, (shift, scale) in zip(values, out, self.channels, strict=True):
            if wide:
                target[...] = (xp.asarray(source, np.float64) - shift) / scale
            else:
                target[...] = source
                target -= np.float32(shift)
                target /= np.float32(scale)
        if self.clip:
            xp.clip(out, 0, 1, out=out)


def scaling_for(normalize: Normalize, moments: Sequence[Moments]) -> Scaling:
    if isinstance(normalize, tuple):
        return Scaling(((normalize[0], normalize[1] - normalize[0]),) * len(moments), clip=True)
    return Scaling(tuple(each.shift_and_scale(normalize) for each in moments) if normalize else ())


@dataclass(frozen=True)
class NormalizedVolume:
    """One time point of a volume, as the model sees it."""

    volume: Volume
    time: int = 0
    scaling: Scaling = Scaling()
    resampler: Resampler | None = None
    """Boxes are on its grid. Values are normalised first."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.resampler.shape if self.resampler else self.volume.shape

    @property
    def when(self) -> str:
        """The words that name the time point in a message, if the volume has several."""
        return f" of time point {self.time}" if self.volume.times else ""

    def read(self, box: Box) -> np.ndarray:
        """The stored values that it takes to `prepare` this box."""
        inside = self._inside(box)
        return self.volume.read(self.resampler.needs(inside) if self.resampler else inside, self.time)

    def prepare(self, xp: Any, stored: Any, box: Box, out: Any = None) -> Any:
        """From what `read` gave to normalised float32 values for all of `box`, zero outside the volume."""
        inside = self._inside(box)
        padded = extent(inside) != extent(box)
        if out is None:
            out = (xp.zeros if padded else xp.empty)((len(stored), *extent(box)), np.float32)
        if self.resampler is None or self.resampler.is_identity:
            self.scaling.apply(xp, stored, out[:, *within(inside, box)] if padded else out)
            return out
        have = self.resampler.needs(inside)
        finer = max(1, math.prod(axis.step for axis in self.resampler.axes))
        for piece in pieces(inside, len(stored) * finer):
            needed = self.resampler.needs(piece)
            values = xp.empty((len(stored), *extent(needed)), np.float32)
            self.scaling.apply(xp, stored[:, *within(needed, have)], values)
            with np.errstate(invalid="ignore"):  # beside an infinity
                out[:, *within(piece, box)] = self.resampler(xp, values, needed, piece)
        return out

    def values(self, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """`read` and `prepare` in one. An `out` must hold zeros."""
        return self.prepare(np, self.read(box), box, out)

    def _inside(self, box: Box) -> Box:
        return overlap(box, whole(self.shape))


def normalized(volume: Volume, normalize: Normalize) -> NormalizedVolume:
    """For training: the volume with the scaling that inference would find for it."""
    if volume.header.marks_missing:
        refuse_not_finite(volume)
    if normalize is None or (isinstance(normalize, str) and normalize in ("none", "")):
        return NormalizedVolume(volume)
    moments = [Moments()] * volume.channels
    if isinstance(normalize, str):
        if normalize not in ("zscore", "minmax"):
            raise InputError(
                f"normalize must be 'zscore', 'minmax' or intensities (low, high), not {normalize!r}"
            )
        parts = [measure(volume, 0, boxes) for boxes in box_groups(volume.shape)]
        moments = [sum(channel, Moments()) for channel in zip(*parts, strict=True)]
        # In inference a NaN spoils only the voxels near it. In training it would spoil every weight.
        if any(channel.count < math.prod(volume.shape) for channel in moments):
            raise not_finite(volume)
    elif np.shape(normalize) == (2,) and -math.inf < normalize[0] < normalize[1] < math.inf:
        normalize = float(normalize[0]), float(normalize[1])
    else:
        raise InputError(f"normalize needs finite intensities with low below high, not {normalize!r}")
    return NormalizedVolume(volume, scaling=scaling_for(normalize, moments))


def refuse_not_finite(volume: Volume) -> None:
    if not all(np.isfinite(volume.read(box)).all() for box in blocks(volume.shape, 8 * volume.channels)):
        raise not_finite(volume)


def not_finite(volume: Volume) -> InputError:
    marks = " or ".join(f"{mark:g}" for mark in volume.header.missing) or "outside its valid range"
    also = f", or values that it marks as missing ({marks})" if volume.header.marks_missing else ""
    return InputError(f"{volume.name} holds NaN or infinite values{also}; replace them with numbers")
