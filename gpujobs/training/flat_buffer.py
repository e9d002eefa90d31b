"""Many arrays side by side in one flat buffer, so that one call sums or sends them all."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.learner import Learner

Allocate = Callable[[int, str], Any]
"""Makes a zeroed flat array of a length and dtype: NumPy's, CuPy's, or a tensor on a GPU."""
_ALIGNMENT = 16


def float_type(learner: Learner, arrays: Sequence[Any]) -> str:
    """The type that holds all these arrays exactly."""
    return "float64" if any(learner.flat_size(array)[1] for array in arrays) else "float32"


def zeros_of(xp: Any) -> Allocate:
    return lambda count, dtype: xp.zeros((count,), dtype)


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

    def part(self, arrays: range) -> Any:
        return self.buffer[self._starts[arrays.start] : self._starts[arrays.stop]]

    def store(self, arrays: Sequence[Any], first: int = 0) -> None:
        """Copy the arrays in, from the place `first` on. None stands for zeros."""
        present = {}
        for i, array in enumerate(arrays, first):
            if array is None:
                self.part(range(i, i + 1))[...] = 0
            else:
                present[i] = array
        self.learner.assign([self.views[i] for i in present], list(present.values()))

    def load_into(self, arrays: Sequence[Any]) -> None:
        """Copy the last `len(arrays)` arrays out."""
        self.learner.assign(arrays, self.views[len(self.views) - len(arrays) :])
