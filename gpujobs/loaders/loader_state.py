"""Whether making batches changes a loader. One that changes can't be copied to several processes."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.own_modules import loaded_modules

MOST_ITEMS, MOST_BYTES = 256, 64 << 10
THOROUGH_CHECKS = 3


class LoaderChanged(Exception):
    pass


class _Outline(Fingerprinter):
    def _contents(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple, dict, set, frozenset) and len(value) > MOST_ITEMS:
            is_state = type(value) is tuple and len(value) == 625  # of a `random.Random`
            return [repr(value if is_state else len(value)).encode()]
        if isinstance(value, np.ndarray) and value.nbytes > MOST_BYTES:
            return [repr(value.shape).encode()]
        return super()._contents(value)

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, ModuleType) and value.__name__ in self.homes:
            return [item for name, item in vars(value).items() if not name.startswith("__")]
        if callable(getattr(type(value), "cache_info", None)) and value.__module__ in self.homes:
            return [value.__wrapped__, value.cache_info().currsize]
        return super()._parts(value)


def outline(value: Any) -> bytes:
    """A quick digest, which follows the user's functions to their globals. Large parts count by size."""
    digest = _Outline([], fixed=False)
    digest.homes |= loaded_modules()[1].keys()
    return digest(value)


def with_generators(order: Any) -> bytes:
    """What a batch is made from: this `order`, and the global generators as they are now."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state().numpy()
    return pickle.dumps((order, *states))


def make_from(make: Callable[[Any], Any], packed: bytes) -> Any:
    order, python, numpy, pytorch = pickle.loads(packed)
    random.setstate(python)
    np.random.set_state(numpy)
    if pytorch is not None and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.from_numpy(pytorch))
    return make(order)


class Unchanging:
    """In a loader process: makes batches, and fails on one whose making has changed the loader."""

    def __init__(self, make: Callable[[Any], Any], content: Callable[[], Any]) -> None:
        """`content` gives all that the loader holds, which takes too long to do for every batch."""
        self._make, self._content, self._made = make, content, 0
        self._before = outline(make), content()

    def batch(self, packed: bytes) -> Any:
        batch = make_from(self._make, packed)
        self._made += 1
        thorough = self._made <= THOROUGH_CHECKS
        if outline(self._make) != self._before[0] or (thorough and self._content() != self._before[1]):
            raise LoaderChanged
        return batch
