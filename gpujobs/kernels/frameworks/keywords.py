"""Batches that are a model's keyword arguments, and the loss that such a model computes itself."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.nested import map_leaves

TARGETS = ("labels", "label")


class Keywords(dict[str, Any]):
    """On the host, its items have a row for each sample, and a list lies in an array of objects.

    So it is cut and joined like any other nest of arrays. `placed` makes it the loader's batch again.
    """

    def __init__(
        self, rows: Any = (), common: Any = (), withheld: tuple[str, ...] = (), types: Any = ()
    ) -> None:
        super().__init__(rows)
        self.common = dict(common)
        """The entries that every piece gets as they are."""
        self.withheld = withheld
        """The keys that are for the loss alone."""
        self.types = dict(types)
        """By key, the framework's own type that the loader gave an entry's floats, which NumPy may lack."""

    @property
    def target(self) -> Any:
        return next((self[key] for key in TARGETS if key in self), self)

    def for_model(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key not in self.withheld}


def placed(nest: Any, convert: Callable[..., Any]) -> Any:
    """Part of a batch as the user's code gets it. `convert` makes one of the framework's arrays."""

    def place(part: Any, floats: Any = None) -> Any:
        def one(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            if leaf.dtype.hasobject:
                return place(leaf.tolist(), floats)
            return convert(leaf, floats) if floats and leaf.dtype.kind == "f" else convert(leaf)

        return map_leaves(one, part)

    if isinstance(nest, Keywords):
        entries = {key: place(part, nest.types.get(key)) for key, part in {**nest, **nest.common}.items()}
        return Keywords(entries, withheld=nest.withheld)
    return place(nest)


def arguments_of(targets: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a loss or a metric may take after the output: of keywords, their labels and then all of them."""
    return (targets[0].target, targets[0]) if targets and isinstance(targets[0], Keywords) else targets


def loss_in(output: Any) -> Any:
    """The output's `loss`, or a single number that it is or begins with. None if it has none."""
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if getattr(first, "ndim", None) == 0 else None


def own_loss(output: Any, target: Any) -> Any:
    if (loss := loss_in(output)) is None:
        raise InputError(
            f"the model gave a {type(output).__name__} without a loss; put its targets in the batch, "
            "usually under 'labels', or pass loss="
        )
    return loss
