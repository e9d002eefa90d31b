"""A lazy array as the caller holds it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from gpujobs.loaders.volumes.arrays import HeldArray, held_array
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.on_demand.cache import ChunkCache
from gpujobs.loaders.volumes.on_demand.recipe import ChunkGrid, Recipe, Slicing
from gpujobs.loaders.volumes.source import Source


class OnDemand(Source):
    """Outside a run, as in training, it is read, hashed and copied like any array that the caller holds."""

    def __init__(self, held: HeldArray, recipe: Callable[[], Recipe]) -> None:
        self._held, self.recipe = held, recipe
        self.shape, self.dtype, self.chunks = held.shape, held.dtype, held.chunks
        self.cache: ChunkCache | None = None
        """For the length of a run. The caller reads through it too, so that all see the same values."""

    @classmethod
    def sliced(cls, array: Any, chunks: Sequence[int] | None) -> Self:
        return cls(held_array(array), partial(_slicing, array, chunks))

    def read(self, box: Box) -> np.ndarray:
        return (self.cache or self._held).read(box)

    def urls(self) -> set[str]:
        from gpujobs.loaders.volumes.on_demand.zarr_stores import urls_in

        return urls_in(self._held.array)

    def fingerprint(self) -> str:
        return (self.cache or self._held).fingerprint()


def _slicing(array: Any, chunks: Sequence[int] | None) -> Recipe:
    return Slicing(array, ChunkGrid.regular(array.shape, chunks))
