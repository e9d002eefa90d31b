"""A run's loader, of any kind: checked once, and then read as numbered `Batch`es."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders import data_loaders, foreign
from gpujobs.loaders.base import make_numbered
from gpujobs.loaders.prefetching import Prefetcher, is_numbered, leaving_augmentation
from gpujobs.text import note
from gpujobs.training.batches import Batch
from gpujobs.training.readers import LEAST_BATCHES, Readers


@dataclass(frozen=True)
class Reading:
    """What a run's loaders have in common."""

    seed: int
    parse: Callable[[Any], Batch]
    once: bool
    """Whether the run can do with one pass over the loader, and so with an iterator."""
    readers: int
    """How many processes may make a loader's batches, if it has no workers."""
    has_callback: bool


class EpochReader:
    def __init__(self, loader: Any, name: str, reading: Reading, unfinished: bool = False) -> None:
        """With `unfinished`, our own loaders may leave their augmentation to the replicas."""
        if isinstance(loader, Mapping) or not foreign.has_get(loader):
            _check_iterable(loader, name, reading.once)
        self._loader, self._name, self._reading, self._parse = loader, name, reading, reading.parse
        self._epochs = leaving_augmentation(loader) if unfinished else loader
        self._readers = Readers(reading.readers, name, reading.parse)
        self._opened: Iterator[Batch] | None = None
        self.length: int | None = None
        """The number of batches in the epoch that was last opened, if the loader tells."""
        self.one_pass = isinstance(loader, Iterator) and not foreign.has_get(loader)
        self._begun = False

    def close(self) -> None:
        self._readers.close()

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
        if self.one_pass and self._begun and not opened:
            return self._rest(start)
        self._begun = True
        # A stream can't be opened twice, so what `first` opened is used, unless skipping is quicker.
        if opened and epoch == 0 and not (start and foreign.can_skip(self._loader)):
            return (batch for batch in opened if batch.number >= start)
        key = (self._reading.seed, self._name)
        if isinstance(self._loader, Prefetcher):
            self._loader._seed_as(key)
        first, source = foreign.open_epoch(self._epochs, key, epoch, start)
        if not _is_iterable(source) or _is_pair_of_arrays(source):
            kind = type(source).__name__
            raise InputError(f"{self._name}.get() must return an epoch's batches, not a {kind}")
        self.length = None
        with suppress(TypeError):  # a DataLoader over a stream has a __len__ that raises
            self.length = first + len(source)
        batches = self._batches(source, partial(foreign.read_seeded, key=key, epoch=epoch, first=first))
        return self._numbered(islice(batches, start - first, None), epoch, start)

    def _rest(self, start: int) -> Iterator[Batch]:
        """For a run that has gone back to a checkpoint, where an iterator can't follow."""
        note(
            f"{self._name} is an iterator, so the batches since the checkpoint are lost, and the run goes on "
            "with the next ones; to have them again, give it a .get(epoch) method"
        )
        source = foreign.read_seeded(self._loader, (self._reading.seed, self._name), 0, start)
        batches = (batch for batch in map(self._parse, source) if batch.samples)
        return (replace(batch, number=number) for number, batch in enumerate(batches, start))

    def _batches(self, source: Any, seeded: Callable[[Iterator[Any]], Iterator[Any]]) -> Iterator[Batch]:
        loader, edited = self._loader, self._reading.has_callback
        shared = self._reading.readers > 0 and (self.length or 0) >= LEAST_BATCHES
        if isinstance(loader, Prefetcher):
            return self._lent(loader, seeded(iter(source)))
        if shared and is_numbered(loader):
            orders = seeded((source.number, index) for index in source.indices)
            return self._readers.batches(orders, partial(make_numbered, source.batch), edited, watched=False)
        if not data_loaders.is_data_loader(loader):
            return map(self._parse, seeded(iter(source)))
        raw = data_loaders.unpinned(loader)
        if loader.num_workers:
            return (replace(self._parse(each), regions=data_loaders.regions_of(each)) for each in seeded(raw))
        if shared and (parts := data_loaders.divided(loader, raw)):
            watched = data_loaders.has_own_sampler(loader)
            edited = edited or watched or data_loaders.follows_epochs(loader.dataset)
            return self._readers.batches(seeded(parts[0]), parts[1], edited, watched)
        return map(self._parse, seeded(raw))

    def _lent(self, loader: Prefetcher, source: Iterator[Any]) -> Iterator[Batch]:
        while (taken := loader._lend(source))[0] is not foreign.END:
            yield replace(self._parse(taken[0]), regions=taken[1])

    def _numbered(self, batches: Iterator[Batch], epoch: int, start: int) -> Iterator[Batch]:
        empty = start == 0
        for number, batch in enumerate(batches, start):
            if batch.samples:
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
        other = ", or pass steps= for a stream" if name == "loader" else ", or make it a list"
        raise InputError(
            f"{name} is an iterator, which one epoch uses up; give it a .get(epoch) method{other}"
        )


def _is_iterable(value: Any) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _is_pair_of_arrays(value: Any) -> bool:
    """Whether this is `(X, Y)`. Two bare batches would have the same shape, apart from their length."""
    if not (isinstance(value, tuple) and len(value) == 2 and all(hasattr(part, "shape") for part in value)):
        return False
    return bool(value[0].shape[1:] != value[1].shape[1:])
