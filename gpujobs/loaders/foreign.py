"""Loaders that aren't ours, such as a `DataLoader` or a list, read an epoch at a time.

The global generators are seeded before each call of the loader, so that one which shuffles with them can
replay an epoch, and gives training the same batches with `prefetch` as without.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from gpujobs.scheduler.seeding import generators_borrowed, seed_host

SeedKey = tuple[int, str]
"""A run's seed, and the loader's name in that run: "loader" or "validate"."""
END = object()


def open_epoch(loader: Any, key: SeedKey, epoch: int, start: int) -> tuple[int, Any]:
    """The number of the batch nearest to `start` that the loader can skip to, and the epoch from there on."""
    seed_host(*key, epoch)
    if start and can_skip(loader):
        return start, loader.get(epoch, start=start)
    if has_get(loader) and inspect.signature(loader.get).parameters:
        return 0, loader.get(epoch)
    if key[1] == "loader":
        for part in parts_of(loader):
            _set_epoch(part, epoch)
    return 0, loader.get() if has_get(loader) else loader


def parts_of(part: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """A loader, its samplers and its data sets."""
    seen = set() if seen is None else seen
    if part is None or id(part) in seen:
        return
    seen.add(id(part))
    yield part
    held = getattr(part, "__dict__", {})
    several = held["datasets"] if isinstance(held.get("datasets"), list | tuple) else ()
    for inner in (*(held.get(name) for name in ("sampler", "batch_sampler", "dataset")), *several):
        yield from parts_of(inner, seen)


def _set_epoch(part: Any, epoch: int) -> None:
    """Tell it the epoch, unless the script does so itself."""
    if callable(getattr(part, "set_epoch", None)):
        current = _epoch_of(part)
        if current is None or current == getattr(part, "_gpujobs_epoch", 0):
            part.set_epoch(epoch)
            with suppress(AttributeError):
                part._gpujobs_epoch = _epoch_of(part)


def _epoch_of(part: Any) -> int | None:
    with suppress(TypeError, ValueError):
        held: Any = getattr(part, "epoch", getattr(part, "_epoch", None))
        return int(held)
    return None


def read_seeded(
    source: Iterator[Any], key: SeedKey, epoch: int, first: int, around: Callable[[], Any] = nullcontext
) -> Iterator[Any]:
    """The batches of an epoch that was opened at `first`. `around` makes a context for reading each."""
    for index in count(first):
        with around():
            seed_host(*key, epoch, index)
            batch = next(source, END)
        if batch is END:
            return
        yield batch


def has_get(loader: Any) -> bool:
    return callable(getattr(loader, "get", None))


def can_skip(loader: Any) -> bool:
    """Whether it can begin in the middle of an epoch, without making the batches before."""
    return has_get(loader) and "start" in inspect.signature(loader.get).parameters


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
        with generators_borrowed():
            first, source = open_epoch(self.loader, self.seed_key, epoch, start)
            batches = read_seeded(iter(source), self.seed_key, epoch, first, generators_borrowed)
        yield from islice(batches, start - first, None)
