"""Loaders that aren't ours, such as a `DataLoader` or a list, read an epoch at a time.

Training and a prefetch worker both read them through `open_epoch`, and so get the same batches.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from gpujobs.errors import InputError
from gpujobs.scheduler.seeding import generators_borrowed, seed_host

SeedKey = tuple[int, str]
"""A run's seed, and the loader's name in that run: "loader" or "validate"."""
END = object()


def open_epoch(
    loader: Any, key: SeedKey, epoch: int, start: int, around: Callable[[], Any] = nullcontext
) -> tuple[Iterator[Any], int | None]:
    """An epoch's batches from number `start` on, and the whole epoch's length if the loader tells it.

    The global generators are seeded before each call of the loader, so that one which shuffles with them can
    replay an epoch. `around` makes a context for each such call.
    """
    first, length = start if can_skip(loader) else 0, None
    with around():
        seed_host(*key, epoch)
        source = _call_get(loader, key[1], epoch, first) if has_get(loader) else loader
        with suppress(TypeError):  # a DataLoader over a stream has a __len__ that raises
            length = first + len(source)
        source = iter(source)

    def batches() -> Iterator[Any]:
        for index in count(first):
            with around():
                seed_host(*key, epoch, index)
                batch = next(source, END)
            if batch is END:
                return
            if index >= start:
                yield batch

    return batches(), length


def _call_get(loader: Any, name: str, epoch: int, start: int) -> Any:
    if can_skip(loader):
        batches = loader.get(epoch, start=start)
    else:
        batches = loader.get(epoch) if inspect.signature(loader.get).parameters else loader.get()
    if not is_iterable(batches) or is_pair_of_arrays(batches):
        raise InputError(f"{name}.get() must return an epoch's batches, not a {type(batches).__name__}")
    return batches


def has_get(loader: Any) -> bool:
    return callable(getattr(loader, "get", None)) and not isinstance(loader, Mapping)


def can_skip(loader: Any) -> bool:
    """Whether it can begin in the middle of an epoch, without making the batches before."""
    return has_get(loader) and "start" in inspect.signature(loader.get).parameters


def is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def is_pair_of_arrays(value: Any) -> bool:
    """Whether this is `(X, Y)`. Two bare batches would have the same shape, apart from their length."""
    if not (isinstance(value, tuple) and len(value) == 2 and all(hasattr(part, "shape") for part in value)):
        return False
    return bool(value[0].shape[1:] != value[1].shape[1:])


@dataclass
class InOrder:
    """Batches by number, as `prefetch` asks for them, from a loader that can only be iterated."""

    loader: Any
    seed_key: SeedKey
    _next = (-1, 0)

    def batch(self, epoch: int, index: int) -> Any:
        """`END` stands for a batch past the epoch's last."""
        if (epoch, index) != self._next:
            self._batches = self.epoch(epoch, index)
        self._next = (epoch, index + 1)
        return next(self._batches, END)

    def epoch(self, epoch: int, start: int) -> Iterator[Any]:
        yield from open_epoch(self.loader, self.seed_key, epoch, start, generators_borrowed)[0]
