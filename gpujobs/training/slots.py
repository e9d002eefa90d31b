"""Shared memory that carries batch after batch to a worker, so that no step pays for fresh pages."""

import pickle
from itertools import count
from typing import Any, NamedTuple

from gpujobs.scheduler.shared_memory import Segment, attach
from gpujobs.scheduler.workers.channel import ALIGNMENT

_names = count()


class Ticket(NamedTuple):
    """A pickled value whose arrays lie in a slot. It holds until the slot is filled again."""

    data: bytes
    slot: int
    address: tuple[int, int, int]
    size: int
    spans: list[slice]


class Slot:
    """The sender's side. It grows to the largest value that it is given."""

    def __init__(self) -> None:
        self._name, self._segment = next(_names), Segment(0)

    def put(self, value: Any) -> Ticket:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        parts, spans, end = [buffer.raw() for buffer in buffers], [], 0
        for part in parts:
            spans.append(slice(end, end + part.nbytes))
            end += part.nbytes + -part.nbytes % ALIGNMENT
        if end > self._segment.size:
            self._segment = Segment(2 * end)  # pages that are never touched cost nothing
        for part, span in zip(parts, spans, strict=True):
            self._segment.memory[span] = part
        return Ticket(data, self._name, self._segment.address, self._segment.size, spans)


class SlotReader:
    """The receiver's side. The arrays that it gives are views of the slot."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}

    def take(self, ticket: Ticket) -> Any:
        known = self._segments.get(ticket.slot)
        if known is None or known.address != ticket.address:
            known = self._segments[ticket.slot] = attach(ticket.address, ticket.size)
        memory = memoryview(known.memory)
        return pickle.loads(ticket.data, buffers=[memory[span] for span in ticket.spans])
