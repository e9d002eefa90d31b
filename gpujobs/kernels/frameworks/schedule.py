"""The base of the learning-rate schedules, ours and the frameworks'."""

from collections.abc import Sequence
from typing import Any


class Schedule:
    """A constant rate, and the base of the others."""

    kind = "Schedule"
    """The name under which checkpoints keep its state. It must never change."""

    def factor(self, position: Any) -> float:
        return 1.0

    def after_step(self) -> None:
        """Called once a step has been given its rate."""

    def after_epoch(self, score: float, stale: int) -> None:
        """`score` is the monitored one, and `stale` the number of epochs since its best."""

    def state(self) -> Any:
        return None

    def load(self, state: Any) -> None:
        """Take what `state` returned on a schedule of the same `kind`."""

    def catch_up(self, steps: int, scores: Sequence[float]) -> bool:
        """In place of `load`, for an edited schedule: go through the run so far. Returns whether it did."""
        return False
