"""Finds the sum and the count behind a PyTorch loss, whose mean need not be over samples."""

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gpujobs.kernels.frameworks.keywords import Keywords
from gpujobs.kernels.frameworks.losses import Loss, Mean
from gpujobs.kernels.frameworks.pytorch.row_watch import RowWatch
from gpujobs.nested import leaves

_DIVIDING = {"div", "truediv", "idiv", "itruediv"}
_SCALING, _ADDING = {"mul", "rmul", "imul", *_DIVIDING}, {"add", "radd", "iadd"}
_COPYING = {"float", "double", "long", "int", "to", "type_as", "clone", "contiguous", "detach"}
_RESHAPING = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "expand_as", "getitem"}
_BY_ELEMENT = {"sub", "rsub", "add", "radd", "mul", "neg", "abs", "pow", "square", "exp", "log", "sigmoid"}
_MASKING = {"eq", "ne", "gt", "ge", "lt", "le", "and", "or", "invert", "bool", "isnan", "isfinite", "where"}
_BY_SAMPLE = _COPYING | _RESHAPING | _BY_ELEMENT | _MASKING
_EPSILON = 1e-4
"""The most that may be added to a count, to keep it from zero."""


class CountingLoss:
    """Gives `(sum, count)` or a `Mean` if those can be found, and otherwise the loss as it came."""

    def __init__(self, loss: Loss, model: Any) -> None:
        self._loss = loss
        self._compiled = any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules())
        self._model, self.by_sample, self.operations = model, False, 0
        self._model_by_sample = True if self._compiled else None  # a trial would compile it for more shapes
        self._of_library = getattr(loss, "__module__", "").startswith("torch.nn")
        # Watching costs time at each operation, so it ends with a first pass that shows no loss in the model.
        self._watch_model = not self._of_library

    def __call__(self, forward: Callable[[], Any], x: Any, *targets: Any) -> tuple[Any, Any]:
        if self._model_by_sample is not None and (options := _cross_entropy_options(self._loss)):
            # The usual loss needs no watching, which would take a tenth of a small model's step.
            if torch.is_tensor(output := forward()):
                self.by_sample = self._model_by_sample
                return _by_class(F.cross_entropy, options, output, *targets), output
            return self._loss(output, *targets), output
        batch = [part for part in leaves((x, targets)) if torch.is_tensor(part)]
        recorder = _Recorder(batch, as_written=not isinstance(x, Keywords))
        rows = (
            RowWatch(len(batch[0]), self._model)
            if self._model_by_sample is None and torch.is_grad_enabled()
            else None
        )
        with recorder if self._watch_model and not self._compiled else nullcontext(), rows or nullcontext():
            output = forward()
        self._model_by_sample = rows.apart if rows else self._model_by_sample
        tensors = [part for part in leaves(output) if torch.is_tensor(part)]
        if self._watch_model and torch.is_grad_enabled():
            self._watch_model = bool(recorder.reductions) or any(not part.ndim for part in tensors)
        if self._watch_model and self._compiled:
            recorder.counts += [(part != -100).sum() for part in batch if part.dtype == torch.long]
        recorder.begin_loss([part for part in tensors if part.shape[:1] == batch[0].shape[:1]])
        with recorder:
            result = self._loss(output, *targets)
        self.operations = recorder.operations
        declared = isinstance(result, tuple) or self._of_library
        self.by_sample = bool(self._model_by_sample) and (declared or recorder.is_direct(result))
        return self._counted(result, recorder), output

    def _counted(self, result: Any, recorder: "_Recorder") -> Any:
        if isinstance(result, tuple):
            if getattr(result[-1], "requires_grad", False):
                return result[0], result[-1], None  # no count, and so refused like any other tuple
            return result
        if reduction := recorder.reduction_of(result):
            if reduction.as_written:
                divisor = None if reduction.divisor is None else float(reduction.divisor)
                return Mean(result, float(reduction.count), divisor=divisor)
            # A sum that was made within an autograd function, as in a reentrant checkpoint, has no graph.
            usable = reduction.total is not None and reduction.total.requires_grad == result.requires_grad
            usable = usable and not result._backward_hooks
            return reduction.total if usable else result * reduction.count, reduction.count
        if getattr(self._loss, "reduction", None) == "sum":
            return result, None
        return Mean(result, None, tuple(recorder.counts)) if recorder.counts else result


class _Reduction(NamedTuple):
    total: Any
    count: Any = None
    """None for a plain sum."""
    basis: tuple[Any, ...] = ()
    """The objects that the count follows from."""
    as_written: bool = False
    """Whether the gradient is to be that of `value` itself, and not of a sum that takes its place."""
    divisor: Any = None
    value: Any = None
    version: int = 0
    """The tensor's version when it was recorded, which tells whether `loss += more` has changed it since."""


