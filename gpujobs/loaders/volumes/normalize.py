"""Intensities as the model should see them: by the whole volume's statistics, never by a block's.

Inference and training both go through this module, so that they give a model the same values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.body import body_of
from gpujobs.loaders.volumes.boxes import Box, blocks, extent, overlap, whole, within
from gpujobs.loaders.volumes.intensity import Normalization
from gpujobs.loaders.volumes.intensity_text import checked_normalization
from gpujobs.loaders.volumes.moments import Moments, box_groups
from gpujobs.loaders.volumes.read_ahead import read_each
from gpujobs.loaders.volumes.resampling import Resampler, pieces
from gpujobs.loaders.volumes.step_scaling import StepScaling
from gpujobs.loaders.volumes.step_statistics import fitted
from gpujobs.loaders.volumes.volume import Volume

Normalize = str | tuple[float, float] | Normalization | None


def measure(volume: Volume, time: int, boxes: list[Box]) -> list[Moments]:
    """Each channel's moments over some boxes."""
    stored = read_each(volume, partial(volume.read, time=time), boxes)
    parts = [[Moments.of(channel) for channel in values] for values in stored]
    return [sum(channel, Moments()) for channel in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Scaling:
    """`(x - shift) / scale` for each channel, clipped to 0..1 if asked. Without channels, no change."""

    channels: tuple[tuple[float, float], ...] = ()
    clip: bool = False
    padding: ClassVar[str] = "zeros"

    def apply(self, xp: Any, values: Any, out: Any, box: Box = ()) -> None:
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

    def finish(self, xp: Any, values: Any, box: Box) -> None:
        """Nothing follows resampling."""


AnyScaling = Scaling | StepScaling


def scaling_for(normalize: str | tuple[float, float] | None, moments: Sequence[Moments]) -> Scaling:
    if isinstance(normalize, tuple):
        return Scaling(((normalize[0], normalize[1] - normalize[0]),) * len(moments), clip=True)
    return Scaling(tuple(each.shift_and_scale(normalize) for each in moments) if normalize else ())


@dataclass(frozen=True)
class NormalizedVolume:
    """One time point of a volume, as the model sees it."""

    volume: Volume
    time: int = 0
    scaling: AnyScaling = Scaling()
    resampler: Resampler | None = None
    """Boxes are on its grid. Values are normalised first, but for the steps that follow `Resample`."""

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
        """From what `read` gave to normalised float32 values for all of `box`, padded outside the volume."""
        inside = self._inside(box)
        padded = inside != box
        if out is None:
            out = (xp.zeros if padded else xp.empty)((len(stored), *extent(box)), np.float32)
        if not padded or self.scaling.padding == "zeros":
            self._fill(xp, stored, inside, out[:, *within(inside, box)] if padded else out)
            return out
        values = self.prepare(xp, stored, inside)
        for axis, (indices, part) in enumerate(zip(self._mirrored(box), inside, strict=True)):
            values = xp.take(values, xp.asarray(indices - part.start), 1 + axis)
        out[...] = values
        return out

    def _fill(self, xp: Any, stored: Any, box: Box, out: Any) -> None:
        if self.resampler is None or self.resampler.is_identity:
            self.scaling.apply(xp, stored, out, box)
        else:
            have = self.resampler.needs(box)
            for piece in pieces(box, len(stored) * self.finer):
                needed = self.resampler.needs(piece)
                values = xp.empty((len(stored), *extent(needed)), np.float32)
                self.scaling.apply(xp, stored[:, *within(needed, have)], values, needed)
                with np.errstate(invalid="ignore"):  # beside an infinity
                    out[:, *within(piece, box)] = self.resampler(xp, values, needed, piece)
        self.scaling.finish(xp, out, box)

    @property
    def finer(self) -> float:
        """The stored voxels for each of the model's, and at least 1."""
        return max(1, math.prod(axis.step for axis in self.resampler.axes)) if self.resampler else 1

    def values(self, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        """`read` and `prepare` in one. An `out` must hold zeros."""
        return self.prepare(np, self.read(box), box, out)

    def _inside(self, box: Box) -> Box:
        """The part of the volume that the values of a box come from."""
        inside = overlap(box, whole(self.shape))
        if self.scaling.padding == "zeros" or inside == box:
            return inside
        return tuple(slice(int(each.min()), int(each.max()) + 1) for each in self._mirrored(box))

    def _mirrored(self, box: Box) -> list[np.ndarray]:
        """Along each axis, the voxels that stand for those of a box."""
        indices, mode = [], self.scaling.padding
        for part, length in zip(box, self.shape, strict=True):
            before, after = max(0, -part.start), max(0, part.stop - length)
            padded = np.pad(np.arange(length), (before, after), mode)  # type: ignore[call-overload]
            indices.append(padded[part.start + before : part.stop + before])
        return indices


def normalized(volume: Volume, normalize: Any, resampler: Resampler | None = None) -> NormalizedVolume:
    """For training: the volume with the scaling that inference would find for it."""
    unset = normalize is None or (isinstance(normalize, str) and not normalize)
    normalize = "none" if unset else checked_normalization(normalize)
    # In inference a NaN spoils only the voxels near it. In training it would spoil every weight.
    if volume.header.marks_missing or (isinstance(normalize, Normalization) and volume.dtype.kind == "f"):
        refuse_not_finite(volume)
    if isinstance(normalize, Normalization):
        return with_steps(volume, normalize, resampler)
    if normalize == "none":
        return NormalizedVolume(volume, resampler=resampler)
    moments = [Moments()] * volume.channels
    if isinstance(normalize, str):
        parts = [measure(volume, 0, boxes) for boxes in box_groups(volume.shape)]
        moments = [sum(channel, Moments()) for channel in zip(*parts, strict=True)]
        if any(channel.count < math.prod(volume.shape) for channel in moments):
            raise not_finite(volume)
    return NormalizedVolume(volume, 0, scaling_for(normalize, moments), resampler)


def with_steps(volume: Volume, steps: Normalization, resampler: Resampler | None = None) -> NormalizedVolume:
    """The first time point, with statistics that this process gathers."""
    scaling = StepScaling.of(steps, volume, resampler)
    scaling = replace(scaling, body=body_of(volume, 0) if steps.needs_body else None)
    plain = NormalizedVolume(volume, resampler=resampler)
    return replace(plain, scaling=fitted(plain, scaling))


def refuse_not_finite(volume: Volume) -> None:
    if not all(np.isfinite(volume.read(box)).all() for box in blocks(volume.shape, 8 * volume.channels)):
        raise not_finite(volume)


def not_finite(volume: Volume) -> InputError:
    marks = " or ".join(f"{mark:g}" for mark in volume.header.missing) or "outside its valid range"
    also = f", or values that it marks as missing ({marks})" if volume.header.marks_missing else ""
    return InputError(f"{volume.name} holds NaN or infinite values{also}; replace them with numbers")
