"""The few CuPy calls that prefetching makes, over host memory.

An asynchronous copy happens as late as CUDA allows, at a synchronisation, so a slot reused too soon shows.
"""

import ctypes
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from gpujobs.scheduler.shared import Segment

pinned, opened, allocations, queued = set(), {}, {}, []


class Memory:
    def __init__(self, size):
        segment = Segment(size)
        self.ptr = segment.array(size, "u1").ctypes.data
        allocations[self.ptr] = segment


class Pointer:
    def __init__(self, buffer):
        self.buffer, self.ptr = buffer, buffer.ctypes.data

    def __add__(self, offset):
        return Pointer(self.buffer[offset:])


class ndarray:
    def __init__(self, shape, dtype, memptr, order="C"):
        self._values = np.ndarray(shape, dtype, memptr.buffer, order=order)
        self.data, self.size = memptr, self._values.size

    def get(self):
        return self._values.copy()


def empty(size, dtype):
    return ndarray(size, dtype, Pointer(np.empty(size, "u1")))


class Device(nullcontext):
    def __init__(self, id):
        super().__init__()
        self.id = id


class Stream:
    """It serves as its own events too."""

    ptr = 1

    def __init__(self, non_blocking=False):
        pass

    def wait_event(self, event):
        pass

    def record(self):
        return self

    def synchronize(self):
        while queued:
            memcpy(*queued.pop(0))


def memcpy(target, source, size, kind):
    assert source in pinned or source in opened
    ctypes.memmove(target, source, size)


def open_handle(handle):
    segment = pickle.loads(handle)
    pointer = segment.array(segment.size, "u1").ctypes.data
    opened[pointer] = segment
    return pointer


runtime = SimpleNamespace(
    hostRegister=lambda pointer, size, flags: pinned.add(pointer),
    hostUnregister=pinned.remove,
    ipcGetMemHandle=lambda pointer: pickle.dumps(allocations[pointer]),
    ipcOpenMemHandle=open_handle,
    ipcCloseMemHandle=opened.pop,
    memcpy=memcpy,
    memcpyAsync=lambda *arguments: queued.append(arguments[:4]),
    memcpyDefault=4,
    memcpyHostToDevice=1,
    deviceSynchronize=Stream().synchronize,
)
cuda = SimpleNamespace(
    Memory=Memory, Device=Device, Stream=Stream, get_current_stream=Stream, runtime=runtime
)
