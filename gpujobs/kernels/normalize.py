"""Intensities as the model should see them: by the whole volume's statistics, never by a block's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Of one channel's finite values. Those of parts add up to those of the whole."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, which unlike that of squares doesn't cancel."""
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        flat = values.astype(np.float64, order="C").ravel()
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
        wide = values.dtype.itemsize > 2 and values.dtype.str[1:] != "f4"
        for source, target, (shift, scale) in zip(values, out, self.channels, strict=True):
            if wide:
                target[...] = (source.astype(np.float64) - shift) / scale
            else:
                target[...] = source
                target -= np.float32(shift)
                target /= np.float32(scale)
        if self.clip:
            xp.clip(out, 0, 1, out=out)
