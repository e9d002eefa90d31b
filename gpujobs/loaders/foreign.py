"""Loaders that aren't ours, such as a `DataLoader` or a list, read an epoch at a time."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from gpujobs.loaders.randomness import host_seeded

SeedKey = tuple[int, str]
"""A run's seed, and the loader's part in that run."""


END = object()


@dataclass
class InOrder:
    """Batches by number from a loader that can only be iterated.

    The global generators are seeded from `seed_key` as training seeds them, so an epoch can be replayed.
    """

    loader: Any
    seed_key: SeedKey
    _next = (-1, 0)

    def batch(self, epoch: int, index: int) -> Any:
        if (epoch, index) != self._next:
            self._batches = self.epoch(epoch, index)
        self._next = (epoch, index + 1)
        return next(self._batches, END)

    def epoch(self, epoch: int, start: int) -> Iterator[Any]:
        with host_seeded(*self.seed_key, epoch):
            first, source = _opened(self.loader, epoch, start)
        for index in count(first):
            with host_seeded(*self.seed_key, epoch, index):
                batch = next(source, END)
            if batch is END:
                return
            if index >= start:
                yield batch


def _opened(loader: Any, epoch: int, start: int) -> tuple[int, Iterator[Any]]:
    """An epoch from as near to `start` as the loader can skip to, after the number of its first batch."""
    if not hasattr(loader, "get"):
        return 0, iter(loader)
    parameters = inspect.signature(loader.get).parameters
    if "start" in parameters:
        return start, iter(loader.get(epoch, start=start))
    return 0, iter(loader.get(epoch) if parameters else loader.get())
