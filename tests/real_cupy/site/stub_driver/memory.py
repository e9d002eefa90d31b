"""Device and pinned memory, as anonymous mappings. A copy must keep within its allocations."""

import ctypes
import mmap
import os
import struct

from cuda_on_host import _counts, _devices

_MAP_FIXED = 0x10
_HANDLE = struct.Struct("3q40x")
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
)(("mmap", ctypes.CDLL(None)))
on_device, pinned = {}, {}
"""By address, each range's size, its device, and what keeps it mapped."""


def allocate(ranges, size, file=-1):
    pages = mmap.mmap(file, max(size, 1), mmap.MAP_PRIVATE if file < 0 else mmap.MAP_SHARED)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    ranges[address] = size, _devices.current(), pages
    return address


def device_of(ranges, address, size=1):
    """None if the address is in none of the ranges."""
    for start, (length, device, _) in ranges.copy().items():
        if start <= address < start + length:
            assert address + size <= start + length, f"{size} bytes reach past the end of their allocation"
            return device
    return None


def copy(target, source, size, kind, stream=0):
    into, out_of = (device_of(on_device, address, size) is not None for address in (target, source))
    assert not size or kind in (4, 2 * out_of + into), "the copy's kind doesn't fit its pointers"
    ctypes.memmove(target, source, size)
    if into != out_of:
        is_pinned = device_of(pinned, source if into else target, size) is not None
        _counts.add_copy("uploaded" if into else "downloaded", size, is_pinned)


def fill(target, value, size, stream=0):
    assert not size or device_of(on_device, target, size) is not None, "memset was given host memory"
    ctypes.memset(target, value, size)


def export(address):
    """Moves a whole allocation into a file, which another process can map."""
    size, file = on_device[address][0], os.memfd_create("stub-driver")
    os.write(file, ctypes.string_at(address, size))
    _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, file, 0)
    return _HANDLE.pack(os.getpid(), file, size)


def open_exported(handle, flags=1):
    pid, number, size = _HANDLE.unpack(handle)
    with open(f"/proc/{pid}/fd/{number}", "r+b") as file:
        return allocate(on_device, size, file.fileno())


def clear_pool_blocks(cupy):
    """Or a kernel's result would be whatever the block held last, and a test's path would depend on that."""

    def cleared(size):
        block = cupy.get_default_memory_pool().malloc(size)
        ctypes.memset(block.ptr, 0, size)
        return block

    cupy.cuda.set_allocator(cleared)
