"""Passes PyTorch's CPU tensors off as CUDA's, in the processes that a test starts (not in the test's own).

    def test_it(without_cupy, gpu_counts):   # `simulated_gpus` in place of the first keeps CuPy
        gpujobs.infer(volume, net, [0])
        counts = gpu_counts()                # of all processes, since the last call
        assert counts.uploaded == volume.nbytes and counts.waits < 5, counts

Streams, events and pinned memory follow the rules in `cupy/__init__.py`. It is a `Fault` if two streams touch
one storage in no order (even in different parts), if a tensor is freed under another stream without
`record_stream`, or if pinned memory changes during its upload. A `non_blocking` download holds garbage until
it is waited for. Past SIMULATED_GPU_BYTES comes `torch.cuda.OutOfMemoryError`. `torch_cuda_on_host` has the
rest of `torch.cuda`, `torch_graphs_on_host` its graphs, and `torch_nccl_on_host` PyTorch's NCCL.

A tensor is on the GPU if its storage carries a simulated allocation. The kernels are the CPU's. What PyTorch
computes without returning to Python is not seen: TorchScript's results come back on the host, and a backward
pass is on no stream. `cuda:1` means the current device.
"""

import threading
import weakref

import torch
import torch_cuda_on_host
import torch_nccl_on_host
from cuda_on_host import _memory, _streams
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = {"_foreach_copy_", "__getitem__", "__setitem__", "__set__", "backward", "_parse_to"}
_MAY_MIX |= {"_has_compatible_shallow_copy_type"}
_READ_BACK = {"item", "tolist", "__float__", "__int__", "__index__", "__bool__", "equal", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}
_FROM_DATA = {"tensor", "as_tensor", "asarray"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _allocation(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None) if tensor.layout == torch.strided else None


def _claim(storage):
    if not hasattr(storage, "allocation"):
        try:
            values = _memory.at(storage.data_ptr(), storage.nbytes())
            storage.allocation = _memory.PooledMemory(values, _streams.torch_stream())
        except _memory.OutOfMemoryError as error:
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. {error}") from None
    return storage


def _pin(tensor):
    if _allocation(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    storage = tensor.untyped_storage()
    _memory.pinned[storage.data_ptr()] = _memory.at(storage.data_ptr(), storage.nbytes())
    weakref.finalize(storage, _memory.pinned.pop, storage.data_ptr(), None)
    return tensor


def _is_pinned(tensor):
    return _memory.pinned_view(tensor.data_ptr(), 1) is not None


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _queue(reads, writes):
    reads, writes = ([held for t in tensors if (held := _allocation(t))] for tensors in (reads, writes))
    _streams.torch_stream()._run(reads, writes)


def _crossed(direction, host, non_blocking=False):
    """Follows a queued copy to or from `host`, which goes through a pageable temporary unless it is dense."""
    span = 1 + sum((n - 1) * step for n, step in zip(host.shape, host.stride(), strict=True))
    pinned = _memory.pinned_view(host.data_ptr(), host.nbytes) if span == host.numel() else None
    stream = _streams.torch_stream()
    direction(pinned, host.nbytes, stream, not non_blocking)
    if non_blocking and pinned is not None:
        stream._at_end(lambda: host)  # PyTorch reuses pinned memory only once its copies have ended


def _copied(target, source, non_blocking=False):
    if _allocation(target) or _allocation(source):
        with _streams.lock:
            _queue([source], [target])
            if not _allocation(source):
                _crossed(_memory.uploaded, source, non_blocking)
            elif not _allocation(target):
                _crossed(_memory.downloaded, target, non_blocking)
    return target


def _copy(target, source, non_blocking=False):
    target.copy_(source)
    return _copied(target, source, non_blocking) if isinstance(source, torch.Tensor) else target


def _move(tensor, device, dtype=None, copy=False, non_blocking=False, memory_format=None):
    was_on_gpu = bool(_allocation(tensor))
    to_gpu = was_on_gpu if device is None else torch.device(device).type == "cuda"
    layout = memory_format or torch.preserve_format
    moved = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != was_on_gpu, memory_format=layout)
    if moved is tensor:
        return tensor
    if to_gpu:
        _claim(moved.untyped_storage())
    elif was_on_gpu and non_blocking:
        _pin(moved)
    return _copied(moved, tensor, non_blocking)


def _device_of(tensor):
    return torch.device("cuda", _allocation(tensor).device_id) if _allocation(tensor) else tensor.device


def _to(tensor, *args, copy=False, **options):
    if args and isinstance(args[0], torch.Tensor):
        args = (_device_of(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **options)
    return _move(tensor, device, dtype, copy, non_blocking, layout)


def _record_stream(tensor, stream):
    if not _allocation(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")
    getattr(_allocation(tensor), "_recorded", set()).add(stream._queue)


def _hook(tensor, hook):
    return tensor.register_post_accumulate_grad_hook(_on_card(hook))


def _numpy(tensor, force=False):
    if _allocation(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return _move(tensor, "cpu").numpy(force=force)


_SPECIAL = {
    "to": _to,
    "cuda": lambda tensor, device=None, non_blocking=False: _move(tensor, "cuda", non_blocking=non_blocking),
    "cpu": lambda tensor: _move(tensor, "cpu"),
    "copy_": _copy,
    "pin_memory": lambda tensor: tensor if _is_pinned(tensor) else _pin(_move(tensor, None, copy=True)),
    "is_pinned": _is_pinned,
    "register_post_accumulate_grad_hook": _hook,
    "numpy": _numpy,
    "__array__": lambda tensor, dtype=None: _numpy(tensor).astype(dtype or _numpy(tensor).dtype),
    "device": _device_of,
    "is_cuda": lambda tensor: bool(_allocation(tensor)),
    "is_cpu": lambda tensor: tensor.is_cpu and not _allocation(tensor),
}


def _from_data(function, data, *args, device, **options):
    if isinstance(data, torch.Tensor):
        return _move(data, device, options.get("dtype"), copy=function is torch.tensor)
    if hasattr(data, "__cuda_array_interface__"):
        values, memory = _memory.shared(data)
        tensor = torch.from_numpy(values)
        tensor.untyped_storage().allocation = memory
        return tensor
    host = function(data, *args, **options)
    return _move(host.detach(), device).requires_grad_(host.requires_grad)


def _on_gpu(function, args, options, inputs):
    name, on_host = (
        function.__name__,
        [tensor for tensor in inputs if tensor.ndim and not _allocation(tensor)],
    )
    indices = _tensors(args[1]) if name in ("__getitem__", "__setitem__") else []
    if options.get("device") is not None:
        options = options | {"device": "cpu"}
    elif (on_host and name not in _MAY_MIX) or (any(map(_allocation, indices)) and not _allocation(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    try:
        result = function(*args, **options)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.") from None
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        written = _tensors(args[0])
    else:
        written = [tensor for tensor in _tensors(result) if not _allocation(tensor)]
        for tensor in written:
            _claim(tensor.untyped_storage())
        written += _tensors(options.get("out"))
    if written or name in _READ_BACK:
        _queue(inputs, written)
    if name in ("__getitem__", "__setitem__", "_foreach_copy_"):
        for tensor in on_host:
            _crossed(_memory.downloaded if any(tensor is w for w in written) else _memory.uploaded, tensor)
    if name in _READ_BACK:
        _memory.downloaded(None, inputs[0].nbytes if name == "tolist" else 0, _streams.torch_stream(), True)
    elif name in _SIZED_BY_VALUES or (name == "__getitem__" and any(i.dtype == torch.bool for i in indices)):
        _streams.torch_stream().synchronize()
    return result


def _compute(function, args, options):
    inputs, asked = _tensors((args, options)), options.get("device")
    if options.get("pin_memory"):
        return _pin(_compute(function, args, options | {"pin_memory": False}))
    if asked is not None and function.__name__ in _FROM_DATA and torch.device(asked).type != "meta":
        return _from_data(function, *args, **options)
    if any(map(_allocation, inputs)) if asked is None else torch.device(asked).type == "cuda":
        return _on_gpu(function, args, options, inputs)
    return function(*args, **options)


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


def _grouped(lists, with_indices=False, original=torch._C._group_tensors_by_device_and_dtype):
    """Optimizers and clipping move their scalars to the devices that this names."""
    return {
        (group[0][0][0].device, dtype): group for (_, dtype), group in original(lists, with_indices).items()
    }


def _on_card(function):
    """The mode holds for one thread only, and not inside the calls that it handles."""

    def wrapped(*args):
        with _OnCard():
            return function(*args)

    return wrapped


def install():
    torch_cuda_on_host.install()
    torch_nccl_on_host.install()
    torch._C._group_tensors_by_device_and_dtype = _grouped
    torch.from_dlpack, torch.Tensor.record_stream = _from_dlpack, _record_stream
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: _claim(storage) if place.startswith("cuda") else None
    )
    threading.Thread._bootstrap_inner = _on_card(threading.Thread._bootstrap_inner)
    _OnCard().__enter__()
