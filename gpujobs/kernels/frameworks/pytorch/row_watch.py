"""Sees whether a forward pass keeps the samples apart. If it may not, a trial finds out."""

from typing import Any

import torch

from gpujobs.nested import leaves

_ACROSS_ROWS = {"get", "t", "roll", "flip", "flipud", "einsum", "cdist", "cov", "corrcoef", "gather", "take"}
_ALONG_A_SEQUENCE = {
    "multi_head_attention_forward",
    "scaled_dot_product_attention",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}


class RowWatch(torch.overrides.TorchFunctionMode):
    def __init__(self, samples: int, model: Any) -> None:
        super().__init__()
        self._rows, self.apart = (samples,), True
        self._suspect = _ACROSS_ROWS | _ALONG_A_SEQUENCE
        if not any(isinstance(module, torch.nn.modules.batchnorm._BatchNorm) for module in model.modules()):
            self._suspect.add("batch_norm")  # the layers have a note of their own

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [
            part
            for part in leaves(args)
            if torch.is_tensor(part) and not isinstance(part, torch.nn.Parameter)
        ]
        made = [part for part in leaves(result) if torch.is_tensor(part)]
        if self.apart and made and any(part.shape[:1] == self._rows for part in given):
            name, dim = getattr(function, "__name__", "").strip("_"), (kwargs or {}).get("dim")
            if name == "getitem":
                first = args[1][0] if isinstance(args[1], tuple) else args[1]
                across = not (first is ... or isinstance(first, slice))
            else:
                across = name in self._suspect or any(
                    type(axis) is int and axis == 0 for axis in (*args, dim)
                )
            self.apart = not across and all(part.shape[:1] == self._rows for part in made)
        return result
