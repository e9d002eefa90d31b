"""Prefetched batches onto a GPU. A slot goes to the GPU in one copy, and its arrays are views of that."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import Device, Placement
from gpujobs.devices.gpus import pci_address
from gpujobs.nested import map_leaves
from gpujobs.scheduler.shared_memory import Segment


def _cupy() -> Any:
    return Device(0, is_gpu=True).xp


def _release_with(holder: object, release: Callable[[int], None], pointer: int, *kept: object) -> None:
    """Release on the GPU that is current now, whichever is current when `holder` is collected."""

    def on_own_gpu(device: Any, *_: object) -> None:
        with device:
            release(pointer)

    weakref.finalize(holder, on_own_gpu, _cupy().cuda.Device(), *kept)


class Pinned:
    """A segment whose pages stay in place while this lives, so that the GPU reads them by itself."""

    def __init__(self, segment: Segment) -> None:
        runtime = _cupy().cuda.runtime
        self.segment, self.pointer = segment, segment.array(segment.size, np.uint8).ctypes.data
        runtime.hostRegister(self.pointer, segment.size, 0)
        # The segment is an argument so that it is still mapped when the pages are released.
        _release_with(self, runtime.hostUnregister, self.pointer, segment)


class Opened:
    """Another process's allocation on the GPU, open while this lives."""

    def __init__(self, handle: bytes) -> None:
        runtime = _cupy().cuda.runtime
        self.pointer = runtime.ipcOpenMemHandle(handle)
        _release_with(self, runtime.ipcCloseMemHandle, self.pointer)


class Exporter:
    """In a loader process: keeps a copy of each slot on the GPU."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Pinned, Any, bytes]] = {}
        self._outgrown: list[Any] = []

    def export(self, slot: int, segment: Segment, nbytes: int) -> bytes:
        """Copy a slot to the GPU, and give that copy's IPC handle."""
        cuda = _cupy().cuda
        if slot not in self._copies or self._copies[slot][0].segment is not segment:
            if slot in self._copies:  # it may not be freed while the reader has it open
                self._outgrown.append(self._copies[slot][1])
            # Not from the pool: a handle names a whole allocation.
            memory = cuda.Memory(segment.size)
            self._copies[slot] = Pinned(segment), memory, cuda.runtime.ipcGetMemHandle(memory.ptr)
        pinned, memory, handle = self._copies[slot]
        cuda.runtime.memcpy(memory.ptr, pinned.pointer, nbytes, cuda.runtime.memcpyHostToDevice)
        cuda.runtime.deviceSynchronize()
        return handle


@dataclass(frozen=True)
class Upload:
    """A slot's bytes on their way into `block`, a CuPy array that will be the caller's."""

    block: Any
    done: Any


class GpuUploader:
    """The caller's side: copies slots to the GPU on a stream of its own, beside the caller's kernels."""

    def __init__(self, placement: Placement) -> None:
        self._cupy = _cupy()
        self._device = self._cupy.cuda.Device(_ordinal(placement))
        with self._device:
            self._stream = self._cupy.cuda.Stream(non_blocking=True)

    def open(self, segment: Segment, handle: bytes | None) -> Pinned | Opened:
        with self._device:
            return Pinned(segment) if handle is None else Opened(handle)

    def upload(self, source: Pinned | Opened, nbytes: int) -> Upload:
        cuda = self._cupy.cuda
        with self._device:
            block = self._cupy.empty(nbytes, np.uint8)
            # The pool may hand out memory that kernels in the caller's queue have yet to read.
            self._stream.wait_event(cuda.get_current_stream().record())
            kind = cuda.runtime.memcpyDefault
            cuda.runtime.memcpyAsync(block.data.ptr, source.pointer, nbytes, kind, self._stream.ptr)
            return Upload(block, self._stream.record())

    def synchronize(self) -> None:
        self._stream.synchronize()

    def deliver(self, batch: Any, memory: np.ndarray, upload: Upload) -> Any:
        """`batch`, whose arrays are views of `memory`, with the same arrays on the GPU in their place."""

        def on_gpu(value: Any) -> Any:
            if hasattr(value, "is_cuda"):
                return value.cuda(self._device.id)
            if not isinstance(value, np.ndarray):
                return value
            if value.dtype.kind not in "biufc":
                return value.copy()
            offset = value.ctypes.data - memory.ctypes.data
            if not (value.size and value.dtype.isnative and 0 <= offset < upload.block.size):
                return self._cupy.asarray(value)
            order = "F" if value.flags.fnc else "C"
            return self._cupy.ndarray(value.shape, value.dtype, upload.block.data + offset, order=order)

        upload.done.synchronize()
        with self._device:
            return map_leaves(on_gpu, batch)


def _ordinal(placement: Placement) -> int:
    """CUDA's number for a GPU in this process. Without a mask, it need not be nvidia-smi's."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return int(placement.device.id)
    return int(_cupy().cuda.runtime.deviceGetByPCIBusId(pci_address(placement.gpu)))
