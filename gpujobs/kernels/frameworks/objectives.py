"""What the frameworks' own `objectives.py` share: the optimizer, loss and metric of `gpujobs train`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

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
    """Apply a framework's loss, once the output is known to have the target's size and all the classes.

    With deep supervision it is the mean over the outputs, of which each counts half as much as the last.
    """
    wanted = (len(target), classes, *target.shape[1:])
    main, *extra = _outputs(output, target) or [None]
    if (found := _shape(main)) != wanted:
        hint = "" if found[1:2] != wanted[1:2] else "; choose a --patch that it keeps"
        which = "the first of the model's several outputs is" if extra else "the model gave"
        raise InputError(
            f"{which} {found}, but must {'be' if extra else 'give'} {wanted}, with {classes} classes{hint}"
        )
    if not extra:
        return loss(main, target)
    for found in map(_shape, extra):
        alike = len(found) == len(wanted) and found[:2] == wanted[:2]
        if not (alike and all(map(_is_coarser, found[2:], wanted[2:]))):
            raise InputError(
                f"of the model's several outputs one is {found}; for deep supervision each must have one "
                f"logit for each class, as {wanted} or on a coarser grid. Return only those"
            )
    outputs = [main, *sorted(extra, key=lambda each: -np.prod(each.shape))]
    terms = [loss(each, _thinned(target, each.shape[2:])) * 0.5**level for level, each in enumerate(outputs)]
    return sum(terms[1:], terms[0]) / (2 - 0.5 ** len(extra))


def _outputs(output: Any, target: Any) -> list[Any]:
    """The main output first. Several come in a list or a dict, or stacked along the second axis."""
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return [each for part in parts if part is not None for each in _outputs(part, target)]
    if getattr(output, "ndim", 0) == target.ndim + 2 > 3:
        return [output[:, level] for level in range(output.shape[1])]
    return [output]


def _shape(output: Any) -> Any:
    return tuple(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"


def _is_coarser(length: int, full: int) -> bool:
    """Whether a whole stride leads from one length to the other. A crop is no coarser grid."""
    return any(abs(length * stride - full) < stride for stride in range(1, full + 1))


def _thinned(target: Any, size: tuple[int, ...]) -> Any:
    """The label at the centre of each coarser voxel."""
    for axis, (length, full) in enumerate(zip(size, target.shape[1:], strict=True), 1):
        if length != full:
            target = target[
                (slice(None),) * axis + ([(2 * i + 1) * full // (2 * length) for i in range(length)],)
            ]
    return target


def dice(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """The Dice score of each class but the background, as a sum and a count."""
    common, found, true = framework_counts(_outputs(output, target)[0], target)
    return 2 * common[1:], (found + true)[1:]


def accuracy(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """The accuracy on each class, as a sum and a count."""
    common, _, true = framework_counts(_outputs(output, target)[0], target)
    return common, true
