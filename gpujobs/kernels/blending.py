"""Sums of overlapping outputs, in float32 or, where they hold whole numbers, in float64."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np

from gpujobs.grouping import groupby

Box = tuple[slice, ...]
BLENDS = ("gaussian", "constant", "nnunet")
FLOOR = 1e-3
_CACHED_BYTES = 2 << 20
_MOST_THREADS = 8
"""More would only wait for the memory."""


@lru_cache(maxsize=4)
def window_weights(xp: Any, size: tuple[int, ...], blend: str) -> Any:
    """How much each voxel of a window counts."""
    if blend == "constant":
        return xp.asarray(np.ones(size, np.float32))
    centres = [n // 2 if blend == "nnunet" else (n - 1) / 2 for n in size]
    lines = [np.exp(-0.5 * ((np.arange(n) - c) / (n / 8)) ** 2) for n, c in zip(size, centres, strict=True)]
    weights = reduce(np.multiply.outer, lines)
    if blend == "nnunet":  # whose floor comes from keeping ten times these in half precision
        weights = (10 * weights).astype(np.float16)
        return xp.asarray(np.maximum(weights, weights[weights > 0].min()), dtype=np.float32)
    return xp.asarray(np.maximum(weights, max(weights.min(), FLOOR)), dtype=np.float32)


def add_to(target: Any, values: Any, weights: Any = None, threads: int = 1) -> None:
    """`target += values * weights` for `(K, ...)` arrays, and weights without that axis.

    On the host it goes slab by slab, so that each product stays in the cache, on the worker's `threads`.
    """
    if not isinstance(target, np.ndarray) or target.nbytes <= _CACHED_BYTES:
        target += values if weights is None else values * weights
        return
    rows = max(1, _CACHED_BYTES // 2 // target[0, 0].nbytes)
    starts = range(0, target.shape[1], rows)
    slabs = [(channel, slice(start, start + rows)) for start in starts for channel in range(len(target))]

    def add(share: list[tuple[int, slice]]) -> None:
        for slab in share:
            part = target[slab]
            part += values[slab] if weights is None else values[slab] * weights[slab[1]]

    first, *others = groupby(slabs, min(threads, _MOST_THREADS))
    helped = [_helpers().submit(add, share) for share in others]
    add(first)
    for future in helped:
        future.result()


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS - 1, "gpujobs-blend")


class Sums:
    """All the outputs over one box, stacked along the first axis. The weights' sum is the last channel."""

    def __init__(
        self, xp: Any, channels: int, shape: Sequence[int], weights: Any, dtype: Any, threads: int
    ) -> None:
        self.array = xp.zeros((channels + (weights is not None), *shape), dtype)
        self._weights, self._threads = weights, threads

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
            else:
                add_to(target, part, weights, self._threads)
        if weights is not None:
            add_to(self.array[-1:, *placed], weights[None], threads=self._threads)
