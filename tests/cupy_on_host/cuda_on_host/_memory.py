"""Device memory, its pool, pinned memory, and the copies among them. Pointers are real host addresses."""

import ctypes
import os
import weakref
from collections import Counter

import numpy as np

from cuda_on_host import _counts, _devices, _streams
from cuda_on_host._streams import Fault, History, lock
from gpujobs.scheduler.shared_memory import Segment

GARBAGE = 0xFF
"""What fresh memory holds: NaN in every floating-point type."""
pinned = {}
"""By address, the pinned ranges as arrays."""
_live = weakref.WeakValueDictionary()
_used, _held = Counter(), Counter()


class OutOfMemoryError(MemoryError):
    pass


def capacity():
    return int(os.environ.get("SIMULATED_GPU_BYTES", 16 << 30))


def make_room(size):
    if (used := _used[_devices.current()]) + size > capacity():
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes (allocated so far: {used:,} bytes).")


def at(pointer, size):
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


class BaseMemory:
    def __init__(self, pointer, size, owner):
        self.ptr, self.size, self.device_id = pointer, size, _devices.current()
        self._owner, self._history = owner, History()
        with lock:
            _live[id(self)] = self


class UnownedMemory(BaseMemory):
    def __init__(self, ptr, size, owner, device_id=-1):
        known = find(ptr, size)
        super().__init__(ptr, size, owner)
        if known:
            self._history = known._history


class Memory(BaseMemory):
    """An allocation of its own, which another process can open."""

    def __init__(self, size):
        segment = Segment(size)
        super().__init__(segment.array(size, np.uint8).ctypes.data, size, segment)


class PooledMemory(BaseMemory):
    """As in CuPy, a freed block is at once free for the stream that allocated it, whoever still uses it."""

    _stream = None

    def __init__(self, values, stream=None):
        self._recorded = set()
        """Streams that PyTorch's allocator waits for before it reuses the block."""
        device, size = _devices.current(), values.nbytes
        with lock:
            make_room(size)
            super().__init__(np.lib.array_utils.byte_bounds(values)[0], size, values)
            _used[device] += size
            _held[device] = max(_held[device], _used[device])
            self._stream = stream or _streams.get_current_stream()
            self._history.absorb(self._stream._freed)

    def __del__(self):
        if self._stream:
            with lock:
                _used[self.device_id] -= self.size
                self._stream._freed.absorb(
                    {key: use for key, use in self._history.items() if key[0] not in self._recorded}
                )


class MemoryPool:
    def used_bytes(self):
        return _used[_devices.current()]

    def total_bytes(self):
        return _held[_devices.current()]

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def free_all_blocks(self):
        _held[_devices.current()] = self.used_bytes()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_device(self, src, size):
        transfer(self.ptr, src.ptr, size, _streams.default_stream())


def alloc_pinned_memory(size):
    """The pool hands a freed block out again, so its content is lost at once."""
    block = np.full(size, GARBAGE, np.uint8)
    pinned[block.ctypes.data] = block
    handed = (ctypes.c_char * size).from_buffer(block)
    weakref.finalize(handed, lambda address: pinned.pop(address).fill(GARBAGE), block.ctypes.data)
    return handed


def find(pointer, size):
    """The device allocation that holds a range; None for host memory."""
    with lock:
        holders = [memory for memory in _live.values() if 0 <= pointer - memory.ptr < memory.size]
    for memory in holders:
        if pointer + size <= memory.ptr + memory.size:
            return memory
    if holders:
        raise Fault(f"{size} bytes reach past the end of their allocation")
    return None


def shared(owner):
    """The values and the memory behind another library's dense `__cuda_array_interface__`."""
    interface = owner.__cuda_array_interface__
    pointer, dtype = interface["data"][0], np.dtype(interface["typestr"])
    size = int(np.prod(interface["shape"])) * dtype.itemsize
    return at(pointer, size).view(dtype).reshape(interface["shape"]), UnownedMemory(pointer, size, owner)


def pinned_view(pointer, size):
    for start, block in pinned.copy().items():  # a collection may unpin some meanwhile
        if start <= pointer and pointer + size <= start + block.size:
            return block[pointer - start :][:size]
    return None


def transfer(target, source, size, stream, blocking=False):
    """A copy in any direction, which is as asynchronous as CUDA allows."""
    if not size:
        return
    into, out_of = find(target, size), find(source, size)
    if not (into or out_of):
        raise Fault("neither end of this copy is on a device")
    with lock:
        stream._run([out_of] if out_of else [], [into] if into else [])
        at(target, size)[:] = at(source, size).copy()
        if not out_of:
            uploaded(pinned_view(source, size), size, stream, blocking)
        elif not into:
            downloaded(pinned_view(target, size), size, stream, blocking)
        elif out_of.device_id != into.device_id and os.environ.get("SIMULATED_BAD_PEERS"):
            at(target, size)[size // 2 :] = 0


def uploaded(source, size, stream, blocking):
    """Follows the stream's last operation, a copy. `source` is None unless it is pinned."""
    _counts.add_copy("uploaded", size, source is not None)
    if blocking:
        stream.synchronize()
    else:
        guard_source(source, stream)


def downloaded(target, size, stream, blocking):
    """As `uploaded`. Pinned memory holds garbage until the host has waited for the copy."""
    _counts.add_copy("downloaded", size, target is not None)
    if blocking or target is None:
        stream.synchronize()
    else:
        data = target.copy()
        target.fill(GARBAGE)
        stream._at_end(lambda: np.copyto(target, data))


def guard_source(source, stream):
    """The GPU reads pinned memory by itself, at any time until the host has waited for the copy."""
    if source is not None:
        before, place = source.copy(), _counts.caller()

        def check():
            if not np.array_equal(source, before):
                raise Fault(f"pinned memory was changed or freed while {place} was uploading it")

        stream._at_end(check)
