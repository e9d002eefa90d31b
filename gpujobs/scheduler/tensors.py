"""How PyTorch tensors and CuPy arrays are pickled: as NumPy arrays, which travel without extra copies.

What was on a GPU arrives on the receiver's current GPU, whatever its number was for the sender. Where no
GPU can be used, it arrives as a CPU tensor or a NumPy array. `gpu_results` limits that for the caller.

Stored results name this module, `_tensor` and `_cupy_array`, and stored fingerprints cover the bytecode of
those two. So none of them may be moved, renamed or edited; add a new function instead.
"""

import sys
from collections.abc import Callable
from typing import Any

from gpujobs.scheduler.hub_pickles import reduce_hub


def reduce_tensor(value: Any, wrap: Callable[[Any], Any] = lambda array: array) -> Any:
    """A pickle reduction, or `NotImplemented`. `wrap` may replace the NumPy array that holds the data."""
    kind = type(value)
    if kind.__name__ == "Tensor" and kind.__module__ == "torch" and _is_dense(value):
        torch = sys.modules["torch"]
        host = value.detach().cpu().resolve_conj().resolve_neg()
        # As integers of the same width, because NumPy lacks bfloat16 and the 8-bit floats.
        if host.is_floating_point():
            host = host.view(getattr(torch, f"int{8 * host.element_size()}"))
        try:
            array = host.numpy()
        except (TypeError, RuntimeError):  # an exotic dtype, which PyTorch's own pickling knows
            return NotImplemented
        return _tensor, (wrap(array), value.dtype, value.is_cuda, value.requires_grad)
    if kind.__name__ == "ndarray" and kind.__module__ == "cupy":
        return _cupy_array, (wrap(value.get(order="A")),)
    return NotImplemented


def reduce_to_send(value: Any) -> Any:
    """As `reduce_tensor`. Chainer's record of a link's GPU is sent as an array too, to follow the others."""
    if type(value).__name__ == "GpuDevice" and type(value).__module__ == "chainer.backends.cuda":
        return sys.modules["chainer"].backend.get_device_from_array, (value.xp.empty(0),)
    reduction = reduce_tensor(value)
    return reduce_hub(value) if reduction is NotImplemented else reduction


def _is_dense(tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or vars(tensor)
    return tensor.layout is sys.modules["torch"].strided and (tensor.is_cpu or tensor.is_cuda) and not special


def _tensor(array: Any, dtype: Any, on_gpu: bool, requires_grad: bool) -> Any:
    import torch

    tensor = torch.from_numpy(array).view(dtype)
    if on_gpu and torch.cuda.is_available():
        tensor = tensor.cuda()
    elif not array.flags.owndata and array.nbytes < 1 << 16:
        tensor = tensor.clone()  # into storage of its own, which can be resized
    return tensor.requires_grad_(requires_grad)


def _cupy_array(array: Any) -> Any:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return array
    return cupy.asarray(array)
