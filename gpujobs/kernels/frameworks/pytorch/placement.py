"""Moves all of a network to a device. `Module.to` moves only its parameters and buffers.

Tensors are changed in place, so whatever refers to one still does. Only a worker's own copy is changed.
"""

import gc
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from gpujobs.kernels.frameworks.pytorch.common import method_graphs, set_input

_NO_PART = (type, ModuleType, logging.Logger, torch.optim.Optimizer, torch.utils.data.Dataset, torch.fx.Graph)
"""What a network may refer to, without computing with its tensors."""


def tensors_of(net: Any) -> list[Any]:
    """Those in its attributes at any depth, in closures, and among TorchScript's constants."""
    seen, waiting = {}, [net]
    while waiting:
        if id(value := waiting.pop()) in seen or issubclass(kind := type(value), _NO_PART):
            continue
        seen[id(value)] = value
        if kind is FunctionType:  # its globals would lead to the whole program
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif issubclass(kind, torch.jit.ScriptModule):
            waiting += _script_values(value)
        elif not issubclass(kind, torch.Tensor):
            waiting += gc.get_referents(value)
    tensors = [value for value in seen.values() if issubclass(type(value), torch.Tensor)]
    return [tensor for tensor in tensors if not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor))]


def move(tensors: Iterable[Any], device: str) -> None:
    """Views of one storage stay views of one, so that loading weights into one changes them all."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.device.type != torch.device(device).type:
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            groups[(plain and tensor.untyped_storage().data_ptr()) or id(tensor)].append(tensor)
    for first, *others in groups.values():
        if not others:
            first.data = first.data.to(device)
            continue
        whole = (
            torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage()).to(device)
        )
        for view in (first, *others):
            view.data = whole.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


def set_script_devices(net: Any, device: str) -> bool:
    """Replace the devices that tracing has written into TorchScript's calls. Returns whether any differed."""
    changed = False
    for graph in _graphs(net):
        for constant in graph.findAllNodes("prim::Constant"):
            value = constant.output()
            if value.type().kind() != "DeviceObjType" or value.toIValue() == torch.device(device):
                continue
            for use in value.uses():  # one in a comparison keeps its meaning
                if _argument_name(use) == "device":
                    set_input(graph, use.user, use.offset, torch.device(device))
                    changed = True
    return changed


def _argument_name(use: Any) -> str | None:
    if not use.user.kind().startswith("aten::"):
        return None
    return torch._C.parse_schema(use.user.schema()).arguments[use.offset].name


def _graphs(net: Any) -> Iterator[Any]:
    for module in net.modules():
        if isinstance(module, torch.jit.ScriptModule):
            yield from method_graphs(module)


def _script_values(script: Any) -> Iterator[Any]:
    """TorchScript keeps its attributes outside Python, and lists only those that its code reads."""
    yield from (*script.parameters(), *script.buffers())
    for graph in _graphs(script):
        for name in {node.s("name") for node in graph.findAllNodes("prim::GetAttr")}:
            yield from (each._c.getattr(name) for each in script.modules() if each._c.hasattr(name))
        for node in graph.findAllNodes("prim::Constant"):
            if "Tensor" in node.output().type().annotation_str:
                value = node.output().toIValue()
                # Tracing turns Python's numbers into such tensors. Sizes are computed from them, on the host.
                if not (torch.is_tensor(value) and value.ndim == 0 and value.element_size() == 8):
                    yield value
