"""Shared memory that carries batch after batch to another process, so that none pays for fresh pages."""

import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpujobs.scheduler.pickling import dump
from gpujobs.scheduler.shared_memory import Address, Segment, attach, is_held

ALIGNMENT = 256  # as CUDA aligns its allocations


class Region(NamedTuple):
    """A whole file of shared memory that this process has mapped. Arrays in it can be sent without a copy."""

    start: int
    size: int
    address: Address
    ours: bool
    """Whether it is a slot. Receivers map any other for one value, and their writes stay their own."""
    owner: Any
    """What keeps it mapped."""

    @classmethod
    def of_slot(cls, segment: Segment) -> "Region":
        """Another process's slot. It gets an address here, which lasts for as long as any view of it."""
        fd = os.open("/proc/{}/fd/{}".format(*segment.address), os.O_RDWR)
        weakref.finalize(segment.memory, os.close, fd)
        return cls(_start_of(segment.memory), segment.size, address_of(fd), True, segment)


class Borrowed(NamedTuple):
    """Where an array lies in one of the sender's regions."""

    address: Address
    size: int
    ours: bool
    start: int
    stop: int


class SlotValue(NamedTuple):
    """A pickled value whose arrays lie at `spans` in a slot. It is valid until the slot is filled again."""

    data: bytes
    spans: list[tuple[int, int]]
    slot: int
    address: Address
    size: int
    borrowed: dict[int, Borrowed]
    """The arrays that were not copied, by their numbers. Their spans are empty."""

    @property
    def nbytes(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    def open(self, memory: Any) -> Any:
        """The value. Its arrays are views of `memory`, the slot's bytes, and keep that object alive."""
        return pickle.loads(self.data, buffers=[memory[start:stop] for start, stop in self.spans])


class Slot:
    """The sender's side. It grows to the largest value that it is given."""

    def __init__(self) -> None:
        self.segment = Segment(ALIGNMENT)

    def put(self, value: Any, pickler: Any = pickle.Pickler, regions: Sequence[Region] = ()) -> SlotValue:
        """Arrays that lie in `regions` stay there, so the sender must keep them until they have been used."""
        data, buffers = dump(value, pickler, least=0)
        borrowed = (
            {n: at for n, each in enumerate(buffers) if (at := _find(each, regions))} if regions else {}
        )
        spans, end = [], 0
        for number, buffer in enumerate(buffers):
            start = end + -end % ALIGNMENT
            spans.append((start, end := start + (0 if number in borrowed else len(buffer))))
        if end > self.segment.size:
            # Pages that are never written cost nothing, and batches of changing size soon stop outgrowing it.
            self.segment = Segment(end + end // 4)
        for (start, stop), buffer in zip(spans, buffers, strict=True):
            self.segment.memory[start:stop] = buffer[: stop - start]
        return SlotValue(data, spans, id(self), self.segment.address, self.segment.size, borrowed)


class SlotReader:
    """The receiver's side of one sender's slots. Each is mapped once, and again when it has grown."""

    def __init__(self) -> None:
        self._slots: dict[Address, memoryview] = {}

    def take(self, value: SlotValue) -> Any:
        memory = self._mapped(value.address, value.size)
        buffers = [memory[start:stop] for start, stop in value.spans]
        for number, borrowed in value.borrowed.items():
            buffers[number] = self._borrow(*borrowed)
        return pickle.loads(value.data, buffers=buffers)

    def _mapped(self, address: Address, size: int) -> memoryview:
        if address not in self._slots:
            self._slots = {known: memory for known, memory in self._slots.items() if is_held(known)}
            self._slots[address] = memoryview(attach(address, size).memory)
        return self._slots[address]

    def _borrow(self, address: Address, size: int, ours: bool, start: int, stop: int) -> Any:
        memory = self._mapped(address, size) if ours else memoryview(attach(address, size, True).memory)
        if start % 64 == 0:
            return memory[start:stop]
        # The last bits of a CPU's matrix product can depend on where its input begins in a cache line.
        room = np.empty(stop - start + ALIGNMENT, np.uint8)
        aligned = room[-_start_of(room) % ALIGNMENT :][: stop - start].data
        aligned[:] = memory[start:stop]
        return aligned


def address_of(fd: int) -> Address:
    return os.getpid(), fd, os.fstat(fd).st_ino


def _start_of(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data


def _find(buffer: memoryview, regions: Sequence[Region]) -> Borrowed | None:
    place = _start_of(buffer)
    for region in regions:
        if 0 <= (start := place - region.start) <= region.size - len(buffer):
            return Borrowed(region.address, region.size, region.ours, start, start + len(buffer))
    return None
