"""A loader process: it makes the batches that it is asked for, each into the slot that it is told."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpujobs.loaders.foreign import END
from gpujobs.loaders.prefetch_pool.gpu_upload import Exporter
from gpujobs.scheduler.batch_slots import Slot, SlotValue
from gpujobs.scheduler.pickling import ResultPickler
from gpujobs.scheduler.seeding import take_over_globals
from gpujobs.scheduler.shared_memory import attach
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import keep_heap


class BatchRequest(NamedTuple):
    epoch: int
    batch: int
    finished: bool
    slot: int


class Filled(NamedTuple):
    """The answer to a request. The others are a `Failure`, and None for a batch past the epoch's end."""

    batch: SlotValue
    handle: bytes | None
    """The CUDA IPC handle of the slot's copy on the GPU."""


def serve(channel: Channel, packed: SlotValue, ipc: bool) -> None:
    keep_heap()
    take_over_globals()
    slots: defaultdict[int, Slot] = defaultdict(Slot)
    exporter = Exporter()

    @cache
    def loader() -> Any:
        # All workers read one copy of the loader's arrays. A private map keeps their writes apart.
        return packed.open(attach(packed.address, packed.size, private=True).array(packed.size, np.uint8))

    def fill(request: BatchRequest) -> Filled | None:
        make = loader().batch if request.finished else loader()._unfinished_batch
        if (batch := make(request.epoch, request.batch)) is END:
            return None
        slot = slots[request.slot]
        value = slot.put(batch, ResultPickler)
        return Filled(value, exporter.export(request.slot, slot.segment, value.nbytes) if ipc else None)

    while True:
        request = channel.recv()
        try:
            reply: Filled | Failure | None = fill(request)
        except (Exception, SystemExit) as error:
            reply = Failure.of(error)
        channel.send(reply)
