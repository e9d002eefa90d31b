"""Random numbers that depend on (seed, epoch, index) and on nothing that happened before."""

from enum import IntEnum
from functools import lru_cache

import numpy as np

from gpujobs.grouping import ceil_div


class RandomStream(IntEnum):
    """Keeps apart the draws that are made for different purposes from one seed."""

    BATCH = 0
    ORDER = 1
    SAMPLING = 2


def generator(seed: int, stream: RandomStream, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *map(int, key))))


class Deck:
    """`range(length)` without end, shuffled anew for each pass, so that all its items come equally often."""

    def __init__(self, length: int, seed: int, name: int = 0) -> None:
        self._arguments = (length, seed, name)
        self._pass = lru_cache(maxsize=2)(
            lambda n: generator(seed, RandomStream.ORDER, name, n).permutation(length)
        )

    def __reduce__(self) -> tuple[type["Deck"], tuple[int, int, int]]:
        return Deck, self._arguments

    def at(self, place: int) -> int:
        return int(self.draw(place, place + 1)[0])

    def draw(self, start: int, stop: int) -> np.ndarray:
        """The items at these places in the endless sequence."""
        length = self._arguments[0]
        passes = range(start // length, ceil_div(stop, length))
        parts = [self._pass(n)[max(start - n * length, 0) : stop - n * length] for n in passes]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)
