"""A launcher starts the replicas, and carries the training loop's messages to them."""

import math
import signal
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError, InputError, JobError
from gpujobs.grouping import groupby
from gpujobs.scheduler.batch_slots import Region
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.forkserver import warm_up
from gpujobs.scheduler.workers.preload import Preload, frameworks_in, preload_for
from gpujobs.scheduler.workers.process import Death
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.text import note
from gpujobs.training.messages import Export, Inspect, Message, ReplicaSpec, Reply, Score, State, Step

RERUNS = 2
"""How often one message is sent again after a worker has died on it."""
TICK = 0.25
"""Seconds between two checks for held-back signals, while waiting for workers."""


class ReplicasLost(Exception):
    """The replicas' state is lost, and the run must go back to its last checkpoint."""


class Launcher(ABC):
    depth = 2
    """How many messages may be unanswered. With two, a replica finds its next batch waiting."""

    def __init__(self, placements: list[Placement]) -> None:
        self.placements = placements
        self.note: Callable[[str], None] = note
        self.interrupts = Interrupts(math.inf)
        self._deaths: Counter[object] = Counter()
        self._latest_step = -1

    @property
    def pieces_per_step(self) -> int:
        return len(self.placements)

    def preload(self, spec: ReplicaSpec) -> Preload:
        frameworks = frameworks_in(spec.learner.model, training=True)
        return preload_for(self.placements, [type(self).__module__, *frameworks])

    def prepare(self, spec: ReplicaSpec) -> None:
        """Begin the workers' imports, so that they pass while the loader makes its first batch."""
        warm_up(self.preload(spec))

    @abstractmethod
    def start(self, spec: ReplicaSpec, state: State) -> None:
        """Make the replicas, afresh if there were some, from the caller's objects and then `state`."""

    @abstractmethod
    def send(self, message: Message, regions: Sequence[Region] = ()) -> None:
        """The caller may reuse the message's arrays once this returns, except those in `regions`."""

    @abstractmethod
    def receive(self) -> Reply:
        """The answer to a message. Steps are answered in the order of their updates."""

    def close(self, grace: float) -> None:  # noqa: B027
        """End the workers, if they are ours."""

    def split(self, message: Message) -> list[Message]:
        """The message for each rank."""
        if isinstance(message, Export):
            return [message] * len(self.placements)
        if isinstance(message, Inspect):
            return [message, *[replace(message, pieces=[])] * (len(self.placements) - 1)]
        return [replace(message, pieces=own) for own in groupby(message.pieces, len(self.placements))]

    def remember_step(self, message: Message) -> None:
        if isinstance(message, Step):
            self._latest_step = message.index

    def count_death(self, label: str, death: Death, message: Message | None) -> None:
        """Give up when workers keep dying at the same step, or between the same two steps."""
        place = message.index if isinstance(message, Step) else (self._latest_step, label)
        self._deaths[place] += 1
        if self._deaths[place] > RERUNS:
            reason = f"its process {death}, and workers have now died {RERUNS + 1} times at this point"
            raise failure_of(Failure(reason), message, label)


def failure_of(failure: Failure, message: Message | None, label: str) -> GpujobsError:
    """The error that the caller sees when a replica has failed on a message."""
    if isinstance(message, Step):
        error = failure.error(message.index, label, f"step {message.index}")
    else:
        subject = (
            "saving"
            if isinstance(message, Export)
            else "validation"
            if isinstance(message, Score)
            else "training"
        )
        error = failure.error(-1, label, subject)
    return error.__cause__ if isinstance(error.__cause__, InputError) else error  # the caller's own mistake


def check_loss(reply: Reply, placements: list[Placement], place: str = "") -> None:
    """Stop at a step whose loss is not finite. Its update was not made."""
    assert reply.step is not None
    for index, piece in sorted(reply.scores.items()):
        if not math.isfinite(loss := piece["loss"][0]):
            rank = next((work.rank for work in reply.work if index in work.pieces), 0)
            label = placements[rank].label
            raise JobError(
                f"the loss is {loss} at step {reply.step}{place} on {label}; "
                "check that batch for NaN, lower the learning rate, or set clip_norm",
                reply.step,
                label,
            )


@contextmanager
def reporting_failure(channel: Channel) -> Iterator[None]:
    """Send whatever a worker raises to the caller, and then wait for the caller to end the worker."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm signals us too, but the caller needs us to save
    try:
        yield
    except (Exception, SystemExit) as error:
        # Once the caller has closed the channel, this raises the EOFError that ends a worker quietly.
        channel.send(Failure.of(error))
        while True:
            channel.recv()
