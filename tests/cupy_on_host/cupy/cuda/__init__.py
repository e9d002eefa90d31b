from cuda_on_host._memory import Memory, MemoryPointer, UnownedMemory, alloc_pinned_memory
from cuda_on_host._streams import Event, Stream, get_current_stream

from cupy._array import Device
from cupy.cuda import memory, runtime

__all__ = [
    "Device",
    "Event",
    "Memory",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "alloc_pinned_memory",
    "get_current_stream",
    "memory",
    "runtime",
]
