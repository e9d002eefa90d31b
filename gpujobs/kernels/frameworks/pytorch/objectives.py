"""The objectives of `gpujobs train`, in PyTorch."""

from typing import Any

import torch

from gpujobs.kernels.frameworks.objectives import BETAS, SMOOTHING, WEIGHT_DECAY
from gpujobs.kernels.frameworks.pytorch.muon import Muon

built_in_optimizer = Muon
classification_loss = torch.nn.functional.cross_entropy


def optimizer(model: Any, rate: float) -> Any:
    return torch.optim.AdamW(model.parameters(), rate, betas=BETAS, weight_decay=WEIGHT_DECAY)


def segmentation_loss(output: Any, target: Any) -> Any:
    """Cross-entropy plus the foreground's soft Dice loss, over the voxels that aren't ignored."""
    logs, true = output.flatten(2).log_softmax(1), _one_hot(target, output.shape[1]).to(output.dtype)
    found = logs.exp() * (target >= 0).reshape(len(target), 1, -1)
    totals = true.sum((0, 2))
    dice = (2 * (found * true).sum((0, 2)) + SMOOTHING) / (found.sum((0, 2)) + totals + SMOOTHING)
    return 1 - dice[1:].mean() - (logs * true).sum() / totals.sum().clamp(min=1)


def counts(output: Any, target: Any) -> Any:
    """For each class, how often it is rightly predicted, how often predicted, and how often true."""
    classes = output.shape[1]
    cells = (target.long() + 1) * classes + output.max(1).indices  # the ignored fall in the first row
    totals = torch.bincount(cells.flatten(), minlength=(classes + 1) * classes)
    table = totals[classes:].view(classes, classes)
    return table.diagonal(), table.sum(0), table.sum(1)


def _one_hot(target: Any, classes: int) -> Any:
    numbers = torch.arange(classes, dtype=target.dtype, device=target.device)
    return target.reshape(len(target), 1, -1) == numbers[:, None]
