"""What a model and its loss are made of: the modules and tensors that they refer to, in any way."""

import os
import pickle
from contextlib import suppress
from typing import Any

import cloudpickle
import torch


class Inventory(cloudpickle.Pickler):
    """It finds what a pickle would hold, which is all that reaches a worker."""

    def __init__(self, value: Any, leave_out: Any = None) -> None:
        self.modules: list[Any] = []
        self.tensors: set[int] = set()
        self._leave_out = leave_out
        with open(os.devnull, "wb") as nowhere, suppress(pickle.PickleError, TypeError, RuntimeError):
            super().__init__(nowhere, protocol=5)
            self.dump(value)  # if it fails, sending the value says why

    def reducer_override(self, value: Any) -> Any:
        if torch.is_tensor(value):
            self.tensors.add(id(value))
        if torch.is_tensor(value) or value is self._leave_out or isinstance(value, torch.optim.Optimizer):
            return tuple, ()
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
            return tuple, (), vars(value)
        return super().reducer_override(value)
