"""What the frameworks' own `objectives.py` share: the optimizer, loss and metric of `gpujobs train`."""

from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.frameworks.learner import training_framework

BETAS, WEIGHT_DECAY = (0.9, 0.99), 0.2
SMOOTHING = 1.0
"""Voxels added to both sides of the soft Dice, so that a class that a piece lacks counts as found."""


def objectives_for(model: Any, factory: str | None) -> Any:
    """The objectives module for what `factory` built or, without a factory, for the built-in networks.

    It has `optimizer`, `segmentation_loss`, `classification_loss` and `counts`.
    """
    framework = training_framework(model, f"what {factory} returns") if factory else PYTORCH
    return framework.module("objectives", "training a built-in network")


def checked_loss(loss: Any, classes: int, output: Any, target: Any) -> Any:
    """Apply a framework's loss, once the output is known to have the target's size and all the classes."""
    wanted = (len(target), classes, *target.shape[1:])
    found = tuple(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"
    if found != wanted:
        hint = "" if found[1:2] != wanted[1:2] else "; choose a --patch that it keeps"
        raise InputError(f"the model gave {found}, but must give {wanted}, with {classes} classes{hint}")
    return loss(output, target)


def dice(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """The Dice score of each class but the background, as a sum and a count."""
    common, found, true = framework_counts(output, target)
    return 2 * common[1:], (found + true)[1:]


def accuracy(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """The accuracy on each class, as a sum and a count."""
    common, _, true = framework_counts(output, target)
    return common, true
