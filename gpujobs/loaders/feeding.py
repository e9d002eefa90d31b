"""A loader process: it makes the batches that it is asked for, each into the slot that it is told."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from gpujobs.loaders.cards import Exporter
from gpujobs.loaders.parcels import Parcel, pack
from gpujobs.loaders.randomness import host_seeded, take_over_globals
from gpujobs.scheduler.channel import Channel
from gpujobs.scheduler.failures import Failure
from gpujobs.scheduler.shared import Segment, attach
from gpujobs.scheduler.startup import keep_heap

SeedKey = tuple[int, str]
"""A run's seed, and the loader's part in that run."""


class Request(NamedTuple):
    epoch: int
    batch: int
    slot: int


@dataclass(frozen=True)
class Filled:
    """The answer to a request. The others are a `Failure`, and None for a batch past the epoch's end."""

    parcel: Parcel
    segment: Segment | None
    """The slot's memory, if that is new."""
    handle: bytes | None = None
    """The CUDA IPC handle of that memory's twin on the card."""


def serve(channel: Channel, packed: Parcel, address: tuple[int, int, int], size: int, ipc: bool) -> None:
    keep_heap()
    take_over_globals()
    feeder = None
    while True:
        request = channel.recv()
        try:
            # All workers read one copy of the loader's arrays. A private map keeps their writes apart.
            feeder = feeder or _Feeder(packed.open(attach(address, size, True).array(size, np.uint8)), ipc)
            reply: Filled | Failure | None = feeder.fill(request)
        except (Exception, SystemExit) as error:
            reply = Failure.of(error)
        channel.send(reply)


class _Feeder:
    def __init__(self, loader: Any, ipc: bool) -> None:
        self._loader = loader
        self._segments: dict[int, Segment] = {}
        self._exporter = Exporter() if ipc else None

    def fill(self, request: Request) -> Filled | None:
        batch = self._loader.batch(request.epoch, request.batch)
        if batch is _END:
            return None
        before = self._segments.get(request.slot)
        parcel, segment = pack(batch, before)
        self._segments[request.slot] = segment
        handle = self._exporter.export(request.slot, segment, parcel.nbytes) if self._exporter else None
        return Filled(parcel, None, None) if segment is before else Filled(parcel, segment, handle)


_END = object()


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
        return next(self._batches, _END)

    def epoch(self, epoch: int, start: int) -> Iterator[Any]:
        with host_seeded(*self.seed_key, epoch):
            first, source = _opened(self.loader, epoch, start)
        for index in count(first):
            with host_seeded(*self.seed_key, epoch, index):
                batch = next(source, _END)
            if batch is _END:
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
