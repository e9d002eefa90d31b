"""Where a worker's arrays live. All inference logic is written once, against this and its `xp`.

That logic keeps to what NumPy, CuPy and PyTorch share: operators and indexing, and otherwise the functions of
`xp` in place of an array's methods. `frameworks/pytorch/arrays.py` lists those functions.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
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
        """The values on the device, ready for any thread. The caller must not write to them.

        It must keep them until the work on them has ended, since the next upload may get their memory.
        """
        return np.ascontiguousarray(array)  # which also reads the pages of a mapped file

    def download(self, array: Any) -> np.ndarray:
        """The values on the host, once the work that this thread has queued is done."""
        return array

    def adopt(self, array: Any) -> Any:
        """An array of any library as one of `xp`."""
        return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)

    def patches(self, values: Any, size: tuple[int, ...]) -> Any:
        """Every patch of `(C, *shape)` values, as a view `(*corners, C, *size)`."""
        corners = [length - width + 1 for length, width in zip(values.shape[1:], size, strict=True)]
        shape, strides = (*corners, len(values), *size), values.strides[1:] + values.strides
        return self.xp.lib.stride_tricks.as_strided(values, shape, strides)

    def mark(self) -> Any:
        """Stands for the work that this thread has queued so far."""

    def wait(self, mark: Any) -> None:
        """Any thread may wait for the work before a mark."""

    @contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        """Wait for a mark. What this thread then queues runs beside the model, not behind it."""
        yield

    def release(self) -> None:
        """Free cached memory, after running out of it."""

    def budget(self) -> int:
        """The bytes that one unit may use. Plans follow from this, so it ignores the momentary load."""
        return min(HOST_BUDGET, memory_limit() // (2 * usable_cores()))

    def seam_budget(self) -> int:
        """Likewise, the bytes of sums that may wait on this device. All CPU workers share one host."""
        return memory_limit() // 2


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
        with self._on(self._up):
            result = self.xp.empty(pinned.shape, pinned.dtype)
            result.set(pinned, stream=self._up)
        self._up.synchronize()
        return result

    def download(self, array: Any) -> np.ndarray:
        return array.get(out=self._pinned(array.shape, array.dtype))

    def adopt(self, array: Any) -> Any:
        # CuPy and PyTorch both work on the default stream here, so DLPack shares memory without a wait.
        return self.xp.from_dlpack(array) if getattr(array, "is_cuda", False) else self.xp.asarray(array)

    def mark(self) -> Any:
        event = self.xp.cuda.Event(block=True, disable_timing=True)
        event.record()
        return event

    def wait(self, mark: Any) -> None:
        mark.synchronize()

    @contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        self.wait(mark)
        with self._on(self._down):
            yield

    def release(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def budget(self) -> int:
        # A quarter leaves room for the seams, the blocks before and after, and a second worker on the GPU.
        return self._memory() // 4

    def seam_budget(self) -> int:
        return self._memory() // 3

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        return stream

    def _memory(self) -> int:
        return int(self.xp.cuda.runtime.memGetInfo()[1])

    def _pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        count = int(np.prod(shape))
        memory = self.xp.cuda.alloc_pinned_memory(max(1, count * dtype.itemsize))  # from CuPy's pool
        return np.frombuffer(memory, dtype, count).reshape(shape)
