"""The optimizer, loss and metric of `gpujobs train`, in each framework.

A module has `optimizer`, `segmentation_loss`, `classification_loss` and `counts`. PyTorch's also has
`built_in_optimizer`.
"""

from importlib import import_module
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels import frameworks

BETAS, WEIGHT_DECAY = (0.9, 0.99), 0.2
SMOOTHING = 1.0
"""Voxels added to both sides of the soft Dice, so that a class that a piece lacks counts as found."""


def framework_of(model: Any, source: str | None) -> Any:
    """Without a `source`, that of the built-in networks."""
    name = frameworks.name_for(model) if source else "pytorch"
    if name not in ("pytorch", "chainer"):
        raise InputError(f"{source} must return a PyTorch module or a Chainer link to train")
    return import_module(f"{__package__}.{name}.objectives")


def check_output(output: Any, target: Any, classes: int) -> None:
    wanted = (len(target), classes, *target.shape[1:])
    found = tuple(output.shape) if hasattr(output, "shape") else f"a {type(output).__name__}"
    if found != wanted:
        hint = "" if found[1:2] != wanted[1:2] else "; choose a --patch that it keeps"
        raise InputError(f"the model gave {found}, but must give {wanted}, with {classes} classes{hint}")


def dice(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """Of each class after the first, as a sum and a count."""
    common, found, true = framework_counts(output, target)
    return 2 * common[1:], (found + true)[1:]


def accuracy(framework_counts: Any, output: Any, target: Any) -> tuple[Any, Any]:
    """Of each class, as a sum and a count."""
    common, _, true = framework_counts(output, target)
    return common, true
