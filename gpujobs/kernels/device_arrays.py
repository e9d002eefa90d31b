"""Where a worker's arrays live. All inference logic is written once, against this and its `xp`."""

from typing import Any

import numpy as np

from gpujobs.devices import Device
from gpujobs.devices.limits import memory_limit, usable_cores
from gpujobs.errors import DeviceError

HOST_BUDGET = 1 << 30


class HostArrays:
    """NumPy arrays, which need no moving."""

    xp: Any = np
    is_gpu = False

    def upload(self, array: np.ndarray) -> Any:
        """The values on the device, ready for any thread. The caller must not write to them."""
        return array

    def download(self, array: Any) -> np.ndarray:
        """The values on the host. Work that another thread queued on them must have been waited for."""
        return array

    def to_host(self, array: Any) -> np.ndarray:
        """As `download`, for what this thread has just computed."""
        return array.get() if self.is_gpu else array

    def wait(self) -> None:
        """Wait for the work that this thread has queued."""

    def release(self) -> None:
        """Free cached memory, after running out of it."""

    def budget(self) -> int:
        """The bytes that one unit may use. Plans follow from this, so it ignores the momentary load."""
        return min(HOST_BUDGET, memory_limit() // (2 * usable_cores()))


class GpuArrays(HostArrays):
    """CuPy arrays. Copies go through pinned memory on streams of their own, to overlap the model."""

    is_gpu = True

    def __init__(self, device: Device) -> None:
        self.xp = device.xp
        try:
            self.xp.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise DeviceError(
                f"CuPy can't use the GPUs ({error}); install the extra that fits the driver, cuda12 or cuda13"
            ) from None
        # All threads share two streams, since the pool keeps a freed block for the stream that made it.
        self._up, self._down = (self.xp.cuda.Stream(non_blocking=True) for _ in range(2))

    def upload(self, array: np.ndarray) -> Any:
        pinned = self._pinned(array.shape, array.dtype.newbyteorder("="))
        np.copyto(pinned, array)
        with self._up as stream:
            result = self.xp.empty(pinned.shape, pinned.dtype)
            result.set(pinned, stream=stream)
        stream.synchronize()
        return result

    def download(self, array: Any) -> np.ndarray:
        pinned = self._pinned(array.shape, array.dtype)
        with self._down as stream:
            array.get(stream=stream, out=pinned)
        stream.synchronize()
        return pinned

    def wait(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def budget(self) -> int:
        # A quarter leaves room for the blocks before and after, and for a second worker on the GPU.
        return int(self.xp.cuda.runtime.memGetInfo()[1]) // 4

    def _pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        count = int(np.prod(shape))
        memory = self.xp.cuda.alloc_pinned_memory(max(1, count * dtype.itemsize))  # from CuPy's pool
        return np.frombuffer(memory, dtype, count).reshape(shape)
