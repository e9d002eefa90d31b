"""Finds the sum and the count behind a Chainer loss, whose mean need not be over samples."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer.functions.loss.sigmoid_cross_entropy import SigmoidCrossEntropy
from chainer.functions.loss.softmax_cross_entropy import SoftmaxCrossEntropy
from chainer.functions.math.basic_math import Add, AddConstant, MulConstant

from gpujobs.kernels.frameworks.chainer.common import to_array
from gpujobs.kernels.frameworks.losses import Loss, Mean
from gpujobs.nested import leaves

_CROSS_ENTROPIES = (SoftmaxCrossEntropy, SigmoidCrossEntropy)
_BY_SAMPLE = {"SoftmaxCrossEntropy", "SigmoidCrossEntropy", "MeanSquaredError", "MeanAbsoluteError"}


def on_any_labels(function: Any, options: dict[str, Any], output: Any, target: Any) -> Any:
    """Apply a loss to labels as loaders give them: of any type, and perhaps with a channel axis."""
    by_class = function is F.softmax_cross_entropy
    labels = target[:, 0] if by_class and target.shape[1:2] == (1,) and target.ndim == output.ndim else target
    return function(output, labels.astype(np.int32), **options)


class _LossRecorder(chainer.FunctionHook):
    """Records the cross-entropies that a loss applies, so that one within a lambda is recognised too."""

    def __init__(self) -> None:
        self.labels: dict[Any, Any] = {}
        self.last_inputs: Any = ()
        self.operations = 0

    def forward_postprocess(self, function: Any, in_data: Any) -> None:
        self.last_inputs, self.operations = in_data, self.operations + 1
        if isinstance(function, _CROSS_ENTROPIES) and function.reduce == "mean":
            self.labels[function] = in_data[-1]


class CountingLoss:
    """Chainer divides by the number of labels that aren't ignored, whatever their class weights."""

    def __init__(self, loss: Loss) -> None:
        self._loss, self.by_sample, self.operations = loss, False, 0
        self._model_by_sample: bool | None = None
        self._watch_model = True
        """Watching costs time, so it ends with a first pass that shows no loss in the model."""

    def __call__(self, forward: Callable[[], Any], x: Any, *targets: Any) -> tuple[Any, Any]:
        recorder = _LossRecorder()
        # The graph tells what the result is made of, so it is needed during validation too.
        with ExitStack() as watching:
            if self._watch_model:
                watching.enter_context(recorder)
                watching.enter_context(chainer.force_backprop_mode())
            output = forward()
        in_model = bool(recorder.labels)
        if chainer.config.train:
            self._watch_model = self._watch_model and (in_model or getattr(output, "ndim", None) == 0)
        with recorder, chainer.force_backprop_mode():
            result = self._loss(output, *targets)
        if self._model_by_sample is None and chainer.config.train:
            self._model_by_sample = _keeps_rows(output, len(leaves((x, targets))[0]))
        self.operations = recorder.operations
        declared = isinstance(result, tuple) or getattr(self._loss, "func", None) is on_any_labels
        direct = declared or _is_direct(result, recorder.last_inputs, output, targets)
        self.by_sample = bool(self._model_by_sample) and direct
        return _counted(result, recorder.labels, in_model), output


def _keeps_rows(output: Any, samples: int) -> bool:
    """Whether all that the model has computed has a row for each sample, and is no choice of rows."""
    nodes, seen = [part.node for part in leaves(output) if isinstance(part, chainer.Variable)], set()
    while nodes:
        if (creator := (node := nodes.pop()).creator_node) is not None and creator not in seen:
            if node.shape[:1] != (samples,) or type(creator).__name__ in ("GetItem", "Flip", "BroadcastTo"):
                return False
            seen.add(creator)
            nodes += creator.inputs
    return True


def _is_direct(result: Any, inputs: Any, output: Any, targets: tuple[Any, ...]) -> bool:
    """Whether it is one of Chainer's losses on the output and the target as they came, and nothing else."""
    node: Any = getattr(result, "creator_node", None)
    known = type(node).__name__ in _BY_SAMPLE and getattr(node, "class_weight", None) is None
    return known and list(map(id, inputs)) == [id(to_array(part)) for part in (output, *targets)]


def _counted(result: Any, labels: dict[Any, Any], in_model: bool) -> Any:
    if not labels or isinstance(result, tuple):
        return result
    counts = {
        term: int((held != term.ignore_label).sum()) if term.normalize else len(held)
        for term, held in labels.items()
    }
    terms = _terms(getattr(result, "creator_node", None))
    if not all(term in labels for term in terms) or len({counts[term] for term in terms}) > 1:
        return Mean(result, None, tuple(counts.values()))
    count, bases = counts[terms[0]], {(id(labels[t]), t.ignore_label, t.normalize) for t in terms}
    return Mean(result, count) if in_model or len(bases) > 1 else (result * count, count)


def _terms(node: Any) -> list[Any]:
    """The nodes of the graph whose results add up, each with some factor, to this node's."""
    if isinstance(node, Add | MulConstant) or (isinstance(node, AddConstant) and not np.any(node.value)):
        return [term for operand in node.inputs for term in _terms(operand.creator_node)]
    return [node]
