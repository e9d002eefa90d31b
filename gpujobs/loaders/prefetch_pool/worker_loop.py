"""A loader process: it makes the batches that it is asked for, each into the slot that it is told."""

import zlib
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from gpujobs.loaders.foreign import END
from gpujobs.loaders.loader_state import Unchanging
from gpujobs.loaders.prefetch_pool.gpu_upload import Exporter
from gpujobs.loaders.prefetch_pool.loader_copy import LoaderPickler
from gpujobs.scheduler.batch_slots import Slot, SlotValue
from gpujobs.scheduler.pickling import ResultPickler, dump
from gpujobs.scheduler.seeding import take_over_globals
from gpujobs.scheduler.shared_memory import attach, has_own_pages
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import keep_heap


class Key(NamedTuple):
    epoch: int
    batch: int
    finished: bool = True
    """Whether its augmentation must be applied."""
    order: bytes = b""
    """What to make it from, where the loader is a function. See `loader_state`."""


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

    # All workers read one copy of the loader's arrays. A private map keeps their writes apart.
    arrays = cache(lambda: attach(packed.address, packed.size, private=True))
    loader = cache(lambda: packed.open(arrays().array(packed.size, np.uint8)))

    def content() -> tuple[int, bool]:
        return zlib.crc32(dump(loader(), LoaderPickler)[0]), has_own_pages(arrays().memory)

    unchanging = cache(lambda: Unchanging(loader(), content))

    def fill(key: Key, number: int) -> Filled | None:
        if key.order:
            batch = unchanging().batch(key.order)
        else:
            batch = (loader().batch if key.finished else loader()._unfinished_batch)(key.epoch, key.batch)
        if batch is END:
            return None
        value = slots[number].put(batch, ResultPickler)
        return Filled(value, exporter.export(number, slots[number].segment, value.nbytes) if ipc else None)

    while True:
        request = channel.recv()
        try:
            reply: Filled | Failure | None = fill(*request)
        except (Exception, SystemExit) as error:
            reply = Failure.of(error)
        channel.send(reply)
