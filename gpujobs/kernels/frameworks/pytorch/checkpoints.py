"""Reads what `torch.save` wrote, always with `weights_only`, and loads its weights into a network."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks.pytorch import common, digests
from gpujobs.kernels.frameworks.weight_sets import Slot, choose_weights
from gpujobs.log.checkpoint import PartialWeights, other_base
from gpujobs.nested import leaves

_COUNTERS = ("num_batches_tracked", "n_averaged")
_UNKNOWN = re.compile(r"GLOBAL (\S+) was not an allowed")
_FILLED = re.compile(r"Can only (SETITEM|extend|append).* but got <class '[\w.]+\.<(\S+)>'>")


class _Unopened:
    """Stands in for a class or function that the file names. That is neither imported nor called."""

    args: Any
    state: Any = None

    def __new__(cls, *args: Any) -> Any:
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_weights(path: Path, file: BinaryIO | None = None) -> Mapping[str, Any]:
    """With `file`, the path only names it."""
    if path.suffix.lower() == ".safetensors":
        safetensors = require("safetensors.torch", "torch", f"reading {path.name}")
        return safetensors.load(file.read()) if file else safetensors.load_file(path)
    with warnings.catch_warnings(action="ignore"):  # PyTorch's, about any protocol but its own
        saved = _load(path, file)
    if not _is_module(saved):
        saved = _opened(saved, {})
    if isinstance(saved, _Unopened):
        raise InputError(f"{path} holds more than weights: a {type(saved).__name__}; save its state_dict()")
    if not isinstance(saved, Mapping | list | tuple):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a state dict")
    entries = saved.items() if isinstance(saved, Mapping) else enumerate(saved)
    return {str(name): value for name, value in entries}


def _load(path: Path, file: BinaryIO | None) -> Any:
    """Each refusal by PyTorch names one more thing that needs a stand-in."""
    stand_ins: dict[str, Any] = {}
    while True:
        mapped = bool(stand_ins) and not file and zipfile.is_zipfile(path)  # or tensors are read each time
        if file:
            file.seek(0)
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(file or path, map_location="cpu", weights_only=True, mmap=mapped)
        except RuntimeError as error:
            if "TorchScript" not in str(error):
                raise
            raise InputError(f"{path} is TorchScript, with its network in it; give it as the model") from None
        except pickle.UnpicklingError as error:
            text = str(error.__context__ or error)
        if unknown := _UNKNOWN.search(text):
            name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
            if name not in stand_ins:
                kind = type(f"<{name}>", (_Unopened,), {})
                stand_ins[name] = torch.Tensor if name.endswith(".MetaTensor") else kind
                continue
        elif filled := _FILLED.search(text):  # PyTorch fills only plain dicts and lists
            empty = OrderedDict if filled[1] == "SETITEM" else list
            stand_ins[filled[2]] = type("Container", (), {"__new__": lambda *_, empty=empty: empty()})
            continue
        elif "Unsupported operand" in text and zipfile.is_zipfile(file or path):
            raise InputError(
                f"{path} has a pickle_protocol that PyTorch reads only by running the file's code; "
                "save it without that argument, or if you trust it, give "
                "Model(weights=torch.load(..., weights_only=False))"
            )
        raise InputError(
            f"{path} holds more than weights, or is damaged ({text.strip().splitlines()[0][:200]}); "
            "save the net's state_dict()"
        )


def _opened(value: Any, seen: dict[int, Any], attributes: bool = True) -> Any:
    """With NumPy's values rebuilt, and with any object as a dict, since it may hold a set of weights."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not (isinstance(value, dict | _Unopened) or type(value) in (list, tuple)):
        return value
    if id(value) in seen:
        return seen[id(value)]
    seen[id(value)] = None  # which ends a cycle
    opened: Any
    if isinstance(value, dict):
        # A layer's extra state goes back to the layer, for which a dict is no stand-in.
        opened = {
            name: _opened(part, seen, attributes and not str(name).endswith("_extra_state"))
            for name, part in value.items()
        }
    elif not isinstance(value, _Unopened):
        opened = type(value)([_opened(part, seen, attributes) for part in value])
    elif attributes and isinstance(value.state, dict):
        opened = _state_of(value) if _is_module(value) else _opened(value.state, seen)
    else:
        opened = _from_numpy(value)
    seen[id(value)] = opened
    return opened


def _from_numpy(value: _Unopened) -> Any:
    """An array or scalar from its bytes. NumPy's own unpickling would also make objects."""
    with suppress(AttributeError, IndexError, TypeError, ValueError):
        if (name := type(value).__name__).endswith("multiarray.scalar>"):
            shape, (dtype, data), fortran = None, value.args, False
        elif name.endswith("multiarray._reconstruct>"):
            _, shape, dtype, fortran, data = value.state
        else:
            return value
        values = np.frombuffer(data, np.dtype(dtype.args[0]).newbyteorder(dtype.state[1]))
        values = values.astype(values.dtype.newbyteorder("="))
        return values[0] if shape is None else values.reshape(shape, order="F" if fortran else "C")
    return value


def _is_module(value: Any) -> bool:
    return isinstance(value, _Unopened) and isinstance(value.state, dict) and "_modules" in value.state


def _state_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """The tensors of a pickled module."""
    if not _is_module(module):
        return {}
    state = module.state
    own, skipped = state["_parameters"] | state["_buffers"], state.get("_non_persistent_buffers_set", ())
    kept = {name: value for name, value in own.items() if torch.is_tensor(value) and name not in skipped}
    found = {prefix + name: value.detach() for name, value in kept.items()}
    for name, part in state["_modules"].items():
        found |= _state_of(part, f"{prefix}{name}.")
    return found


def completed(net: Any, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the network's own frozen weights where a checkpoint has left them out, if they are the same."""
    if not isinstance(saved, PartialWeights):
        return saved
    net = common.without_data_parallel(net)
    if difference := other_base(saved.base, digests.of_weights(net, saved.base)):
        raise InputError(
            f"the checkpoint holds only the weights that were trained, and this model has other frozen ones "
            f"({difference}); build it as it was before training, or train with save_frozen=True"
        )
    return {key: value for key, value in net.state_dict().items() if key in saved.base} | saved


def load_weights(net: Any, saved: Mapping[str, Any], key: str | None) -> list[str]:
    """Returns notes for the user."""
    state, notes = net.state_dict(), list[str]()
    parameters = {name for name, _ in net.named_parameters()}
    sized, sharing = common.sized(state), defaultdict(list)
    for name in state:
        tensor: Any = sized.get(name)
        has_memory = tensor is not None and tensor.layout == torch.strided and tensor.numel()
        sharing[(tensor.data_ptr(), tensor.shape, tensor.stride()) if has_memory else name].append(name)
    slots = [
        Slot(
            names,
            tuple(sized[names[0]].shape) if names[0] in sized else None,
            not names[0].endswith(_COUNTERS),
            not parameters.isdisjoint(names),
        )
        for names in sharing.values()
    ]
    chosen = choose_weights(slots, completed(net, saved), key, notes)
    for name, value in chosen.items():
        if unopened := [part for part in leaves(value) if isinstance(part, _Unopened)]:
            kind = type(unopened[0]).__name__
            raise InputError(f"the weights' entry {name} holds a {kind}; save it as tensors or plain values")
    state.update(common.with_tensors(chosen))  # it keeps its metadata, which quantised layers need
    net.load_state_dict(state)
    return notes
