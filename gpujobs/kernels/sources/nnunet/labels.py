"""From the labels in `dataset.json` to the network's outputs, and from those back to labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.postprocess import Postprocess


@dataclass(frozen=True)
class Regions(Postprocess):
    """Each output is a region, which paints its label over those before it where it is likelier than not."""

    painted: tuple[int, ...] = ()

    def dtype(self, classes: int) -> np.dtype[Any]:
        return Postprocess("argmax", (0, *self.painted), self.stored).dtype(classes)

    def check(self, classes: int) -> None:
        self.dtype(classes)

    def __call__(self, xp: Any, scores: Any, weight: Any = None) -> Any:
        result = xp.zeros(scores.shape[1:], np.int32)
        for region, label in zip(scores, self.painted, strict=True):
            result = xp.where(region > 0, label, result)  # dividing by the weight wouldn't change the sign
        return xp.asarray(result, self.dtype(len(scores)))[None]


def outputs_of(dataset: dict[str, Any]) -> tuple[int, Postprocess]:
    """The number of the network's outputs, and what makes labels of them. The ignore label has none."""
    sets = [
        [int(each) for each in (value if isinstance(value, list) else [value])]
        for name, value in dataset["labels"].items()
        if name != "ignore"
    ]
    count = len({label for each in sets for label in each})
    stored = "uint16" if count > 255 else None
    if all(len(each) == 1 for each in sets):
        return count, Postprocess("argmax", stored=stored)
    regions, order = sum(map(any, sets)), tuple(map(int, dataset.get("regions_class_order") or ()))
    if len(order) != regions:
        raise InputError(f"dataset.json has {regions} regions, and {len(order)} in regions_class_order")
    return regions, Regions("argmax", stored=stored, painted=order)
