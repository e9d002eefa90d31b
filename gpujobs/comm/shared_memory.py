"""The transport of ranks on one host. Arrays lie in shared buffers, and messages say when they are ready."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.comm.group import Group
from gpujobs.comm.mailbox import RankGone
from gpujobs.comm.transport import UFUNCS, Transfers, Transport
from gpujobs.grouping import groupby
from gpujobs.scheduler.shared_memory import Address, Segment, attach

BLOCK = 128 << 10
"""Bytes that are summed and handed on while they are still in the core's cache."""
STAGE, STAGED_BLOCK = 8 << 20, 512 << 10
"""Bytes of a caller's array that pass through shared memory at a time, and that are summed at a time."""
_OUTBOX = -1

Handle = tuple[int, Address, int]
"""A segment's name within its rank, its address and its size."""


class SharedMemoryTransport(Transport):
    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self._exchange = group.exchange
        self._own: dict[int, Segment] = {}
        self._attached: dict[tuple[int, int], Segment] = {}

    def buffer(self, count: int, dtype: Any) -> Any:
        segment = Segment(count * np.dtype(dtype).itemsize)
        array = segment.array(count, dtype)
        self._own[array.ctypes.data] = segment
        return array

    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        distinct = {id(array): array for _, array in outgoing}  # a broadcast is staged once
        outbox = self._outbox(sum(array.nbytes for array in distinct.values()))
        offsets, end = {}, 0
        for key, array in distinct.items():
            outbox.array(array.size, array.dtype, end)[:] = array
            offsets[key], end = end, end + array.nbytes
        directory = [(rank, offsets[id(array)]) for rank, array in outgoing]
        posted = self._exchange("arrays are ready", (self._handle(_OUTBOX), directory))
        places = [iter([at for rank, at in theirs if rank == self.rank]) for _, theirs in posted]
        for sender, array in incoming:
            segment = self._open(sender, posted[sender][0])
            array[:] = segment.array(array.size, array.dtype, next(places[sender]))
        self._exchange("arrays are taken", None)

    def reduce_in_place(self, buffers: Sequence[Any], layout: sum_order.Layout, op: str = "sum") -> None:
        """Each rank sums its slice where the buffers lie, and writes it into every rank's first one."""
        count, dtype = buffers[0].size, buffers[0].dtype
        posted = self._exchange("terms are ready", [self._handle(buffer.ctypes.data) for buffer in buffers])
        views = [[self._open(rank, h).array(count, dtype) for h in held] for rank, held in enumerate(posted)]
        sums = {node: views[rank][i] for rank, nodes in enumerate(layout) for i, node in enumerate(nodes)}
        leftmost, combine = sums[min(sums)], self.combiner(op)
        for block in _blocks(groupby(range(count), self.size)[self.rank], BLOCK // dtype.itemsize):
            total = sum_order.fold({node: view[block] for node, view in sums.items()}, combine)
            for first, *_ in views:
                if first is not leftmost:
                    first[block] = total
        self._exchange("the sum is ready", None)

    def allreduce(self, flat: Any, op: str) -> Any:
        result, room = np.empty_like(flat), STAGE // flat.itemsize
        self._outbox(STAGE)
        posted = self._exchange("stages are ready", self._handle(_OUTBOX))
        stages = [self._open(rank, handle).array(room, flat.dtype) for rank, handle in enumerate(posted)]
        for block in _blocks(range(flat.size), room):
            self._reduce_through(stages, flat[block], result[block], getattr(np, UFUNCS[op]))
        return result

    def _reduce_through(self, stages: list[Any], terms: Any, result: Any, ufunc: np.ufunc) -> None:
        """Each rank sums one slice. It puts the others in its stage, and gets their totals back there."""
        share = groupby(range(terms.size), self.size)[self.rank]
        foreign = slice(0, share.start), slice(share.stop, terms.size)
        others = {rank: stage for rank, stage in enumerate(stages) if rank != self.rank}
        for part in foreign:
            stages[self.rank][part] = terms[part]
        self._exchange("terms are ready", None)
        for block in _blocks(share, STAGED_BLOCK // terms.itemsize):
            own, sums = terms[block], {(rank, rank + 1): stage[block] for rank, stage in others.items()}

            def combine(left: Any, right: Any, own: Any = own) -> Any:
                return ufunc(left, right, out=right if left is own else left)

            total = sum_order.fold(sums | {(self.rank, self.rank + 1): own}, combine)
            for target in (result[block], *sums.values()):
                if target is not total:
                    target[:] = total
        self._exchange("the sum is ready", None)
        for part in foreign:
            result[part] = stages[self.rank][part]

    def _outbox(self, nbytes: int) -> Segment:
        if _OUTBOX not in self._own or self._own[_OUTBOX].size < nbytes:
            self._own[_OUTBOX] = Segment(nbytes)
        return self._own[_OUTBOX]

    def _handle(self, name: int) -> Handle:
        return name, self._own[name].address, self._own[name].size

    def _open(self, rank: int, handle: Handle) -> Segment:
        name, address, size = handle
        if rank == self.rank:
            return self._own[name]
        if (known := self._attached.get((rank, name))) is None or known.address != address:
            try:
                self._attached[rank, name] = attach(address, size)
            except (FileNotFoundError, ProcessLookupError, PermissionError) as error:
                raise RankGone(f"the shared memory of rank {rank} is gone: {error}") from None
        return self._attached[rank, name]


def _blocks(span: range, length: int) -> list[slice]:
    return [slice(start, min(start + length, span.stop)) for start in span[::length]]
