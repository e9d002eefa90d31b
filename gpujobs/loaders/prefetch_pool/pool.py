"""Loader processes and the shared slots that they fill.

A batch is handed out as views of its slot, which is used again only once they are all gone.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import Placement
from gpujobs.errors import JobError
from gpujobs.loaders.foreign import END
from gpujobs.loaders.prefetch_pool import worker_loop
from gpujobs.loaders.prefetch_pool.gpu_upload import GpuUploader
from gpujobs.loaders.prefetch_pool.loader_copy import LoaderCopy
from gpujobs.loaders.prefetch_pool.worker_loop import Filled, Key
from gpujobs.scheduler.batch_slots import Region
from gpujobs.scheduler.shared_memory import attach
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.preload import frameworks_in, preload_for
from gpujobs.scheduler.workers.process import GRACE, Death, Worker, receive_all, stop

MOST_IN_USE = 3
"""While the caller holds views of this many slots, further batches are copied, so that slots stay few."""


@dataclass(eq=False)
class _SlotState:
    worker: Worker
    number: int
    segment: Any = None
    region: Any = None
    source: Any = None
    """What the GPU reads it from."""
    pending: "_PendingBatch | None" = None
    view: weakref.ref[np.ndarray] | None = None
    """What keeps the slot in use for as long as the caller has an array of its batch."""

    @property
    def in_use(self) -> bool:
        return self.view is not None and self.view() is not None


@dataclass(eq=False)
class _PendingBatch:
    key: Key
    slot: _SlotState
    answered: bool = False
    reply: Filled | Failure | None = None
    upload: Any = None


class PrefetchPool:
    def __init__(
        self,
        loader: Any,
        placements: Sequence[Placement],
        gpu: GpuUploader | None = None,
        ipc: bool = False,
        most_bytes: float = math.inf,
    ) -> None:
        copy = LoaderCopy(loader, len(placements), most_bytes)
        packed, self.holds = copy.packed, copy.holds
        self.lent: list[Region] = []
        """Where the last batch lies, if it was lent."""
        self._gpu = gpu
        self._slots: list[_SlotState] = []
        self._wanted: dict[Key, _PendingBatch] = {}
        self._queues: dict[Worker, deque[_PendingBatch]] = {}
        self.close = weakref.finalize(self, _close, self._queues, self._slots, gpu)
        preload = preload_for(placements, [worker_loop.__name__, *frameworks_in(loader)])
        for placement in placements:
            self._queues[Worker(placement, worker_loop.serve, (packed, ipc), preload=preload)] = deque()

    def take(self, key: Key, following: Sequence[Key], lend: bool = False) -> Any:
        """A batch, or `END` past the epoch's end. Meanwhile the `following` ones are made.

        With `lend` it is never copied. That is for a reader which holds only a few batches at a time.
        """
        self._wanted = {k: pending for k, pending in self._wanted.items() if k == key or k in following}
        self._receive(0)
        for each in (key, *following):
            if each not in self._wanted:
                self._wanted[each] = self._request(each)
        while not self._wanted[key].answered:
            self._receive(None)
        pending = self._wanted.pop(key)
        if isinstance(pending.reply, Failure):
            raise _error(pending.reply, key, pending.slot.worker)
        return END if pending.reply is None else self._hand_out(pending, pending.reply, lend)

    def _request(self, key: Key) -> _PendingBatch:
        free = {slot.worker: slot for slot in reversed(self._slots) if self._is_free(slot)}
        worker = min(self._queues, key=lambda worker: (len(self._queues[worker]), worker not in free))
        if (slot := free.get(worker)) is None:
            self._slots.append(slot := _SlotState(worker, len(self._slots)))
        if slot.pending and slot.pending.upload:  # the GPU may still be reading a batch that nobody took
            slot.pending.upload.done.synchronize()
        slot.pending = _PendingBatch(key, slot)
        self._queues[worker].append(slot.pending)
        worker.send((key, slot.number))
        return slot.pending

    def _is_free(self, slot: _SlotState) -> bool:
        last = slot.pending
        return not slot.in_use and (not last or (last.answered and self._wanted.get(last.key) is not last))

    def _receive(self, timeout: float | None) -> None:
        """Take in every answer that has come, after waiting up to `timeout` for the first."""
        for worker, reply in receive_all(self._queues, timeout):
            queue = self._queues[worker]
            if isinstance(reply, Filled):
                try:
                    self._map_slot(queue[0], reply)
                except (FileNotFoundError, ProcessLookupError):  # the worker has died, and its memory with it
                    reply = worker.kill(GRACE)
            if isinstance(reply, Death):
                raise _error(Failure(f"the process {reply}"), queue[0].key if queue else None, worker)
            pending = queue.popleft()
            pending.answered, pending.reply = True, reply

    def _map_slot(self, pending: _PendingBatch, reply: Filled) -> None:
        slot = pending.slot
        if slot.segment is None or slot.segment.address != reply.batch.address:  # new, or has grown
            slot.segment = attach(reply.batch.address, reply.batch.size)
            slot.region = Region.of_slot(slot.segment)
            slot.source = self._gpu and self._gpu.open(slot.segment, reply.handle)
        if self._gpu and self._wanted.get(pending.key) is pending:
            pending.upload = self._gpu.upload(slot.source, reply.batch.nbytes)

    def _hand_out(self, pending: _PendingBatch, reply: Filled, lend: bool) -> Any:
        slot = pending.slot
        memory = slot.segment.array(reply.batch.nbytes, np.uint8)
        self.lent = [slot.region] if lend else []
        if not (self._gpu or lend) and sum(other.in_use for other in self._slots) >= MOST_IN_USE:
            memory = memory.copy()
        else:
            slot.view = weakref.ref(memory)
        slot.pending = None
        batch = reply.batch.open(memory)
        return self._gpu.deliver(batch, memory, pending.upload) if self._gpu else batch


def _error(failure: Failure, key: Key | None, worker: Worker) -> JobError:
    subject = f"batch {key[1]} of epoch {key[0]}" if key else "prefetching"
    return failure.error(key[1] if key else -1, f"loader {worker.placement.label}", subject)


def _close(workers: dict[Worker, Any], slots: list[_SlotState], gpu: GpuUploader | None) -> None:
    try:
        if gpu:
            gpu.synchronize()
        for slot in slots:  # handles are closed before their memory's owner ends
            slot.source = slot.segment = slot.region = slot.pending = None
    finally:
        stop(workers, grace=0)  # nobody wants the batches that they are making