class _Recorder(torch.overrides.TorchFunctionMode):
    """Records the calls that a loss makes, so that a module, a partial and a lambda are all recognised.

    Tensors are known by their ids, and are held so that no other gets the same.
    """

    def __init__(self, batch: list[Any], as_written: bool) -> None:
        """Without `as_written`, the model's cross-entropies become a sum and a count, as the loss's do.

        Then no step is redone because its pieces differ in their tokens, and no GPU is waited for.
        """
        super().__init__()
        self.reductions: dict[int, _Reduction] = {}
        self.counts: list[Any] = []
        """Of all the means that were over something else than samples."""
        self._as_written, self.operations = as_written, 0
        self._direct: tuple[Any, int] = None, 0
        self._given = {id(part): (part, part._version) for part in batch}
        """The outputs and the targets, in any type and shape."""
        self._scaled: dict[int, Any] = {}
        """Multiples of plain sums. The factor may be one over the piece's length."""
        self._by_sample = {id(part): part for part in batch}
        """Tensors whose every element follows from one sample, so that their sums add up over pieces."""
        self._selected: dict[int, Any] = {}
        """Tensors whose length a mask has decided."""
        self._sums: dict[int, tuple[Any, Any]] = {}
        """Each with the plain sum over samples that it equals or keeps from zero, if there is one."""

    def begin_loss(self, outputs: list[Any]) -> None:
        self._as_written = False
        self._by_sample |= {id(part): part for part in outputs}
        self._given |= {id(part): (part, part._version) for part in outputs}

    def is_direct(self, value: Any) -> bool:
        """Whether it is one of PyTorch's losses on the outputs and targets as they came, and nothing else."""
        return torch.is_tensor(value) and value is self._direct[0] and value._version == self._direct[1]

    def _is_given(self, tensor: Any) -> bool:
        return id(tensor) in self._given and self._given[id(tensor)][1] == tensor._version

    def reduction_of(self, value: Any) -> _Reduction | None:
        reduction = self.reductions.get(id(value))
        return reduction if reduction and reduction.version == value._version else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        name = "" if torch.compiler.is_compiling() else getattr(function, "__name__", "").strip("_")
        if not name or name == "get" or not args:
            return function(*args, **options)
        self.operations += 1
        by_old_names = options.get("size_average") is not None or options.get("reduce") is not None
        if options.get("reduction") in ("mean", "sum") and not by_old_names:
            result = self._reduced(function, args, options)
            if all(self._is_given(part) for part in leaves((args, options)) if torch.is_tensor(part)):
                self._direct = result, result._version
            return result
        if torch.is_tensor(args[0]) and not args[0].ndim:
            return self._on_scalar(function, name, args, options)
        if name == "mean" and len(args) == 1 and not options and id(args[0]) in self._selected:
            count = args[0].numel()
            return self._mean(function(*args) if count else args[0].sum(), count)
        if torch.is_tensor(result := function(*args, **options)):
            self._follow(name, args, options, result)
        return result

    def _reduced(self, function: Any, args: Any, options: dict[str, Any]) -> Any:
        """One of PyTorch's losses."""
        summed, by_class = options["reduction"] == "sum", function in (F.cross_entropy, F.nll_loss)
        if by_class and not self._as_written and (summed or not _will_be_recomputed()):
            total, count = _by_class(function, options, *args)
            if summed:
                return self._plain_sum(total)
            self.counts.append(count)
            basis = (args[1], options.get("weight"), options.get("ignore_index"))
            # A piece with nothing to count adds nothing to a larger loss, rather than NaN.
            return self._record(total / (count + (count == 0)), _Reduction(total, count, basis))
        if summed:
            return self._plain_sum(function(*args, **options))
        if by_class or id(args[0]) in self._selected:
            count = _label_count(options, *args) if by_class else args[0].numel()
            return self._mean(function(*args, **options | ({} if count else {"reduction": "sum"})), count)
        return function(*args, **options)

    def _follow(self, name: str, args: Any, options: dict[str, Any], result: Any) -> None:
        """Work out what is known of a result from what is known of the arguments."""
        tensors = [part for part in leaves(args) if torch.is_tensor(part)]
        if name != "getitem" and name in _COPYING | _RESHAPING and self._is_given(args[0]):
            self._given[id(result)] = result, result._version
        known = [id(part) in self._by_sample for part in tensors]
        if name in ("sum", "count_nonzero") and len(args) == 1 and not options:
            self._sums[id(result)] = result, None
            if all(known):
                self._plain_sum(result)
            return
        by_element = name in _BY_SAMPLE or options.get("reduction") == "none"
        # A number as a factor may be one over the piece's length.
        if by_element and (any(known) if name == "getitem" else all(known) and len(known) > (name == "mul")):
            self._by_sample[id(result)] = result
        else:
            self._by_sample.pop(id(result), None)
        masked = name in ("getitem", "masked_select") and any(t.dtype == torch.bool for t in tensors[1:])
        if (masked and any(known[1:])) or (by_element and any(id(t) in self._selected for t in tensors)):
            self._selected[id(result)] = result

    def _on_scalar(self, function: Any, name: str, args: Any, options: dict[str, Any]) -> Any:
        """A sum over a count is a mean. So are a mean's multiples, and a sum of means with one count."""
        first, other = self.reduction_of(args[0]), args[-1]
        count = self._sums.get(id(other), (None, None))[1]
        divides = name in _DIVIDING and len(args) == 2 and not options
        if divides and id(args[0]) in self._sums and count is not None and not other.requires_grad:
            divisor = other + (other == 0)
            return self._mean(function(args[0], divisor), count, divisor)
        second, result = self.reduction_of(other), function(*args, **options)
        by_number = isinstance(other, Real) and (name in _SCALING or (name in _ADDING and other == 0))
        if first and first.count is not None and not options:
            if len(args) == 1 and name in ("mean", "sum", "neg", "float", "double", "clone"):
                return self._record(result, first._replace(total=None, as_written=True))
            if by_number:
                return self._record(result, first._replace(total=None))
            if name in _ADDING and second and second.count is not None:
                same = bool(first.basis) and _same(first.basis, second.basis)
                if same or (first.count, first.divisor) == (second.count, second.divisor):
                    written = first.as_written or second.as_written or not same
                    return self._record(result, first._replace(total=None, as_written=written))
        plain = [bool(each and each.count is None) for each in (first, second)]
        summed_terms = [
            is_plain or id(term) in self._scaled
            for is_plain, term in zip(plain, (args[0], other), strict=True)
        ]
        if (name in (*_ADDING, "sub") and any(plain) and all(summed_terms)) or (name == "neg" and plain[0]):
            return self._plain_sum(result)
        if by_number and summed_terms[0]:
            self._scaled[id(result)] = result
        if (summed := self._sums.pop(id(args[0]), None)) is not None:
            guarded = name in _ADDING and isinstance(other, float) and 0 <= other <= _EPSILON
            if result is not args[0]:
                self._sums[id(args[0])] = summed
            kept = guarded or name in _COPYING or name in ("clamp", "clamp_min", "clip")
            if kept and torch.is_tensor(result):  # `int(count)` has the name of `count.int()`
                self._sums[id(result)] = result, summed[1]
        return result

    def _plain_sum(self, total: Any) -> Any:
        self._sums[id(total)] = total, total
        return self._record(total, _Reduction(total))

    def _mean(self, value: Any, count: Any, divisor: Any = None) -> Any:
        self.counts.append(count)
        return self._record(value, _Reduction(None, count, as_written=True, divisor=divisor))

    def _record(self, value: Any, reduction: _Reduction) -> Any:
        if torch.is_tensor(value):
            self.reductions[id(value)] = reduction._replace(value=value, version=value._version)
        return value


