"""PyTorch's losses whose mean is not over samples, made to tell their sum and count."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from gpujobs.training.learners.base import Loss


def recognise(loss: Loss | None) -> Loss:
    return partial(_counted, F.cross_entropy if loss is None else loss)


def _counted(loss: Loss, output: Any, target: Any) -> Any:
    with _Listener() as listener:
        result = loss(output, target)
    for heard, sum_and_count in listener.reductions:
        if heard is result:
            return sum_and_count
    summed = getattr(loss, "reduction", None) == "sum" and not isinstance(result, tuple)
    return (result, None) if summed else result


class _Listener(torch.overrides.TorchFunctionMode):
    """It hears the calls that a loss makes, so a module, a partial and a lambda are all recognised."""

    def __init__(self) -> None:
        super().__init__()
        self.reductions: list[tuple[Any, tuple[Any, Any]]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        reduction = options.get("reduction")
        by_old_names = options.get("size_average") is not None or options.get("reduce") is not None
        if reduction not in ("mean", "sum") or by_old_names:
            return function(*args, **options)
        if function in (F.cross_entropy, F.nll_loss):
            total, count = _by_class(function, options, *args)
            # A piece with nothing to count adds nothing to a larger loss, rather than NaN.
            result = total if reduction == "sum" else total / (count + (count == 0))
            self.reductions.append((result, (total, None if reduction == "sum" else count)))
        elif (result := function(*args, **options)) is not None and reduction == "sum":
            self.reductions.append((result, (result, None)))
        return result


def _by_class(function: Any, options: dict[str, Any], output: Any, target: Any) -> tuple[Any, Any]:
    weight = options.get("weight")
    options = options | {"reduction": "sum", "weight": None if weight is None else weight.to(output)}
    if target.is_floating_point() and target.shape == output.shape:  # probabilities, which all count alike
        return function(output, target, **options), target.numel() // target.shape[min(1, target.ndim - 1)]
    # Labels as loaders give them: of any type, and perhaps with a channel axis.
    labels = (target.squeeze(1) if target.ndim == output.ndim > 1 else target).long()
    total = function(output, labels, **options)
    counted = labels != options.get("ignore_index", -100)
    return total, (counted if weight is None else options["weight"][labels * counted] * counted).sum()
