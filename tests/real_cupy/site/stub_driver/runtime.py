"""CUDA's runtime: devices, streams, events and memory."""

from itertools import count

from cuda_on_host import _counts, _devices

from stub_driver import memory
from stub_driver.bindings import ignore, replace

_CAPACITY = 16 << 30
_VERSION = 13000
_ATTRIBUTES = {
    1: 1024,  # threads in a block
    8: 48 << 10,  # shared memory of a block
    10: 32,  # threads in a warp
    16: 132,  # multiprocessors
    75: 9,  # compute capability
}
_handles = count(16)  # the lowest are the default streams'


def new_handle(*_):
    return next(_handles)


def _wait(*_):
    _counts.add("waits")


def _blocking_copy(*args):
    memory.copy(*args)
    _wait()


def _peer_copy(target, target_device, source, source_device, size, stream=0):
    found = [memory.device_of(memory.on_device, address, size) for address in (target, source)]
    assert found == [target_device, source_device], "a peer copy names the wrong devices"
    memory.copy(target, source, size, 3)


def _register(address, size, flags):
    assert address not in memory.pinned, "this memory is pinned already"
    memory.pinned[address] = size, _devices.current(), None


def _free_from(ranges):
    def free(address):
        del ranges[address]

    return free


def replace_runtime(runtime):
    def describe(address):
        if (device := memory.device_of(memory.on_device, address)) is not None:
            return runtime.PointerAttributes(device, address, 0, runtime.memoryTypeDevice)
        is_pinned = memory.device_of(memory.pinned, address) is not None
        return runtime.PointerAttributes(0, 0, address, runtime.memoryTypeHost if is_pinned else 0)

    groups = {
        "_ensure_context _deviceEnsurePeerAccess eventDestroy eventQuery eventRecord": ignore,
        "streamDestroy streamIsCapturing streamQuery streamWaitEvent": ignore,
        "eventCreate eventCreateWithFlags": new_handle,
        "streamCreate streamCreateWithFlags streamCreateWithPriority": new_handle,
        "deviceSynchronize eventSynchronize streamSynchronize": _wait,
        "driverGetVersion runtimeGetVersion": lambda: _VERSION,
        "_getCUDAMajorVersion": lambda: _VERSION // 1000,
        "getDevice": _devices.current,
        "getDeviceCount": _devices.count,
        "setDevice": _devices.select,
        "deviceCanAccessPeer": lambda device, peer: int(device != peer),
        "deviceGetAttribute": lambda attribute, device: _ATTRIBUTES.get(attribute, 0),
        "deviceGetByPCIBusId": lambda bus: _devices.visible().index(int(bus.split(":")[1], 16)),
        "memGetInfo": lambda: (_CAPACITY, _CAPACITY),
        "malloc": lambda size: memory.allocate(memory.on_device, size),
        "free ipcCloseMemHandle": _free_from(memory.on_device),
        "hostAlloc": lambda size, flags: memory.allocate(memory.pinned, size),
        "hostRegister": _register,
        "freeHost hostUnregister": _free_from(memory.pinned),
        "ipcGetMemHandle": memory.export,
        "ipcOpenMemHandle": memory.open_exported,
        "memcpy": _blocking_copy,
        "memcpyAsync": memory.copy,
        "memcpyPeer memcpyPeerAsync": _peer_copy,
        "memset memsetAsync": memory.fill,
        "pointerGetAttributes": describe,
        "pointerGetMemoryType": lambda address: describe(address).type,
    }
    replace(runtime, {name: function for names, function in groups.items() for name in names.split()})
