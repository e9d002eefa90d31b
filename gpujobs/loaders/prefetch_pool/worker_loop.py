"""A loader process: it makes the batches that it is asked for, each into the slot that it is told."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpujobs.loaders.foreign import END
from gpujobs.loaders.prefetch_pool.gpu_upload import Exporter
from gpujobs.loaders.prefetch_pool.parcels import Parcel, pack
from gpujobs.scheduler.seeding import take_over_globals
from gpujobs.scheduler.shared_memory import Segment, attach
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import keep_heap


class BatchRequest(NamedTuple):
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
    """The CUDA IPC handle of that memory's twin on the GPU."""


def serve(channel: Channel, packed: Parcel, address: tuple[int, int, int], size: int, ipc: bool) -> None:
    keep_heap()
    take_over_globals()
    feeder = None
    while True:
        request = channel.recv()
        try:
            # All workers read one copy of the loader's arrays. A private map keeps their writes apart.
            feeder = feeder or _SlotFiller(
                packed.open(attach(address, size, True).array(size, np.uint8)), ipc
            )
            reply: Filled | Failure | None = feeder.fill(request)
        except (Exception, SystemExit) as error:
            reply = Failure.of(error)
        channel.send(reply)


class _SlotFiller:
    def __init__(self, loader: Any, ipc: bool) -> None:
        self._loader = loader
        self._segments: dict[int, Segment] = {}
        self._exporter = Exporter() if ipc else None

    def fill(self, request: BatchRequest) -> Filled | None:
        batch = self._loader.batch(request.epoch, request.batch)
        if batch is END:
            return None
        before = self._segments.get(request.slot)
        parcel, segment = pack(batch, before)
        self._segments[request.slot] = segment
        handle = self._exporter.export(request.slot, segment, parcel.nbytes) if self._exporter else None
        return Filled(parcel, None, None) if segment is before else Filled(parcel, segment, handle)
