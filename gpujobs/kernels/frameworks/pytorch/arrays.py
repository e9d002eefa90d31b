"""Inference's arrays as PyTorch's tensors on a GPU, which needs no CuPy and no second memory pool."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from gpujobs.kernels.device_arrays import GpuArrays


def _dtype(dtype: Any) -> Any:
    return None if dtype is None else getattr(torch, np.dtype(dtype).name)


class TensorFunctions:
    """Those of NumPy's functions that inference uses, for tensors on one device. All take NumPy's dtypes."""

    clip, concatenate, exp, flip, isfinite = (
        torch.clip,
        torch.concatenate,
        torch.exp,
        torch.flip,
        torch.isfinite,
    )
    isnan, moveaxis, stack, where = torch.isnan, torch.moveaxis, torch.stack, torch.where
    expand_dims, max, repeat, rint = torch.unsqueeze, torch.amax, torch.repeat_interleave, torch.round
    trunc = torch.trunc

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def empty(self, shape: Sequence[int], dtype: Any) -> Any:
        return torch.empty(tuple(shape), dtype=_dtype(dtype), device=self._device)

    def zeros(self, shape: Sequence[int], dtype: Any) -> Any:
        return torch.zeros(tuple(shape), dtype=_dtype(dtype), device=self._device)

    def asarray(self, values: Any, dtype: Any = None) -> Any:
        if torch.is_tensor(values):
            return values.to(dtype=_dtype(dtype))
        host = np.asarray(values, dtype)
        # A copy from pageable memory would wait for all queued work.
        staged = torch.empty(host.shape, dtype=_dtype(host.dtype), pin_memory=self._device.type == "cuda")
        np.copyto(staged.numpy(), host)
        return staged.to(self._device, non_blocking=True)

    def ascontiguousarray(self, tensor: Any) -> Any:
        return tensor.contiguous()

    def take(self, tensor: Any, indices: Any, axis: int) -> Any:
        return tensor.index_select(axis, indices)

    def copy(self, tensor: Any, order: str = "C") -> Any:
        return tensor.clone(memory_format=torch.contiguous_format)

    def result_type(self, values: Any) -> np.dtype[Any]:
        return np.result_type(str(values.dtype).removeprefix("torch.") if torch.is_tensor(values) else values)


class TorchArrays(GpuArrays):
    def __init__(self) -> None:
        self.xp = TensorFunctions("cuda")
        self._up, self._down = torch.cuda.Stream(), torch.cuda.Stream()

    def upload(self, array: np.ndarray) -> Any:
        with self._on(self._up):
            result = self.xp.asarray(array)
        self._up.synchronize()
        return result

    def download(self, array: Any) -> np.ndarray:
        return torch.empty(array.shape, dtype=array.dtype, pin_memory=True).copy_(array).numpy()

    def adopt(self, array: Any) -> Any:
        if torch.is_tensor(array) or not hasattr(array, "__cuda_array_interface__"):
            return self.xp.asarray(array)
        return (
            torch.from_dlpack(array)
            if hasattr(array, "__dlpack__")
            else torch.as_tensor(array, device="cuda")
        )

    def patches(self, values: Any, size: tuple[int, ...]) -> Any:
        for axis, width in enumerate(size):
            values = values.unfold(1 + axis, width, 1)
        return values.moveaxis(0, len(size))

    def mark(self) -> Any:
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    def release(self) -> None:
        torch.cuda.empty_cache()

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        # A stream is no context manager in PyTorch 2.6, and later one that two threads can't be in at once.
        return torch.cuda.stream(stream)

    def _memory(self) -> int:
        return int(torch.cuda.mem_get_info()[1])
