"""Learning-rate schedules. They run in the caller's process, and the rate travels with each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError, whole_number
from gpujobs.kernels.frameworks.schedule import Schedule


@dataclass(frozen=True)
class Position:
    """Where a step lies in its run. A schedule function maps this to a factor on the learning rate."""

    step: int
    epoch: int
    fraction: float
    """How much of the run's steps or of its time is used, whichever is more, from 0 to 1."""


@dataclass(frozen=True)
class Plateau:
    """Multiplies the learning rate by `factor` after every `patience` epochs without a better score."""

    factor: float = 0.1
    patience: int = 10

    def __post_init__(self) -> None:
        whole_number("patience", self.patience)
        if not 0 < self.factor < 1:
            raise InputError(f"a plateau's factor must lie between 0 and 1, not {self.factor!r}")


class _ByPosition(Schedule):
    kind = "_ByPosition"

    def __init__(self, function: Callable[[Position], float]) -> None:
        self._function = function

    def factor(self, position: Position) -> float:
        factor: Any = self._function(position)
        if not hasattr(factor, "__float__") or not 0 <= factor < math.inf:
            raise InputError(f"the schedule must give a factor of 0 or more, not {factor!r} (at {position})")
        return float(factor)


class _OnPlateau(Schedule):
    kind = "_OnPlateau"

    def __init__(self, plateau: Plateau) -> None:
        self._plateau, self._factor = plateau, 1.0

    def factor(self, position: Position) -> float:
        return self._factor

    def after_epoch(self, score: float, stale: int) -> None:
        if stale and stale % self._plateau.patience == 0:
            self._factor *= self._plateau.factor

    def state(self) -> Any:
        return self._factor

    def load(self, state: Any) -> None:
        self._factor = state


_NAMED = {
    "cosine": lambda position: (1 + math.cos(math.pi * position.fraction)) / 2,
    "linear": lambda position: 1 - position.fraction,
}


def schedule_for(option: Any) -> Schedule:
    if option is None:
        return Schedule()
    if isinstance(option, Plateau):
        return _OnPlateau(option)
    function = _NAMED.get(option) if isinstance(option, str) else option
    if not callable(function) or isinstance(function, type):
        raise InputError(
            f"schedule must be 'cosine', 'linear', a Plateau(), a function of the position "
            f"or a PyTorch scheduler, not {option!r}"
        )
    return _ByPosition(function)
