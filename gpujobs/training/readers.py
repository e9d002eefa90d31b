"""Large batches, made in turn by processes that have a copy of the loader, in memory that replicas map.

A batch is always made whole, with the global generators as they would be in the caller. So no result depends
on who makes it, and wherever a reader fails or might give another batch, the caller makes it after all.
"""

import pickle
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from gpujobs.devices import Device, Placement
from gpujobs.devices.limits import usable_memory
from gpujobs.errors import GpujobsError
from gpujobs.loaders.loader_state import LoaderChanged, make_from, outline, with_generators
from gpujobs.loaders.prefetch_pool.pool import PrefetchPool
from gpujobs.loaders.prefetch_pool.worker_loop import Key
from gpujobs.nested import leaves
from gpujobs.scheduler.workers.script_state import script_state
from gpujobs.text import note
from gpujobs.training.batches import Batch

LEAST_BYTES, LEAST_BATCHES = 1 << 20, 4
"""A smaller batch is quicker to copy than to ask for, and a shorter epoch isn't worth the readers' start."""
MEMORY_SHARE = 4
"""The copies of a loader may take one in so many of the bytes that are free."""

Make = Callable[[Any], Any]


class Readers:
    def __init__(self, count: int, name: str, parse: Callable[[Any], Batch]) -> None:
        self._count, self._name, self._parse = count, name, parse
        self._pool: PrefetchPool | None = None
        self._outline, self._script = b"", None
        self._refused = False

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def batches(self, orders: Iterator[Any], make: Make, edited: bool, watched: bool) -> Iterator[Batch]:
        """`make(order)` for each order.

        `edited` says that the user's code may have changed the data since the last epoch, and `watched` that
        taking an order may do so.
        """
        waiting: deque[Key] = deque()
        for order in islice(orders, 1):
            first, current = None, False
            with suppress(Exception):  # the caller needs no pickle of an order, so none may fail the run
                first = Key(0, 0, order=with_generators(order))
                current = self._is_current(make, edited)
            if not current:
                self.close()
            elif first and not edited:
                waiting.append(first)
                break
            batch = self._parse(make(order))
            large = current or sum(array.nbytes for array in _arrays(batch)) >= LEAST_BYTES
            expected = _digest(batch) if large and not self._refused else None
            yield batch
            if first and expected is not None and not (current and self._still_gives(first, expected)):
                self._start(make, first, expected)
        if self._pool:
            yield from self._from_readers(waiting, orders, make, watched)
        yield from map(self._parse, map(make, orders))

    def _from_readers(
        self, waiting: deque[Key], orders: Iterator[Any], make: Make, watched: bool
    ) -> Iterator[Batch]:
        """Until the orders end, or one of them must be left to the caller."""
        last: bytes | Exception | None = None
        asking, number = True, 0
        while True:
            while asking and self._pool and len(waiting) <= self._count + 1:
                try:
                    packed = with_generators(next(orders))
                except Exception as error:  # it is due after the batches before it
                    asking, last = False, None if isinstance(error, StopIteration) else error
                    break
                if watched and outline(make) != self._outline:
                    asking, last = False, packed
                else:
                    waiting.append(Key(0, number := number + 1, order=packed))
            if not waiting:
                break
            yield self._take(waiting.popleft(), waiting, make)
        if isinstance(last, Exception):
            raise last
        if last:
            self._refuse("its sampler changes its data set")
            yield self._parse(make_from(make, last))

    def _take(self, key: Key, following: deque[Key], make: Make) -> Batch:
        reason = ""
        if self._pool:
            try:
                raw = self._pool.take(key, following, lend=True)
            except GpujobsError as error:
                self.close()
                reason = _reason(error)
            else:
                return replace(self._parse(raw), regions=self._pool.lent)
        batch = self._parse(make_from(make, key.order))  # the loader's own error is raised by this
        if reason:
            self._refuse(reason)
        return batch

    def _start(self, make: Make, first: Key, expected: int) -> None:
        """Readers are used only if they give the caller's batch, and do so again."""
        placements = [Placement(rank, Device(), "", threads=1) for rank in range(self._count)]
        self.close()
        try:
            self._outline, self._script = outline(make), self._script_changes()
            self._pool = PrefetchPool(make, placements, most_bytes=usable_memory() // MEMORY_SHARE)
            if not all(self._gives(first, expected) for _ in range(2)):
                self._refuse("another process makes other batches with it")
        except Exception as error:
            self._refuse(_reason(error))

    def _gives(self, key: Key, expected: int) -> bool:
        assert self._pool
        return _digest(self._parse(self._pool.take(key, []))) == expected

    def _still_gives(self, key: Key, expected: int) -> bool:
        with suppress(GpujobsError):
            return self._gives(key, expected)
        return False

    def _is_current(self, make: Make, edited: bool) -> bool:
        if not self._pool or outline(make) != self._outline or self._script_changes() != self._script:
            return False
        return self._pool.holds(make, edited)

    @staticmethod
    def _script_changes() -> Any:
        state = script_state()
        return state.changes, repr([module.constants for module in state.own.values()])

    def _refuse(self, reason: str) -> None:
        self.close()
        self._refused = True
        note(
            f"this process makes the batches of {self._name} for all devices, since {reason}; "
            "if that is too slow, give it workers of its own, with num_workers or prefetch"
        )


def _reason(error: Exception) -> str:
    if isinstance(error.__cause__, LoaderChanged):
        return "making a batch changes it, as a generator, a counter or a cache of its own would"
    if reason := getattr(error, "reason", ""):
        return f"it failed in another process ({reason})"
    return f"it can't be sent to another process ({error.__cause__ or error})"


def _arrays(batch: Batch) -> list[Any]:
    return [*batch.numbers(), *(array for array in leaves(batch.extra) if array is not None)]


def _digest(batch: Batch) -> int:
    digest = zlib.crc32(pickle.dumps(batch.changes))
    for array in _arrays(batch):
        digest = zlib.crc32(np.ascontiguousarray(array).data, digest)
    return digest
