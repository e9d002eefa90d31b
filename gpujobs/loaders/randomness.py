"""Random numbers that depend on (seed, epoch, index) and on nothing that happened before."""

import hashlib
import random
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

import numpy as np

from gpujobs.grouping import ceil_div

T = TypeVar("T")

_globals_in_use = threading.RLock()
_restore = True


class RandomStream(IntEnum):
    """Keeps apart the draws that are made for different ends from one seed."""

    BATCH = 0
    ORDER = 1
    SURVEY = 2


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


def with_seeded_globals(action: Callable[[], T], seed: int, epoch: int, index: int) -> T:
    """Call `action` with the global generators of `random`, NumPy and PyTorch seeded, then restore them."""
    words = struct.unpack("<QIIQ", hashlib.sha256(f"loader {seed} {epoch} {index}".encode()).digest()[:24])
    torch = sys.modules.get("torch")
    with _globals_in_use, generators_restored() if _restore else nullcontext():
        random.seed(words[0])
        np.random.seed(words[1:3])
        if torch:
            torch.default_generator.manual_seed(words[3])
        result = action()
    if not torch and "torch" in sys.modules:  # imported by `action`, so that its draws were not seeded
        return with_seeded_globals(action, seed, epoch, index)
    return result


def seed_host(*key: int | str) -> int:
    """Seed `random`, NumPy and PyTorch's CPU generator, and return a further seed for a GPU."""
    python, numpy, framework, gpu = np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), "<u8").tolist()
    random.seed(python)
    np.random.seed(divmod(numpy, 1 << 32))
    if torch := sys.modules.get("torch"):  # a loader may draw from it whichever framework trains
        torch.default_generator.manual_seed(framework)
    return int(gpu >> 1)


@contextmanager
def host_seeded(*key: int | str) -> Iterator[None]:
    """`seed_host`, for this block alone."""
    with _globals_in_use, generators_restored() if _restore else nullcontext():
        seed_host(*key)
        yield


def take_over_globals() -> None:
    """For a process that only makes batches, and so can spare itself restoring the generators."""
    global _restore
    _restore = False


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the caller's generators as they were."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
