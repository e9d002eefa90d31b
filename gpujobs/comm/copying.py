"""Copying an array to another device."""

import os
from typing import Any

import numpy as np

from gpujobs.comm import arrays
from gpujobs.devices import Device, parse_entries, place
from gpujobs.errors import DeviceError, InputError

_found: set[tuple[int | str, str | None]] = set()
"""GPUs that are known to exist under a mask. Asking the driver takes longer than most copies."""


def copy(array: Any, device: int | str) -> Any:
    """A copy of `array` on `device`: a GPU's number, `"cpu"` or a worker's `Device`.

    A tensor stays a tensor. Anything else becomes a CuPy array on a GPU and a NumPy array on the CPU.
    Between two GPUs the copy is peer to peer where they allow it.
    """
    if (spec := arrays.describe(array)) is None and not isinstance(array, np.ndarray):
        raise InputError(f"copy takes a NumPy or CuPy array or a tensor, not a {type(array).__name__}")
    gpu = _gpu_number(device)
    if spec and spec.library == "torch":  # which turns peer access on by itself
        return array.detach().to("cpu" if gpu is None else f"cuda:{gpu}", copy=True)
    if gpu is None:
        return array.get() if spec and spec.on_gpu else np.array(array)
    return _to_gpu(Device(gpu, is_gpu=True).xp, array, gpu)


def _gpu_number(device: int | str) -> int | None:
    """None for the CPU, which also stands in where no GPU is visible."""
    if isinstance(device, Device):
        return 0 if device.is_gpu else None
    entry, *more = parse_entries(device.removeprefix("cuda:") if isinstance(device, str) else device)
    if more:
        raise DeviceError(f"copy takes one device, not {device!r}")
    if (asked := (entry, os.environ.get("CUDA_VISIBLE_DEVICES"))) not in _found:
        if not place(entry)[0].device.is_gpu:
            return None
        _found.add(asked)
    return int(entry)


def _to_gpu(cupy: Any, array: Any, gpu: int) -> Any:
    if isinstance(array, np.ndarray):
        with cupy.cuda.Device(gpu):
            return cupy.array(array)
    with array.device:
        source = cupy.ascontiguousarray(array)
        array.device.synchronize()  # the other GPU's stream knows nothing of the work queued here
    with cupy.cuda.Device(gpu) as target:
        result = cupy.empty(array.shape, array.dtype)
        target.synchronize()  # the copy runs on the default stream, and the block may be in use on another
        result.data.copy_from_device(source.data, source.nbytes)  # turns peer access on if it can
        target.synchronize()
    return result
