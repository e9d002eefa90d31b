"""From a model's blended scores to the values that are stored: activation, labels and dtype."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.log.stored import Keyed


@dataclass(frozen=True)
class Postprocess(Keyed):
    KEY = "Finish(activation, labels, stored)"

    activation: str | None = None
    labels: tuple[int, ...] | None = None
    """The value of each class under argmax, where they aren't 0, 1, 2 and so on."""
    stored: str | None = None
    """The dtype that the caller asked for."""

    def for_output(self, whole: str | None) -> "Postprocess":
        """An output of whole numbers keeps its dtype, unless the caller asked for another."""
        return replace(self, stored=self.stored or whole)

    def channels(self, classes: int) -> int:
        return 1 if self.activation == "argmax" else classes

    def before_resampling(self, xp: Any, scores: Any) -> Any:
        """Called only where the blended scores are then brought to another grid, and postprocessed there."""
        return scores

    def after_resampling(self, xp: Any, scores: Any, classes: int) -> Any:
        """The rest of a call. `classes` are those of the scores before `before_resampling`."""
        return self(xp, scores)

    def dtype(self, classes: int) -> np.dtype[Any]:
        if self.activation != "argmax":
            return np.dtype(self.stored or np.float32)
        values = self.labels or (0, classes - 1)
        needed = np.result_type(np.min_scalar_type(min(values)), np.min_scalar_type(max(values)))
        if self.stored and not np.array_equal(np.array(values, needed).astype(self.stored), values):
            raise InputError(f"{self.stored} can't hold the label {max(values)}; take {needed}")
        return np.dtype(self.stored or needed)

    def check(self, classes: int) -> None:
        if classes == 1 and self.activation in ("argmax", "softmax"):
            raise InputError(
                f"{self.activation} needs two or more output channels, and the model gives one; use sigmoid"
            )
        if self.activation == "argmax" and self.labels and len(self.labels) != classes:
            raise InputError(f"the model gives {classes} classes, but its folder names {len(self.labels)}")
        self.dtype(classes)

    def __call__(self, xp: Any, scores: Any, weight: Any = None) -> Any:
        """Postprocess `(K, ...)` scores, or sums of them with their `weight`. Argmax gives `(1, ...)`."""
        dtype = self.dtype(len(scores))
        if self.activation == "argmax":  # dividing by the weight wouldn't change the order
            classes = _argmax(xp, scores)
            labels = xp.asarray(self.labels)[classes] if self.labels else classes
            return xp.asarray(labels, dtype)[None]
        with np.errstate(all="ignore"):
            values = scores if weight is None else scores / weight
            if self.activation == "softmax":
                values = xp.exp(values - xp.max(values, axis=0))
                values /= sum(values[1:], values[0])  # in one order, whatever the array's shape
            elif self.activation == "sigmoid":
                values = 1 / (1 + xp.exp(-values))
            return _cast(xp, values, dtype)


def _argmax(xp: Any, scores: Any) -> Any:
    if xp is not np or scores[0].size < 16 * len(scores):
        return scores.argmax(axis=0)
    # NumPy's argmax transposes the whole array first. These passes are several times quicker.
    best, last = scores.max(axis=0), len(scores) - 1
    kind = np.min_scalar_type(last).type
    from_end = np.zeros(best.shape, kind)
    for index in range(last):
        np.maximum(from_end, ~(scores[index] < best) * kind(last - index), out=from_end)
    return kind(last) - from_end


def _cast(xp: Any, values: Any, dtype: np.dtype[Any]) -> Any:
    """Whole numbers are rounded, and held at the ends of their range rather than wrapped."""
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind in "ui":
        limits = np.iinfo(dtype)
        top = float(limits.max) if dtype.itemsize < 8 else float(np.nextafter(float(limits.max), 0))
        values = values if dtype.itemsize < 4 else xp.asarray(values, np.float64)
        values = xp.clip(xp.rint(xp.where(xp.isnan(values), 0, values)), float(limits.min), top)
    return xp.asarray(values, dtype)
