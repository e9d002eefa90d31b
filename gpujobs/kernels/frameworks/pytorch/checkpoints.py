"""Reads what `torch.save` wrote, always with `weights_only`, and loads its weights into a network."""

import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks.pytorch import common
from gpujobs.kernels.frameworks.weight_sets import Slot, choose_weights
from gpujobs.nested import leaves

_COUNTERS = ("num_batches_tracked", "n_averaged")
_UNKNOWN = re.compile(r"GLOBAL (\S+) was not an allowed")
_FILLED = re.compile(r"Can only (SETITEM|extend|append).* but got <class '[\w.]+\.<(\S+)>'>")


class _Unopened:
    """Stands in for a class or function that the file names. That is neither imported nor called."""

    state: Any = None

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_weights(path: Path) -> Mapping[str, Any]:
    if path.suffix.lower() == ".safetensors":
        return require("safetensors.torch", "torch", f"reading {path.name}").load_file(path)
    saved = _load(path)
    if isinstance(saved, _Unopened):
        raise InputError(f"{path} holds more than weights: a {type(saved).__name__}; save its state_dict()")
    if not isinstance(saved, Mapping | list | tuple):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a state dict")
    entries = saved if isinstance(saved, Mapping) else dict(enumerate(saved))
    # A whole module beside a state dict, such as its moving average, is a second set.
    return {str(name): _state_of(value) or value for name, value in entries.items()}


def _load(path: Path) -> Any:
    """Each refusal by PyTorch names one more thing that needs a stand-in."""
    stand_ins: dict[str, Any] = {}
    while True:
        mapped = bool(stand_ins) and zipfile.is_zipfile(path)  # so that the tensors aren't read each time
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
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
        raise InputError(
            f"{path} holds more than weights, or is damaged ({text.strip().splitlines()[0][:200]}); "
            "save the net's state_dict()"
        )


def _state_of(module: Any, prefix: str = "") -> dict[str, Any]:
    """The tensors of a pickled module; none for any other value."""
    state = module.state if isinstance(module, _Unopened) else None
    if not isinstance(state, dict) or "_modules" not in state:
        return {}
    own, skipped = state["_parameters"] | state["_buffers"], state.get("_non_persistent_buffers_set", ())
    found = {prefix + name: value for name, value in own.items() if value is not None and name not in skipped}
    for name, part in state["_modules"].items():
        found |= _state_of(part, f"{prefix}{name}.")
    return found


def load_weights(net: Any, saved: Mapping[str, Any], key: str | None) -> None:
    state = net.state_dict()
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
        )
        for names in sharing.values()
    ]
    chosen = choose_weights(slots, saved, key)
    for name, value in chosen.items():
        if unopened := [part for part in leaves(value) if isinstance(part, _Unopened)]:
            kind = type(unopened[0]).__name__
            raise InputError(f"the weights' entry {name} holds a {kind}; save it as tensors or plain values")
    state.update(common.with_tensors(chosen))  # it keeps its metadata, which quantised layers need
    net.load_state_dict(state)
