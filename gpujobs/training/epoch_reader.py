"""Any kind of loader, read an epoch at a time."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.prefetching import Prefetcher
from gpujobs.loaders.randomness import seed_host
from gpujobs.training.batches import Batch, parse

_END = object()


class EpochReader:
    """It seeds the global generators before each batch, so a shuffling `DataLoader` can be replayed."""

    def __init__(self, loader: Any, name: str, seed: int, to_host: Callable[[Any], Any]) -> None:
        self._loader, self._name, self._seed, self._to_host = loader, name, seed, to_host
        self._parameters = _parameters_of_get(loader)
        self._opened: Iterator[Batch] | None = None
        self.length: int | None = None
        """The number of batches in the epoch that was last opened, if the loader tells."""
        if self._parameters is None and (not _iterable(loader) or isinstance(loader, Mapping | str)):
            raise InputError(
                f"{name} must have .get(epoch) or be a list of batches, not a {type(loader).__name__}"
            )
        if self._parameters is None and (hasattr(loader, "shape") or _is_pair_of_arrays(loader)):
            raise InputError(
                f"{name} must yield batches; for whole arrays, use gpujobs.loaders.ArrayLoader(X, Y)"
            )

    def refuse_single_use(self) -> None:
        if self._parameters is None and isinstance(self._loader, Iterator):
            raise InputError(
                f"{self._name} is an iterator, which one epoch uses up; give it a .get(epoch) method"
            )

    def likely_length(self) -> int | None:
        """Where an epoch doesn't tell its length, the loader's own, which might count samples instead."""
        with suppress(TypeError):
            return self.length or len(self._loader)
        return None

    def first(self) -> Batch:
        """The first batch of epoch 0, which stays in that epoch."""
        batches = self.epoch(0)
        batch = next(batches)
        self._opened = chain([batch], batches)
        return batch

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from number `start` on."""
        opened, self._opened = self._opened, None
        can_skip = "start" in (self._parameters or ())
        if opened and epoch == 0 and not (start and can_skip):  # a stream can't be opened twice
            return (batch for batch in opened if batch.number >= start)
        seed_host(self._seed, self._name, epoch)
        skipped = start if can_skip else 0
        source = self._open(epoch, skipped)
        self.length = None
        with suppress(TypeError):  # a DataLoader over a stream has a __len__ that raises
            self.length = skipped + len(source)
        return self._parsed(
            islice(self._read(iter(source), epoch, skipped), start - skipped, None), epoch, start
        )

    def _open(self, epoch: int, start: int) -> Any:
        if self._parameters is None:
            return self._loader
        if isinstance(self._loader, Prefetcher):
            self._loader._seed_as((self._seed, self._name))
        source = self._loader.get(*[epoch][: len(self._parameters)], **({"start": start} if start else {}))
        if not _iterable(source) or _is_pair_of_arrays(source):
            raise InputError(
                f"{self._name}.get() must return an epoch's batches, not a {type(source).__name__}"
            )
        return source

    def _read(self, source: Iterator[Any], epoch: int, start: int) -> Iterator[Any]:
        for index in count(start):
            seed_host(self._seed, self._name, epoch, index)
            if (batch := next(source, _END)) is _END:
                return
            yield batch

    def _parsed(self, batches: Iterator[Any], epoch: int, start: int) -> Iterator[Batch]:
        empty = start == 0
        for number, raw in enumerate(batches, start):
            if (batch := parse(raw, self._to_host)).samples:
                empty = False
                yield replace(batch, number=number)
        if empty:
            raise InputError(f"{self._name} is empty: it gave no samples for epoch {epoch}")


def _parameters_of_get(loader: Any) -> list[str] | None:
    if isinstance(loader, Mapping) or not callable(getattr(loader, "get", None)):
        return None
    return list(inspect.signature(loader.get).parameters)


def _iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_pair_of_arrays(value: Any) -> bool:
    """Whether this is `(X, Y)`. Two bare batches would have the same shape, apart from their length."""
    if not (isinstance(value, tuple) and len(value) == 2 and all(hasattr(part, "shape") for part in value)):
        return False
    return bool(value[0].shape[1:] != value[1].shape[1:])
