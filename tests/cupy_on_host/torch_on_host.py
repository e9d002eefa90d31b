"""Passes PyTorch's CPU tensors off as CUDA's, on the default stream of the simulated GPU.

A tensor is on the GPU if its storage carries an allocation of the stand-in for CuPy. The kernels are the
CPU's. What PyTorch computes without returning to Python, as TorchScript does, comes back on the host.
"""

import threading

import torch
from cupy import _devices, _memory, _streams
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = {"copy_", "_foreach_copy_", "__getitem__", "__setitem__", "__set__", "backward", "_parse_to"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type"}
_READ_BACK = {"item", "tolist", "__float__", "__int__", "__bool__", "equal"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _allocation(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None) if tensor.layout == torch.strided else None


def _claim(storage):
    if not hasattr(storage, "allocation"):
        with _streams.default_stream():
            storage.allocation = _memory.PooledMemory(_memory.at(storage.data_ptr(), storage.nbytes()))
    return storage


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _queue(reads, writes):
    reads, writes = ([held for t in tensors if (held := _allocation(t))] for tensors in (reads, writes))
    _streams.default_stream()._run(reads, writes)


def _move(tensor, device, dtype=None, copy=False):
    was_on_gpu = bool(_allocation(tensor))
    to_gpu = was_on_gpu if device is None else device.type == "cuda"
    moved = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != was_on_gpu)
    if moved is not tensor and (to_gpu or was_on_gpu):
        if to_gpu:
            _claim(moved.untyped_storage())
        _queue([tensor], [moved])
        if not to_gpu:
            _streams.default_stream().synchronize()
    return moved


def _device_of(tensor):
    return torch.device("cuda", _allocation(tensor).device_id) if _allocation(tensor) else tensor.device


def _to(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], torch.Tensor):
        return _move(tensor, _device_of(args[0]), args[0].dtype, copy)
    device, dtype, _, layout = torch._C._nn._parse_to(*args, **options)
    moved = _move(tensor, device, dtype, copy)
    return _compute(torch.Tensor.to, (moved,), {"memory_format": layout}) if layout else moved


def _numpy(tensor, **options):
    if _allocation(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return tensor.numpy(**options)


_SPECIAL = {
    "to": _to,
    "cuda": lambda tensor, *_, **__: _move(tensor, torch.device("cuda")),
    "cpu": lambda tensor: _move(tensor, torch.device("cpu")),
    "numpy": _numpy,
    "__array__": lambda tensor, dtype=None: _numpy(tensor).astype(dtype or _numpy(tensor).dtype),
    "device": _device_of,
    "is_cuda": lambda tensor: bool(_allocation(tensor)),
    "is_cpu": lambda tensor: tensor.is_cpu and not _allocation(tensor),
}


def _compute(function, args, options):
    name, inputs, asked = function.__name__, _tensors((args, options)), options.get("device")
    on_gpu = any(map(_allocation, inputs)) if asked is None else torch.device(asked).type == "cuda"
    if not on_gpu:
        return function(*args, **options)
    if asked is not None:
        options = options | {"device": "cpu"}
    elif name not in _MAY_MIX and any(tensor.ndim and not _allocation(tensor) for tensor in inputs):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    result = function(*args, **options)
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        written = _tensors(args[0])
    else:
        written = [tensor for tensor in _tensors(result) if not _allocation(tensor)]
        for tensor in written:
            _claim(tensor.untyped_storage())
    if written or name in _READ_BACK:
        _queue(inputs, written)
    if name in _READ_BACK or not all(map(_allocation, written)):
        _streams.default_stream().synchronize()
    return result


class _OnCard(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _SPECIAL and args and isinstance(args[0], torch.Tensor):
            return _SPECIAL[name](*args, **(kwargs or {}))
        return _compute(function, args, kwargs or {})


def _from_dlpack(array, original=torch.from_dlpack):
    tensor = original(array)
    if hasattr(array, "_memory"):
        tensor.untyped_storage().allocation = array._memory
    return tensor


def _with_mode(start=threading.Thread._bootstrap_inner):
    def bootstrap(thread):
        with _OnCard():  # a mode holds for one thread only
            start(thread)

    return bootstrap


def install():
    cuda = torch.cuda
    cuda.is_available, cuda.device_count = lambda: bool(_devices.visible()), lambda: len(_devices.visible())
    cuda.is_current_stream_capturing, cuda.is_bf16_supported = lambda: False, lambda: True
    cuda.synchronize = lambda device=None: _streams.await_device(_devices.current())
    cuda.manual_seed = torch.default_generator.manual_seed
    torch.from_dlpack = _from_dlpack
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: _claim(storage) if place.startswith("cuda") else None
    )
    threading.Thread._bootstrap_inner = _with_mode()
    _OnCard().__enter__()
