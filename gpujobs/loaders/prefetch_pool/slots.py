"""Loader processes and the shared slots that they fill.

    caller --Request(epoch, batch, slot)--> process: makes the batch, writes its arrays to the slot
    caller <-------- Filled(parcel) ------- process

A batch is handed out as views of its slot, which is used again only once they are all gone.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import Placement
from gpujobs.errors import InputError, JobError
from gpujobs.loaders.prefetch_pool import worker_loop
from gpujobs.loaders.prefetch_pool.gpu_upload import GpuUploader
from gpujobs.loaders.prefetch_pool.parcels import LoaderPickler, pack
from gpujobs.loaders.prefetch_pool.worker_loop import BatchRequest, Filled
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.preload import frameworks_in, preload_for
from gpujobs.scheduler.workers.process import Worker, stop, wait

Key = tuple[int, int]
"""An epoch, and a batch's number in it."""
MOST_LENT = 3
"""While the caller holds this many slots, further batches are copied, so that the ring stays small."""


@dataclass(eq=False)
class _Slot:
    worker: Worker
    number: int
    segment: Any = None
    source: Any = None
    """What the GPU reads it from."""
    order: "_PendingBatch | None" = None
    borrower: weakref.ref[np.ndarray] | None = None

    @property
    def lent(self) -> bool:
        return self.borrower is not None and self.borrower() is not None


@dataclass(eq=False)
class _PendingBatch:
    key: Key
    slot: _Slot
    answered: bool = False
    reply: Filled | Failure | None = None
    upload: Any = None


class PrefetchPool:
    def __init__(
        self, loader: Any, placements: Sequence[Placement], gpu: GpuUploader | None, ipc: bool
    ) -> None:
        try:
            parcel, self._loader_memory = pack(loader, None, LoaderPickler)
        except Exception as error:
            raise InputError(
                f"the loader can't be sent to a worker ({error}); open files and locks where they are used"
            ) from error
        self._gpu = gpu
        self._slots: list[_Slot] = []
        self._orders: dict[Key, _PendingBatch] = {}
        self._queues: dict[Worker, deque[_PendingBatch]] = {}
        self.close = weakref.finalize(self, _close, self._queues, self._slots, gpu)
        arguments = (parcel, self._loader_memory.address, self._loader_memory.size, ipc)
        preload = preload_for(placements, [worker_loop.__name__, *frameworks_in(loader)])
        for placement in placements:
            self._queues[Worker(placement, worker_loop.serve, arguments, preload=preload)] = deque()

    def take(self, key: Key, following: Sequence[Key]) -> Any:
        """A batch, or `StopIteration` past the epoch's end. Meanwhile the `following` ones are made."""
        self._orders = {k: order for k, order in self._orders.items() if k == key or k in following}
        self._receive(0)
        for wanted in (key, *following):
            if wanted not in self._orders:
                self._orders[wanted] = self._order(wanted)
        while not self._orders[key].answered:
            self._receive(None)
        order = self._orders.pop(key)
        if isinstance(order.reply, Failure):
            raise _error(order.reply, key, order.slot.worker)
        if order.reply is None:
            raise StopIteration
        return self._hand_out(order, order.reply)

    def _order(self, key: Key) -> _PendingBatch:
        worker = min(self._queues, key=lambda worker: len(self._queues[worker]))
        slot = next((slot for slot in self._slots if slot.worker is worker and self._is_free(slot)), None)
        if slot is None:
            self._slots.append(slot := _Slot(worker, len(self._slots)))
        if slot.order and slot.order.upload:  # never taken, and perhaps still being read
            slot.order.upload.done.synchronize()
        slot.order = _PendingBatch(key, slot)
        self._queues[worker].append(slot.order)
        worker.send(BatchRequest(*key, slot.number))
        return slot.order

    def _is_free(self, slot: _Slot) -> bool:
        order = slot.order
        return not slot.lent and (not order or (order.answered and self._orders.get(order.key) is not order))

    def _receive(self, timeout: float | None) -> None:
        """Take in every answer that has come, after waiting up to `timeout` for the first."""
        while ready := wait(self._queues, timeout):
            for worker in ready:
                self._accept(worker)
            timeout = 0

    def _accept(self, worker: Worker) -> None:
        queue = self._queues[worker]
        try:
            reply = worker.recv()
        except (EOFError, FileNotFoundError, ProcessLookupError):  # its memory went with it
            death = Failure(f"the process {worker.reap()}")
            raise _error(death, queue[0].key if queue else None, worker) from None
        order = queue.popleft()
        order.answered, order.reply, slot = True, reply, order.slot
        if not isinstance(reply, Filled):
            return
        if reply.segment is not None:
            slot.segment = reply.segment
            slot.source = self._gpu and self._gpu.open(reply.segment, reply.handle)
        if self._gpu and self._orders.get(order.key) is order:
            order.upload = self._gpu.upload(slot.source, reply.parcel.nbytes)

    def _hand_out(self, order: _PendingBatch, reply: Filled) -> Any:
        slot = order.slot
        memory = slot.segment.array(reply.parcel.nbytes, np.uint8)
        if not self._gpu and sum(other.lent for other in self._slots) >= MOST_LENT:
            memory = memory.copy()
        else:
            slot.borrower = weakref.ref(memory)
        slot.order = None
        batch = reply.parcel.open(memory)
        return self._gpu.deliver(batch, memory, order.upload) if self._gpu else batch


def _error(failure: Failure, key: Key | None, worker: Worker) -> JobError:
    name = f"loader {worker.placement.label}"
    subject = f"batch {key[1]} of epoch {key[0]} failed on {name}" if key else f"{name} failed"
    error = failure.error(key[1] if key else -1, name)
    error.args = (f"{subject}: {failure.reason}",)
    return error


def _close(workers: dict[Worker, Any], slots: list[_Slot], gpu: GpuUploader | None) -> None:
    try:
        if gpu:
            gpu.settle()
        for slot in slots:  # handles are closed before their memory's owner ends
            slot.source = slot.segment = slot.order = None
    finally:
        stop(workers, grace=0)  # what they are making now, nobody wants
