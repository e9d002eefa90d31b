import os
import pickle

import numpy as np
from cuda_on_host import _devices, _memory, _streams
from cuda_on_host._devices import CUDARuntimeError

memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice, memcpyDefault = 1, 2, 3, 4
getDeviceCount, getDevice, setDevice = _devices.count, _devices.current, _devices.select
_opened = {}


def runtimeGetVersion():
    return 13000


def deviceGetByPCIBusId(pci_bus_id):
    return _devices.visible().index(int(pci_bus_id.split(":")[1], 16))


def deviceCanAccessPeer(device, peerDevice):
    return int(device != peerDevice)


def deviceSynchronize():
    _streams.await_device(_devices.current())


def memGetInfo():
    return _memory.capacity() - _memory.MemoryPool().total_bytes(), _memory.capacity()


def _copy(dst, src, size, kind, stream, blocking):
    ends = bool(_memory.find(src, size)), bool(_memory.find(dst, size))
    if size and kind not in (memcpyDefault, 2 * ends[0] + ends[1]):
        raise CUDARuntimeError("cudaErrorInvalidValue: the copy's kind doesn't fit its pointers")
    _memory.transfer(dst, src, size, _streams.by_pointer(stream), blocking)


def memcpyAsync(dst, src, size, kind, stream):
    _copy(dst, src, size, kind, stream, blocking=False)


def memcpy(dst, src, size, kind):
    _copy(dst, src, size, kind, 0, blocking=True)


def hostRegister(ptr, size, flags):
    _devices.current()
    if _memory.pinned_view(ptr, 1) is not None:
        raise CUDARuntimeError("cudaErrorHostMemoryAlreadyRegistered")
    _memory.pinned[ptr] = _memory.at(ptr, size)


def hostUnregister(ptr):
    for device in range(_devices.count()):
        _streams.await_device(device)
    del _memory.pinned[ptr]


def ipcGetMemHandle(devPtr):
    memory = _memory.find(devPtr, 1)
    if not isinstance(memory, _memory.Memory) or memory.ptr != devPtr:
        raise _streams.Fault("an IPC handle names a whole allocation, not a view or a block of the pool")
    return pickle.dumps((os.getpid(), _devices.visible()[memory.device_id], memory._owner))


def ipcOpenMemHandle(handle):
    pid, gpu, segment = pickle.loads(handle)
    if pid == os.getpid() or gpu != _devices.visible()[_devices.current()]:
        raise CUDARuntimeError("cudaErrorInvalidContext: the handle is this process's, or another GPU's")
    pointer = segment.array(segment.size, np.uint8).ctypes.data
    _opened[pointer] = _memory.UnownedMemory(pointer, segment.size, segment)
    return pointer


def ipcCloseMemHandle(devPtr):
    if _opened[devPtr].device_id != _devices.current():
        raise CUDARuntimeError("cudaErrorInvalidContext: the handle was opened on another device")
    del _opened[devPtr]
