"""Finds the sum and the count behind a PyTorch loss, whose mean need not be over samples."""

from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gpujobs.kernels.frameworks.learner import Loss

_SCALING, _ADDING = ("mul", "rmul", "imul", "div", "truediv", "idiv"), ("add", "radd", "iadd")


def with_count(loss: Loss, output: Any, target: Any) -> Any:
    """The loss as `(sum, count)` if those can be found, and otherwise as it came."""
    with _ReductionRecorder() as recorder:
        result = loss(output, target)
    if reduction := recorder.reduction_of(result):
        return result * reduction.count if reduction.total is None else reduction.total, reduction.count
    summed = getattr(loss, "reduction", None) == "sum" and not isinstance(result, tuple)
    return (result, None) if summed else result


class _Reduction(NamedTuple):
    value: Any
    version: int
    """The tensor's version when it was recorded, which tells whether `loss += more` has changed it since."""
    total: Any
    count: Any = None
    """None for a plain sum."""
    basis: tuple[Any, ...] = ()
    """The objects that the count follows from."""


class _ReductionRecorder(torch.overrides.TorchFunctionMode):
    """Records the calls that a loss makes, so that a module, a partial and a lambda are all recognised."""

    def __init__(self) -> None:
        super().__init__()
        self._recorded: dict[int, _Reduction] = {}

    def reduction_of(self, value: Any) -> _Reduction | None:
        reduction = self._recorded.get(id(value))
        return reduction if reduction and reduction.version == value._version else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        reduction = options.get("reduction")
        by_old_names = options.get("size_average") is not None or options.get("reduce") is not None
        if reduction not in ("mean", "sum") or by_old_names:
            mean = self._mean_kept_by(function, args) if self._recorded and not options else None
            result = function(*args, **options)
            return self._record(result, None, mean.count, mean.basis) if mean else result
        if function in (F.cross_entropy, F.nll_loss):
            total, count = _by_class(function, options, *args)
            if reduction == "sum":
                return self._record(total, total)
            basis = (args[1], options.get("weight"), options.get("ignore_index"))
            # A piece with nothing to count adds nothing to a larger loss, rather than NaN.
            return self._record(total / (count + (count == 0)), total, count, basis)
        result = function(*args, **options)
        return self._record(result, result) if reduction == "sum" else result

    def _record(self, value: Any, total: Any, count: Any = None, basis: tuple[Any, ...] = ()) -> Any:
        if torch.is_tensor(value):
            self._recorded[id(value)] = _Reduction(value, value._version, total, count, basis)
        return value

    def _mean_kept_by(self, function: Any, args: Any) -> _Reduction | None:
        """A multiple of a mean, or a sum of means over the same labels, is a mean over those too."""
        if len(args) != 2 or not (mean := self.reduction_of(args[0])) or mean.count is None:
            return None
        name, other = getattr(function, "__name__", "").strip("_"), self.reduction_of(args[1])
        if isinstance(args[1], Real):
            kept = name in _SCALING or (name in _ADDING and args[1] == 0)
        else:
            kept = name in _ADDING and other is not None and _same(mean.basis, other.basis)
        return mean if kept else None


def _same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    def key(part: Any) -> Any:
        return (id(part),) if torch.is_tensor(part) else part

    return list(map(key, first)) == list(map(key, second))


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
