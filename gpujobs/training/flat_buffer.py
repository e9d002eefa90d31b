"""Many arrays side by side in one flat buffer, so that one call sums or sends them all."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.learner import Learner

Allocate = Callable[[int, str], Any]
"""Makes a zeroed flat NumPy or CuPy array of a length and dtype."""
_ALIGNMENT = 16


def float_type(learner: Learner, arrays: Sequence[Any]) -> str:
    """The type that holds all these arrays exactly."""
    return "float64" if any(learner.flat_size(array)[1] for array in arrays) else "float32"


def as_changes(values: Any, before: Any, xp: Any) -> None:
    """Turn values into changes. A mean of those leaves a constant exactly as it is, even an infinite one."""
    with np.errstate(invalid="ignore"):
        values[...] = xp.where(values == before, 0, values - before)


class FlatBuffer:
    """`views[i]` is a part of `buffer`, shaped like the i-th array."""

    def __init__(
        self, learner: Learner, like: Sequence[Any], allocate: Allocate, dtype: str | None = None
    ) -> None:
        self.learner = learner
        counts = [learner.flat_size(array)[0] for array in like]
        self._starts = [0, *accumulate(count + -count % _ALIGNMENT for count in counts)]
        self.buffer = allocate(self._starts[-1], dtype or float_type(learner, like))
        parts = (self.buffer[self._starts[i] : self._starts[i] + count] for i, count in enumerate(counts))
        self.views = [learner.view(part, array) for part, array in zip(parts, like, strict=True)]

    def split(self, arrays: int) -> tuple[Any, Any]:
        """The part of the buffer with the first `arrays` arrays, and the rest."""
        return self.buffer[: self._starts[arrays]], self.buffer[self._starts[arrays] :]

    def store(self, arrays: Sequence[Any]) -> None:
        """Copy the arrays in. None stands for zeros."""
        for i, array in enumerate(arrays):
            if array is None:
                self.buffer[self._starts[i] : self._starts[i + 1]] = 0
        present = [i for i, array in enumerate(arrays) if array is not None]
        self.learner.assign([self.views[i] for i in present], [arrays[i] for i in present])

    def load_into(self, arrays: Sequence[Any]) -> None:
        """Copy the last `len(arrays)` arrays out."""
        self.learner.assign(arrays, self.views[len(self.views) - len(arrays) :])
