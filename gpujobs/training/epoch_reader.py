"""A run's loader, of any kind: checked once, and then read as numbered `Batch`es."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders import foreign
from gpujobs.loaders.prefetching import Prefetcher
from gpujobs.training.batches import Batch


class EpochReader:
    def __init__(self, loader: Any, name: str, seed: int, parse: Callable[[Any], Batch], once: bool) -> None:
        """`once` says that the run has a single epoch, for which an iterator will do."""
        if isinstance(loader, Mapping) or not foreign.has_get(loader):
            _check_iterable(loader, name, once)
        self._loader, self._name, self._seed, self._parse = loader, name, seed, parse
        self._opened: Iterator[Batch] | None = None
        self.length: int | None = None
        """The number of batches in the epoch that was last opened, if the loader tells."""

    def likely_length(self) -> int | None:
        """Where an epoch doesn't tell its length, the loader's own, which might count samples instead."""
        with suppress(TypeError):
            return self.length or len(self._loader)
        return None

    def first(self) -> Batch:
        """A look at the first batch of epoch 0, which `epoch` will still give."""
        batches = self.epoch(0)
        batch = next(batches)
        self._opened = chain([batch], batches)
        return batch

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """The epoch's batches from number `start` on."""
        opened, self._opened = self._opened, None
        # A stream can't be opened twice, so what `first` opened is used, unless skipping is quicker.
        if opened and epoch == 0 and not (start and foreign.can_skip(self._loader)):
            return (batch for batch in opened if batch.number >= start)
        key = (self._seed, self._name)
        if isinstance(self._loader, Prefetcher):
            self._loader._seed_as(key)
        first, source = foreign.open_epoch(self._loader, key, epoch, start)
        if not _is_iterable(source) or _is_pair_of_arrays(source):
            kind = type(source).__name__
            raise InputError(f"{self._name}.get() must return an epoch's batches, not a {kind}")
        self.length = None
        with suppress(TypeError):  # a DataLoader over a stream has a __len__ that raises
            self.length = first + len(source)
        batches = foreign.read_seeded(iter(source), key, epoch, first)
        return self._parsed(islice(batches, start - first, None), epoch, start)

    def _parsed(self, batches: Iterator[Any], epoch: int, start: int) -> Iterator[Batch]:
        empty = start == 0
        for number, raw in enumerate(batches, start):
            if (batch := self._parse(raw)).samples:
                empty = False
                yield replace(batch, number=number)
        if empty:
            raise InputError(f"{self._name} is empty: it gave no samples for epoch {epoch}")


def _check_iterable(loader: Any, name: str, once: bool) -> None:
    if not _is_iterable(loader) or isinstance(loader, Mapping | str):
        raise InputError(
            f"{name} must have .get(epoch) or be a list of batches, not a {type(loader).__name__}"
        )
    if hasattr(loader, "shape") or _is_pair_of_arrays(loader):
        raise InputError(
            f"{name} must yield batches; for whole arrays, use gpujobs.loaders.ArrayLoader(X, Y)"
        )
    if isinstance(loader, Iterator) and not once:
        raise InputError(f"{name} is an iterator, which one epoch uses up; give it a .get(epoch) method")


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_pair_of_arrays(value: Any) -> bool:
    """Whether this is `(X, Y)`. Two bare batches would have the same shape, apart from their length."""
    if not (isinstance(value, tuple) and len(value) == 2 and all(hasattr(part, "shape") for part in value)):
        return False
    return bool(value[0].shape[1:] != value[1].shape[1:])
