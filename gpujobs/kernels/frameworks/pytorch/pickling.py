"""Pickling PyTorch modules for a worker, also those that PyTorch itself refuses to pickle."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A layer with weight or spectral norm has a class of its own, which cloudpickle sends by value.
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    pickling = SimpleNamespace(__name__=cloudpickle.__name__, Pickler=_Pickler)
    torch.save(value, buffer := io.BytesIO(), pickle_module=pickling, pickle_protocol=5)
    return buffer.getvalue()


def loads(data: bytes, device: str) -> Any:
    """All tensors arrive on `device`. This runs code, so the bytes must come from `dumps`, never a file."""
    return torch.load(io.BytesIO(data), device, pickle, weights_only=False)
