"""PyTorch's losses whose mean is not over samples, made to tell their sum and count."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from gpujobs.training.learners.base import Loss

_FUNCTIONS = {torch.nn.CrossEntropyLoss.forward: F.cross_entropy, torch.nn.NLLLoss.forward: F.nll_loss}
_OPTIONS = ("weight", "ignore_index", "reduction", "label_smoothing")


def recognise(loss: Loss | None) -> Loss:
    function: Any = F.cross_entropy if loss is None else loss
    options: dict[str, Any] = {}
    if isinstance(function, partial) and not function.args:
        function, options = function.func, function.keywords
    elif isinstance(function, torch.nn.Module):
        options = {name: getattr(function, name) for name in _OPTIONS if hasattr(function, name)}
        function = _FUNCTIONS.get(inspect.getattr_static(type(function), "forward"), function)
    summed = options.get("reduction") == "sum"
    if function in _FUNCTIONS.values() and options.get("reduction", "mean") in ("mean", "sum"):
        return partial(_by_class, function, options, summed)
    assert loss is not None
    return (lambda output, target: (loss(output, target), None)) if summed else loss


def _by_class(function: Any, options: dict[str, Any], summed: bool, output: Any, target: Any) -> Any:
    weight = options.get("weight")
    options = options | {"reduction": "sum", "weight": None if weight is None else weight.to(output)}
    if target.is_floating_point() and target.shape == output.shape:  # probabilities, which all count alike
        return function(output, target, **options), None if summed else target.numel() // target.shape[1]
    # Labels as loaders give them: of any type, and perhaps with a channel axis.
    labels = (target.squeeze(1) if target.ndim == output.ndim else target).long()
    total = function(output, labels, **options)
    counted = labels != options.get("ignore_index", -100)
    if summed or weight is None:
        return total, None if summed else counted.sum()
    return total, (options["weight"][labels * counted] * counted).sum()
