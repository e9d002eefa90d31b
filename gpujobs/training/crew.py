"""Who carries the driver's orders to the replicas."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gpujobs.devices import Placement
from gpujobs.errors import JobError
from gpujobs.grouping import groupby
from gpujobs.log.progress import note
from gpujobs.training.orders import Export, Order, PackedRecipe, Report, State, Step

RERUNS = 2
"""How often workers may die without the run getting any further."""


class Setback(Exception):
    """The replicas' state is lost, and the run must go back to its last checkpoint."""


@dataclass
class Hooks:
    note: Callable[[str], None] = note
    while_waiting: Callable[[], None] = field(default=lambda: None)


class Crew(ABC):
    depth = 2
    """How many orders may be unanswered. With two, a replica finds its next batch waiting."""

    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.hooks = Hooks()
        self._deaths, self._furthest = 0, -1

    @property
    def pieces_per_step(self) -> int:
        return len(self.placements)

    @abstractmethod
    def start(self, recipe: PackedRecipe, state: State, preload: tuple[str, ...]) -> None:
        """Make the replicas, afresh if there were some."""

    @abstractmethod
    def send(self, order: Order) -> None: ...

    @abstractmethod
    def receive(self) -> Report:
        """The answer to an order. Steps are answered in the order of their updates."""

    def close(self, grace: float) -> None:  # noqa: B027
        """End the workers, if they are ours."""

    def deal(self, order: Order) -> list[Order]:
        """The order for each rank."""
        if isinstance(order, Export):
            return [order] * len(self.placements)
        return [replace(order, pieces=own) for own in groupby(order.pieces, len(self.placements))]

    def count_death(self, placement: Placement, ending: str, order: Order | None) -> None:
        """Give up when workers keep dying at one place."""
        step = order.index if isinstance(order, Step) else self._furthest
        self._deaths = 1 if step > self._furthest else self._deaths + 1
        self._furthest = max(self._furthest, step)
        if self._deaths > RERUNS:
            raise JobError(
                f"{subject(order)} failed on {placement.label}: its process {ending}, "
                f"and workers have now died {self._deaths} times without getting further",
                step,
                placement.label,
            )


def subject(order: Order | None) -> str:
    """What an error message calls the work that failed."""
    if isinstance(order, Step):
        return f"step {order.index}"
    return "training" if order is None else "saving" if isinstance(order, Export) else "validation"
