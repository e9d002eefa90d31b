"""What inference and training with PyTorch both need."""

import io
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from gpujobs.devices import Device
from gpujobs.errors import DeviceError
from gpujobs.nested import map_leaves
from gpujobs.scheduler.definitions import allow_module_proxies
from gpujobs.scheduler.hub_pickles import reduce_hub

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def check_device(device: Device) -> None:
    if device.is_gpu and not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} can't use the GPUs; install its CUDA build, or use --devices cpu"
        )


def without_data_parallel(model: Any) -> Any:
    while isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def to_array(tensor: Any, dtype: Any = None, copy: bool = False) -> np.ndarray:
    """A tensor's values on the host. Floats that NumPy lacks become float32, and a copy is contiguous."""
    if dtype is None and tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        dtype = torch.float32
    layout = torch.contiguous_format if copy else torch.preserve_format
    plain = tensor.detach().as_subclass(torch.Tensor)
    return plain.to("cpu", dtype, copy=copy, memory_format=layout).resolve_conj().numpy()


def sized(state: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a state dict, without the lazy ones that have no shape yet."""
    tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
    return {name: tensor for name, tensor in tensors.items() if not torch.nn.parameter.is_lazy(tensor)}


def with_arrays(state: Any) -> Any:
    """A copy of a nested state, with NumPy arrays in place of tensors."""
    return map_leaves(lambda value: to_array(value, copy=True) if torch.is_tensor(value) else value, state)


def with_tensors(state: Any) -> Any:
    return map_leaves(lambda value: torch.tensor(value) if isinstance(value, np.ndarray) else value, state)


class _Pickler(cloudpickle.Pickler):
    reductions: Mapping[int, Any]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.reductions:
            return self.reductions[id(value)]
        # A layer with weight or spectral norm has a class of its own, which cloudpickle sends by value.
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        reduction = reduce_hub(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction


def dumps(value: Any, reductions: Mapping[int, Any] | None = None) -> bytes:
    """A pickle for a worker, also of modules that PyTorch itself refuses to pickle.

    `reductions` says, by their ids, how the worker gets some of the objects.
    """
    allow_module_proxies()
    pickler = type("Pickler", (_Pickler,), {"reductions": reductions or {}})
    pickling = SimpleNamespace(__name__=cloudpickle.__name__, Pickler=pickler)
    torch.save(value, buffer := io.BytesIO(), pickle_module=pickling, pickle_protocol=5)
    return buffer.getvalue()


def loads(data: bytes, device: str) -> Any:
    """All tensors arrive on `device`. This runs code, so the bytes must come from `dumps`, never a file."""
    return torch.load(io.BytesIO(data), device, pickle, weights_only=False)


def method_graphs(script: Any) -> list[Any]:
    """Those of a TorchScript module itself, without its parts'."""
    return [script._c._get_method(name).graph for name in script._c._method_names()]


def set_input(graph: Any, node: Any, place: int, value: Any) -> None:
    constant = graph.insertConstant(value)
    constant.node().moveBefore(node)
    node.replaceInput(place, constant)
