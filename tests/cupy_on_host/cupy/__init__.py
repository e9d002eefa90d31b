"""A strict stand-in for CuPy over host memory, which the `simulated_gpus` fixture puts in CuPy's place.

It refuses host arrays beside device arrays, implicit conversion, arrays and streams of another device,
accesses from two streams that nothing orders, and reuse of memory that a copy or kernel may still need.
Fresh memory holds NaN. It runs no CUDA: the arithmetic is NumPy's.

    SIMULATED_GPUS        how many GPUs there are
    SIMULATED_GPU_BYTES   each GPU's memory, per process
    SIMULATED_BAD_PEERS    if set, copies and NCCL transfers between GPUs lose data
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda_on_host import _devices as _devices
from cuda_on_host import _memory, _streams

from cupy import _array
from cupy import cuda as cuda
from cupy._array import array, ndarray

__version__ = "14.0.0+simulated"

_FROM_NOTHING = {"zeros", "ones", "full", "arange", "linspace", "eye", "indices"}
_ON_HOST = {"result_type", "issubdtype", "can_cast", "promote_types", "broadcast_shapes", "isscalar"}
_generator = np.random.RandomState()

random = SimpleNamespace(
    seed=lambda seed=None: _generator.seed(None if seed is None else divmod(int(seed), 1 << 32)),
    random=lambda size=None: array(_generator.random_sample(size)),
)
get_default_memory_pool = _memory.MemoryPool


def _as_strided(x, shape=None, strides=None):
    return _array.adopt(np.lib.stride_tricks.as_strided(x._values, shape, strides), x._memory)


lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(prototype, dtype=None, order="K", subok=None, shape=None):
    return empty(prototype.shape if shape is None else shape, dtype or prototype.dtype)


def asarray(a, dtype=None, order=None, *, blocking=False):
    if hasattr(a, "__cuda_array_interface__") and not isinstance(a, ndarray):
        a = _array.adopt(*_memory.shared(a))
    return array(a, dtype, copy=False, order=order, blocking=blocking)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(stream, order, out, blocking) if isinstance(a, ndarray) else np.asarray(a)


def from_dlpack(array):
    """Takes the tensors that `torch_on_host` passes off as CUDA's."""
    if not getattr(array, "is_cuda", False):
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    values = np.from_dlpack(array)
    low, high = np.lib.array_utils.byte_bounds(values)
    cuda.get_current_stream().wait_event(_streams.torch_stream().record())
    return _array.adopt(values, _memory.UnownedMemory(low, high - low, array))


def _on_device_arrays(function, *args, **options):
    found = []
    _array._unwrap([args, list(options.values())], found)
    if not (found or isinstance(function, np.ufunc) or function.__name__ in _FROM_NOTHING):
        raise TypeError(f"cupy.{function.__name__} needs a device array")
    return _array.call(function, *args, **options)


def __getattr__(name):
    """Whatever else NumPy has. A test of its own checks that CuPy has each name that the package uses."""
    value = getattr(np, "" if name.startswith("_") else name, AttributeError)
    if value is AttributeError or isinstance(value, type(np)):
        raise AttributeError(f"the stand-in for CuPy has no {name!r}")
    if isinstance(value, type) or not callable(value) or name in _ON_HOST:
        return value
    return partial(_on_device_arrays, value)
