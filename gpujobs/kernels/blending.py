"""Sums of overlapping outputs, in float32 or, where they hold whole numbers, in float64."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

Box = tuple[slice, ...]
BLENDS = ("gaussian", "constant")
FLOOR = 1e-3
_CACHED_BYTES = 2 << 20


@lru_cache(maxsize=4)
def window_weights(xp: Any, size: tuple[int, ...], blend: str) -> Any:
    """How much each voxel of a window counts."""
    if blend == "constant":
        return xp.asarray(np.ones(size, np.float32))
    lines = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in size]
    weights = reduce(np.multiply.outer, lines)
    return xp.asarray(np.maximum(weights, max(weights.min(), FLOOR)), dtype=np.float32)


def add_to(target: Any, values: Any) -> None:
    target += values


class Sums:
    """All the outputs over one box, stacked along the first axis. The weights' sum is the last channel."""

    def __init__(self, xp: Any, channels: int, shape: Sequence[int], weights: Any, dtype: Any) -> None:
        self.array = xp.zeros((channels + (weights is not None), *shape), dtype)
        self._weights, self._on_host = weights, xp is np

    def add(self, outputs: Sequence[Any], whole: Sequence[bool], taken: Box, placed: Box, own: Box) -> None:
        """Add the part `taken` of one window's `(K, *size)` outputs at `placed`.

        Outputs that are `whole` numbers aren't blended. They fill `own`, a box within that part.
        """
        weights = None if self._weights is None else self._weights[taken]
        first = 0
        for output, is_whole in zip(outputs, whole, strict=True):
            part, target = output[:, *taken], self.array[first : first + len(output), *placed]
            first += len(output)
            if weights is None:
                target[...] = part
            elif is_whole:
                target[:, *own] = part[:, *own]
            elif self._on_host and part.nbytes > _CACHED_BYTES:
                for source, channel in zip(part, target, strict=True):  # the product stays in the cache
                    channel += source * weights
            else:
                target += part * weights
        if weights is not None:
            total = self.array[-1, *placed]
            total += weights
