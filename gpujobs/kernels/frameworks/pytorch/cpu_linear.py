"""Large dense layers on AMD processors, through oneDNN.

PyTorch gives float32 matrix products to MKL, which leaves AVX-512 unused there. oneDNN, which already runs
its convolutions, takes about half the time. The choice follows from the processor and the shapes, never from
a timing, so that a run's bits can be repeated.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

LEAST_ROWS = 8
LEAST_PRODUCTS = 1 << 23
"""Below these, the call or the packing of the weights costs what the kernel saves."""


def pays_here() -> bool:
    backends = torch.backends
    able = backends.mkldnn.is_available() and backends.cpu.get_cpu_capability() == "AVX512"
    return able and backends.mkl.is_available() and b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()


def reroute(model: Any) -> None:
    """Change a worker's copy of the model. A layer that the user has changed in any way is left alone."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and "forward" not in vars(module):
            module.forward = partial(_forward, module)


def _forward(layer: Any, input: Any) -> Any:
    weight, bias = layer.weight, layer.bias
    if not _suits(input, weight):
        return F.linear(input, weight, bias)
    output = _Product.apply(input.reshape(-1, weight.shape[1]), weight, bias)
    return output.view(*input.shape[:-1], -1)


def _suits(x: Any, weight: Any) -> bool:
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_nested:
        return False
    rows = x.numel() // max(1, weight.shape[1])
    return bool(
        rows >= LEAST_ROWS
        and rows * weight.numel() >= LEAST_PRODUCTS
        and x.shape[-1] == weight.shape[1]
        and x.dtype == weight.dtype == torch.float32
        and x.layout == weight.layout == torch.strided
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
    )


class _Product(torch.autograd.Function):
    """`x @ weight.T + bias`. Its gradients are such products too, so it can be differentiated twice."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any) -> Any:
        context.save_for_backward(x, weight)
        dense = weight if weight.t().is_contiguous() else weight.contiguous()  # or it takes a slow kernel
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, Any, Any]:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            _Product.apply(gradient, weight.t(), None) if wanted[0] else None,
            _Product.apply(gradient.t(), x.t(), None) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
