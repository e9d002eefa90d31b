"""Pickling PyTorch modules for a worker, also those that PyTorch itself refuses to pickle."""

from types import SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A layer with weight or spectral norm has a class of its own, which cloudpickle sends by value.
        if isinstance(value, torch.nn.Module) and is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        return super().reducer_override(value)


def save(value: Any, file: IO[bytes]) -> None:
    """`torch.load` reads it back."""
    pickling = SimpleNamespace(__name__=cloudpickle.__name__, Pickler=_Pickler)
    torch.save(value, file, pickle_module=pickling, pickle_protocol=5)