def _will_be_recomputed() -> bool:
    """Under gradient checkpointing the code runs again unwatched, and must save the same tensors."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return bool(hooks and hooks(False))


def _cross_entropy_options(loss: Any) -> dict[str, Any]:
    """Empty unless it is PyTorch's mean cross-entropy, and nothing more."""
    if loss is F.cross_entropy:
        return {"reduction": "mean"}
    if type(loss) is torch.nn.CrossEntropyLoss and loss.reduction == "mean":
        hooked = (
            loss._forward_hooks or loss._forward_pre_hooks or loss._backward_hooks or "forward" in vars(loss)
        )
        return {} if hooked else {n: getattr(loss, n) for n in ("weight", "ignore_index", "label_smoothing")}
    return {}


def _same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    def key(part: Any) -> Any:
        return (id(part),) if torch.is_tensor(part) else part

    return list(map(key, first)) == list(map(key, second))


def _by_class(function: Any, options: dict[str, Any], output: Any, target: Any) -> tuple[Any, Any]:
    weight = options.get("weight")
    options = options | {"reduction": "sum", "weight": None if weight is None else weight.to(output)}
    if not _are_probabilities(output, target):
        # Labels as loaders give them: of any type, and perhaps with a channel axis.
        target = (target.squeeze(1) if target.ndim == output.ndim > 1 else target).long()
    return function(output, target, **options), _label_count(options, output, target)


def _label_count(options: dict[str, Any], output: Any, target: Any) -> Any:
    if _are_probabilities(output, target):  # which all count alike
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    return (counted if weight is None else weight[target.long() * counted] * counted).sum()


def _are_probabilities(output: Any, target: Any) -> bool:
    return bool(target.is_floating_point() and target.shape == output.shape)
