"""Which workers each volume of a folder gets. A volume that has one to itself sends no shard anywhere."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from gpujobs.grouping import ceil_div

MOST_AT_ONCE = 16
"""The most volumes in progress."""


@dataclass(eq=False)
class _Volume:
    memory: float
    ranks: list[int] = field(default_factory=list)


class WorkerShares:
    """`ranks` gives the workers that there are, and `volumes` the number in all and of those unfinished."""

    def __init__(self, ranks: Callable[[], list[int]], volumes: Callable[[], tuple[int, int]]) -> None:
        self._ranks, self._volumes = ranks, volumes
        self._active: list[_Volume] = []
        self._changed = threading.Condition()

    @contextmanager
    def admitted(self, memory: float) -> Iterator[Callable[[bool], list[int]]]:
        """Wait for a turn, and for this share of the memory for seams. Gives a function for the workers.

        Its argument tells whether the volume has enough left to do for workers that nobody else needs.
        """
        volume = _Volume(memory)
        with self._changed:
            self._changed.wait_for(lambda: not self._active or self._has_room(memory))
            self._active.append(volume)
        try:
            yield partial(self._share, volume)
        finally:
            with self._changed:
                self._active.remove(volume)
                self._changed.notify_all()

    def _has_room(self, memory: float) -> bool:
        """A volume too many waits for the first worker that comes free, rather than doubling up on one."""
        taken = sum(each.memory for each in self._active)
        return len(self._active) < len(self._ranks()) and taken <= 1 - memory

    def _share(self, volume: _Volume, wants_more: bool) -> list[int]:
        with self._changed:
            ranks, (total, unfinished) = self._ranks(), self._volumes()
            volume.ranks = [rank for rank in volume.ranks if rank in ranks]
            at_once = max(1, min(total, int(1 / max(volume.memory, 1 / MOST_AT_ONCE))))
            is_last = wants_more and unfinished <= len(self._active)
            share = len(ranks) if is_last else ceil_div(len(ranks), at_once)
            users = Counter(rank for each in self._active for rank in each.ranks)
            for rank in sorted(ranks, key=users.__getitem__):
                if not volume.ranks or (not users[rank] and len(volume.ranks) < share):
                    volume.ranks.append(rank)
            return volume.ranks.copy()
