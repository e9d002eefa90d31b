"""Shared memory without a name.

A memfd lives as long as someone holds or maps it, so nothing is left to clean up after any death, and
it doesn't count against the size of /dev/shm, which containers keep small.
"""

import ctypes
import mmap
import os
import time
import weakref
from typing import Any

Address = tuple[int, int, int]
"""Where a segment can be opened: its creator's pid and descriptor, and its inode."""
HUGE_PAGE = 2 << 20
"""Linux aligns a mapping to this if its size is a multiple of it."""
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_ABSENT_OR_FILE = bytes(flags for flags in range(256) if flags < 0x40 or flags & 0x20)
"""Top bytes of the entries in /proc/self/pagemap, whose first bits are: present, swapped, the file's."""
_SLOW_HUGE_PAGE = 0.002
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


def map_fd(fd: int, size: int, *, private: bool = False) -> mmap.mmap:
    """Map a file without keeping a descriptor open, as `mmap.mmap(fd)` would for every mapping.

    Writes to a `private` mapping stay in this process.
    """
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED)
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return memory


def mapping_at(address: int) -> tuple[int, int]:
    """The inode of the file that is mapped at an address, or else zero, and that address's place in it."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, _, offset, _, inode, *_ = line.split()
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return int(inode), int(offset, 16) + address - start
    return 0, 0


def has_own_pages(memory: mmap.mmap) -> bool:
    """Whether a private mapping has been written to. True also where the kernel doesn't tell."""
    first = ctypes.addressof(ctypes.c_char.from_buffer(memory)) // mmap.PAGESIZE
    size = 8 * -(-len(memory) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = os.pread(file.fileno(), size, 8 * first)
    except OSError:
        return True
    return len(entries) < size or bool(entries[7::8].translate(None, _ABSENT_OR_FILE))


def write_all(fd: int, data: Any, offset: int = 0) -> None:
    """Write a whole buffer; one call takes at most 2 GB."""
    view = memoryview(data).cast("B")
    while view:
        written = os.pwrite(fd, view, offset)
        view, offset = view[written:], offset + written


class Segment:
    """Zeroed shared memory. A pickled copy opens the same memory in any process of this host and user.

    The creator must keep its own object alive until the copies have been unpickled.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.fd = os.memfd_create("gpujobs")
        weakref.finalize(self, os.close, self.fd).atexit = False  # a pool may still be finishing then
        os.ftruncate(self.fd, max(size, 1))
        self.memory = map_fd(self.fd, max(size, 1))
        self.address = (os.getpid(), self.fd, os.fstat(self.fd).st_ino)

    def array(self, shape: int | tuple[int, ...], dtype: Any, offset: int = 0) -> Any:
        """A NumPy view, which keeps the memory alive."""
        import numpy as np

        return np.ndarray(shape, dtype, buffer=self.memory, offset=offset)

    def fill(self, data: Any) -> None:
        """Copy flat bytes in, using huge pages for as long as the kernel has them at hand.

        Getting small pages takes longer than the copying does. A huge one that has to be made by
        compacting memory takes longer still, so the first slow one ends the attempt.
        """
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        for offset in range(0, len(data) - HUGE_PAGE + 1, HUGE_PAGE):
            began = time.monotonic()
            os.pwrite(self.fd, b"\0", offset)  # an empty range can't be collapsed
            refused = _libc.madvise(start + offset, HUGE_PAGE, _MADV_COLLAPSE)
            if refused or time.monotonic() - began > _SLOW_HUGE_PAGE:
                break
        write_all(self.fd, data)

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (self.address, self.size)


def is_held(address: Address) -> bool:
    """Whether a segment's creator still has it."""
    pid, their_fd, inode = address
    try:
        return os.stat(f"/proc/{pid}/fd/{their_fd}").st_ino == inode
    except FileNotFoundError:
        return False


def attach(address: Address, size: int, private: bool = False) -> Segment:
    """Open another process's segment."""
    pid, their_fd, _ = address
    if not is_held(address):
        raise FileNotFoundError(f"process {pid} has released this shared memory")
    segment = Segment.__new__(Segment)
    segment.size, segment.fd, segment.address = size, -1, address
    with open(f"/proc/{pid}/fd/{their_fd}", "r+b", buffering=0) as file:
        segment.memory = map_fd(file.fileno(), max(size, 1), private=private)
    return segment
