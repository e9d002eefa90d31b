"""What a loss gives for a piece of a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

Loss = Callable[..., Any]
"""Gives a mean over samples, `(sum, count)`, or `(sum, None)` for a loss that is meant to be a plain sum."""


class CountingLoss(Protocol):
    """Gives the loss, and the output of `forward()`.

    A loss that is found to be a mean over something else than samples becomes `(sum, count)` or a `Mean`.
    """

    by_sample: bool
    """Whether the last call showed that no sample has a part in another's term. Often that can't be seen."""

    operations: int
    """How many the loss made in the last call. Another number may mean that it has a new term."""

    def __call__(self, forward: Callable[[], Any], x: Any, *targets: Any) -> tuple[Any, Any]: ...


@dataclass(frozen=True)
class Mean:
    """A loss that is a mean over `count` things. Without one, it mixes means that have the counts `parts`."""

    value: Any
    count: float | None
    parts: tuple[Any, ...] = ()
    divisor: float | None = None
    """What the sum was divided by, where that isn't the count, as when it is kept from zero."""

    def total_per_value(self, samples: int) -> float:
        return samples if self.count is None else self.count if self.divisor is None else self.divisor
