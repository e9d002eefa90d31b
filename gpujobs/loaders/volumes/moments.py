"""The mean, spread and range of a volume, added up from those of its parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from gpujobs.grouping import batched
from gpujobs.loaders.volumes.boxes import Box, cut_up, whole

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
    return batched(cut_up(whole(shape), [_SIDE[len(shape)]] * len(shape)), _BOXES_IN_A_GROUP)
