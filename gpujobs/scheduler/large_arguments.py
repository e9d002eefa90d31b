"""Large arrays among a job's arguments: copied once into shared memory, however many jobs use them.

A job may write to them: the kernel then copies the page, and no other job sees the change. On a cluster, each
host holds a copy of the copy, and a job is told where that lies.
"""

import ctypes
import hashlib
import mmap
import pickle
import resource
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from gpujobs.scheduler.shared_memory import HUGE_PAGE, Address, Segment, attach, has_own_pages, is_held

SHARE_FROM = 1 << 20
MOST_COPIES = 64
"""Each copy holds a file descriptor. Past this many, further arrays travel inside their jobs."""
RECENT = 4
_QUICK_LOOK = 512 << 10
"""Bytes whose pages are checked in about the time of one page fault."""

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class SharedCopy:
    """An array's content at one moment. It lasts as long as a job that uses it."""

    def __init__(self, array: Any) -> None:
        self._layout = (array.shape, array.dtype, "F" if array.flags.fnc else "C")
        self._segment = Segment(array.nbytes + -array.nbytes % HUGE_PAGE)
        self._segment.fill(_bytes_of(array))
        self._source = weakref.ref(_owner(array))
        self.checked: object = None
        self.address, self.size = self._segment.address, self._segment.size
        self.content = memoryview(self._segment.memory)[: array.nbytes]
        self._uncharged: int = array.nbytes

    def charge(self) -> int:
        """The bytes to count against a job that uses this: all for the first such job, and none after."""
        cost, self._uncharged = self._uncharged, 0
        return cost

    def is_current(self, array: Any, moment: object) -> bool:
        # While the source lives, its address can't have been given to another array.
        if self.checked is moment and self._source() is not None:
            return True
        return same_bytes(_bytes_of(array), self._segment.array(array.nbytes, "u1"))

    def reduction(self, writable: bool) -> tuple[Any, ...]:
        return _open, (self.address, self.size, self._layout, writable)


class SharedCopies:
    def __init__(self, local: bool = True) -> None:
        self.local = local
        """Whether the workers are on this host."""
        self._of_last_jobs: deque[list[SharedCopy]] = deque(maxlen=0 if local else RECENT)
        self._copies: weakref.WeakValueDictionary[Any, SharedCopy] = weakref.WeakValueDictionary()
        self._recent: dict[Any, tuple[SharedCopy, weakref.ref[Any]]] = {}

    def copy_of(self, array: Any, moment: object) -> SharedCopy | None:
        """Calls with the same `moment` promise that the array hasn't changed, so only the first compares."""
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        copy = self._copies.get(key)
        if copy is None or not copy.is_current(array, moment):
            if len(_alive) >= MOST_COPIES:
                return None
            copy = self._copies[key] = SharedCopy(array)
            _alive.add(copy)
        copy.checked = moment
        self._keep(key, copy, _owner(array))
        return copy

    def copy_of_pickle(self, data: bytes) -> SharedCopy | None:
        """For other hosts. A model of many small arrays is large only as a whole."""
        import numpy as np

        copy = self._copies.get(key := hashlib.sha256(data).digest())
        if copy is None and len(_alive) < 2 * MOST_COPIES:  # a model's large arrays may have taken the rest
            copy = self._copies[key] = SharedCopy(np.frombuffer(data, "u1"))
            _alive.add(copy)
        return copy

    def remember(self, copies: list[SharedCopy]) -> None:
        """Other hosts keep all that the last jobs used, since sending it again costs more than copying."""
        if copies:
            self._of_last_jobs.append(copies)

    def _keep(self, key: Any, copy: SharedCopy, source: Any) -> None:
        """Keep a copy while its source lives, since the next job may come after this one has ended."""
        owner = weakref.ref(self)
        self._recent.pop(key, None)
        on_release = weakref.ref(source, lambda _: (it := owner()) and it._recent.pop(key, None))
        self._recent[key] = (copy, on_release)
        for old in list(self._recent)[:-RECENT]:
            self._recent.pop(old, None)


def same_bytes(first: Any, second: Any) -> bool:
    """Of two contiguous arrays."""
    return first.nbytes == second.nbytes and not _memcmp(first.ctypes.data, second.ctypes.data, first.nbytes)


def is_large(array: Any) -> bool:
    return bool(array.nbytes >= SHARE_FROM and not array.dtype.hasobject)


def _owner(array: Any) -> Any:
    return array.base if isinstance(array.base, type(array)) else array


def _bytes_of(array: Any) -> Any:
    return array.ravel("F" if array.flags.fnc else "C").view("u1")


_alive: weakref.WeakSet[SharedCopy] = weakref.WeakSet()


class _Mapping:
    """A worker's private view of a copy. Jobs use it in turn, unless one keeps it.

    A new mapping for each job would be simpler, but each would then fault in all the pages that it reads.
    """

    def __init__(self, address: Address, size: int) -> None:
        self.memory = attach(address, size, private=True).memory
        self.user: Callable[[], object] = lambda: None
        self._first = self._checked = _page_faults()

    def undo_writes(self) -> None:
        before, self._checked = self._checked, _page_faults()
        if before == self._checked:  # a first write to a page is a fault
            return
        # Faulting a few pages in again is quicker than looking through all of them.
        if len(self.memory) > _QUICK_LOOK * (self._checked - self._first) or has_own_pages(self.memory):
            self.memory.madvise(mmap.MADV_DONTNEED)
            self._first = self._checked


def _page_faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


_opened: dict[Address, _Mapping] = {}
_opened_before: dict[Address, _Mapping] = {}
_on_this_host: dict[Address, Address] = {}


def load_relocated(data: bytes, places: dict[Address, Address]) -> Any:
    """Unpickle what was packed on another host. `places` says where its copies lie on this one."""
    _on_this_host.update(places)
    try:
        return pickle.loads(data)
    finally:
        _on_this_host.clear()


def _open(address: Address, size: int, layout: tuple[Any, ...], writable: bool) -> Any:
    import numpy as np

    (shape, dtype, order), address = layout, _on_this_host.get(address, address)
    mapping = _opened.get(address) or _opened_before.get(address)
    if mapping and mapping.user() is None:
        mapping.undo_writes()
    else:
        mapping = _Mapping(address, size)
    _opened[address] = mapping
    array = np.ndarray(shape, dtype, mapping.memory, order=order)
    mapping.user = weakref.ref(array)
    if not writable:
        array.flags.writeable = False
    return array


def is_edited(array: Any) -> bool:
    """In a worker: whether an array that came as a shared copy has been written to."""
    return isinstance(array.base, mmap.mmap) and has_own_pages(array.base)


def forget_unused(stays_idle: Callable[[float], bool]) -> None:
    """In a worker, between batches: let go of the copies that the last batch didn't use.

    While it `stays_idle` for some seconds, it also lets go of those that the caller has given up.
    """
    _opened_before.clear()
    _opened_before.update(_opened)
    _opened.clear()
    seconds = 0.002
    while _opened_before and stays_idle(seconds):
        for address in [address for address in _opened_before if not is_held(address)]:
            del _opened_before[address]
        seconds = min(1.5 * seconds, 1.0)
