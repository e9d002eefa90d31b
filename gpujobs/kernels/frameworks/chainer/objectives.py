"""The objectives of `gpujobs train`, in Chainer."""

from typing import Any

import chainer
import chainer.functions as F

from gpujobs.kernels.frameworks.objectives import BETAS, SMOOTHING

classification_loss = F.softmax_cross_entropy


def optimizer(model: Any, rate: float) -> Any:
    """Without weight decay, which in Chainer doesn't follow the learning rate as that falls."""
    return chainer.optimizers.Adam(rate, *BETAS).setup(model)


def segmentation_loss(output: Any, target: Any) -> Any:
    """Cross-entropy plus the foreground's soft Dice loss, over the voxels that aren't ignored."""
    true = _one_hot(target, output.shape[1]).astype(output.dtype)
    logs, totals = F.log_softmax(output.reshape(true.shape)), true.sum((0, 2))
    found = F.exp(logs) * true.sum(1, keepdims=True)
    dice = (2 * F.sum(found * true, (0, 2)) + SMOOTHING) / (F.sum(found, (0, 2)) + (totals + SMOOTHING))
    return 1 - F.mean(dice[1:]) - F.sum(logs * true) / max(float(totals.sum()), 1)


def counts(output: Any, target: Any) -> Any:
    """For each class, how often it is rightly predicted, how often predicted, and how often true."""
    true = _one_hot(target, output.shape[1])
    found = _one_hot(output.argmax(1), output.shape[1]) & true.any(1, keepdims=True)
    return tuple(part.sum((0, 2)) for part in (found & true, found, true))


def _one_hot(target: Any, classes: int) -> Any:
    numbers = chainer.backend.get_array_module(target).arange(classes)
    return target.reshape(len(target), 1, -1) == numbers[:, None]
