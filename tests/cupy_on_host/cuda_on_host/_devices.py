"""Which GPUs this process sees, and which is each thread's current one."""

import os
import threading
from functools import cache

import pynvml

_thread = threading.local()


class CUDARuntimeError(RuntimeError):
    pass


@cache
def visible():
    """NVML's number of each GPU, in CUDA's order. Like CUDA, it reads the mask only once."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:  # the two orders need not agree, so here they don't
        return list(reversed(range(pynvml.nvmlDeviceGetCount())))
    return [pynvml.nvmlDeviceGetHandleByUUID(word) for word in mask.split(",") if word]


def count():
    if not visible():
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return len(visible())


def current():
    count()
    return getattr(_thread, "device", 0)


def select(device):
    if not 0 <= device < count():
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    _thread.device = device
