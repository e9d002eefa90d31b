"""Shared memory that carries batch after batch to another process, so that none pays for fresh pages."""

import pickle
from typing import Any, NamedTuple

from gpujobs.scheduler.pickling import dump
from gpujobs.scheduler.shared_memory import Address, Segment, attach

ALIGNMENT = 256  # as CUDA aligns its allocations


class SlotValue(NamedTuple):
    """A pickled value whose arrays lie at `spans` in a slot. It is valid until the slot is filled again."""

    data: bytes
    spans: list[tuple[int, int]]
    slot: int
    address: Address
    size: int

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

    def put(self, value: Any, pickler: Any = pickle.Pickler) -> SlotValue:
        data, buffers = dump(value, pickler, least=0)
        spans, end = [], 0
        for buffer in buffers:
            start = end + -end % ALIGNMENT
            spans.append((start, end := start + len(buffer)))
        if end > self.segment.size:
            # Pages that are never written cost nothing, and batches of changing size soon stop outgrowing it.
            self.segment = Segment(end + end // 4)
        for (start, stop), buffer in zip(spans, buffers, strict=True):
            self.segment.memory[start:stop] = buffer
        return SlotValue(data, spans, id(self), self.segment.address, self.segment.size)


class SlotReader:
    """The receiver's side of one sender's slots. Each is mapped once, and again when it has grown."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}

    def take(self, value: SlotValue) -> Any:
        known = self._segments.get(value.slot)
        if known is None or known.address != value.address:
            known = self._segments[value.slot] = attach(value.address, value.size)
        return value.open(memoryview(known.memory))
