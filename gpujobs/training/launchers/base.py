"""Who carries the driver's orders to the replicas."""

import math
import signal
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from gpujobs.comm.local_ranks import refusal_in
from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError, JobError
from gpujobs.grouping import groupby
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.forkserver import warm_up
from gpujobs.scheduler.workers.preload import Preload, frameworks_in, preload_for
from gpujobs.text import note
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, State, Step

RERUNS = 2
"""How often one order is given again after it has lost a worker."""
TICK = 0.25
"""Seconds between two looks at held-back signals while workers are waited for."""


class ReplicasLost(Exception):
    """The replicas' state is lost, and the run must go back to its last checkpoint."""


@dataclass
class Hooks:
    note: Callable[[str], None] = note
    while_waiting: Callable[[], None] = field(default=lambda: None)


class Launcher(ABC):
    depth = 2
    """How many orders may be unanswered. With two, a replica finds its next batch waiting."""

    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.hooks = Hooks()
        self._deaths: Counter[object] = Counter()
        self._latest_step = -1

    @property
    def pieces_per_step(self) -> int:
        return len(self.placements)

    def preload(self, recipe: ReplicaSpec) -> Preload:
        frameworks = frameworks_in(recipe.learner.model, training=True)
        return preload_for(self.placements, [type(self).__module__, *frameworks])

    def prepare(self, recipe: ReplicaSpec) -> None:
        """Begin the workers' imports, so that they pass while the loader makes its first batch."""
        warm_up(self.preload(recipe))

    @abstractmethod
    def start(self, recipe: ReplicaSpec, state: State) -> None:
        """Make the replicas, afresh if there were some, from the caller's objects and then `state`."""

    @abstractmethod
    def send(self, order: Message) -> None:
        """The order's arrays are not read after this."""

    @abstractmethod
    def receive(self) -> Reply:
        """The answer to an order. Steps are answered in the order of their updates."""

    def close(self, grace: float) -> None:  # noqa: B027
        """End the workers, if they are ours."""

    def deal(self, order: Message) -> list[Message]:
        """The order for each rank."""
        if isinstance(order, Export):
            return [order] * len(self.placements)
        return [replace(order, pieces=own) for own in groupby(order.pieces, len(self.placements))]

    def note_place(self, order: Message) -> None:
        if isinstance(order, Step):
            self._latest_step = order.index

    def count_death(self, label: str, ending: str, order: Message | None) -> None:
        """Give up when workers keep dying at one place."""
        place = order.index if isinstance(order, Step) else (self._latest_step, label)
        self._deaths[place] += 1
        if self._deaths[place] > RERUNS:
            reason = f"its process {ending}, and workers have now died {RERUNS + 1} times at this point"
            raise failure_of(Failure(reason), order, label)


def failure_of(failure: Failure, order: Message | None, label: str) -> GpujobsError:
    """The error that the caller sees when a replica has failed at an order."""
    error = failure.error(order.index if isinstance(order, Step) else -1, label)
    error.args = (f"{_subject(order)} failed on {label}: {failure.reason}",)
    return refusal_in(error)


def _subject(order: Message | None) -> str:
    if isinstance(order, Step):
        return f"step {order.index}"
    return "training" if order is None else "saving" if isinstance(order, Export) else "validation"


def check_loss(report: Reply, placements: list[Placement], place: str = "") -> None:
    """Stop at a step whose loss is not finite. Its update was not made."""
    assert report.step is not None
    for index, piece in sorted(report.scores.items()):
        if not math.isfinite(loss := piece["loss"][0]):
            label = placements[report.rank_of(index)].label
            raise JobError(
                f"the loss is {loss} at step {report.step}{place} on {label}; "
                "check that batch for NaN, lower the learning rate, or set clip_norm",
                report.step,
                label,
            )


@contextmanager
def reporting_failure(channel: Channel) -> Iterator[None]:
    """Around all that a worker does: what it raises goes to the caller, which then ends the worker."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals us too, but the caller needs us to save
    try:
        yield
    except (Exception, SystemExit) as error:
        # Once the caller has closed the channel, this raises the EOFError that ends a worker quietly.
        channel.send(Failure.of(error))
        while True:
            channel.recv()
