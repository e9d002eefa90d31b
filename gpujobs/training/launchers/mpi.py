"""Replicas in the ranks of an MPI job. Rank 0 is the driver as well."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

from gpujobs.comm import mpi
from gpujobs.comm.group import Group
from gpujobs.comm.mailbox import RankGone
from gpujobs.devices import DeviceList, Placement
from gpujobs.errors import InputError
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.training.history import History
from gpujobs.training.launchers.base import Launcher, failure_of
from gpujobs.training.messages import Message, PackedSpec, ReplicaSpec, Reply, State
from gpujobs.training.start_run import TrainingCall
from gpujobs.training.strategies import Strategy, open_strategy


def train_on_mpi(sitting: TrainingCall, device_list: DeviceList, threads: int | None) -> History:
    """Only rank 0 reads the loader. At the end, every rank's model and optimizer hold the result."""
    if sitting.spec.strategy == "async":
        raise InputError("strategy='async' runs on one machine; under MPI use 'sync' or 'average'")
    learner = sitting.spec.learner
    with mpi.joined(device_list, threads) as job:
        crew = MpiLauncher(team := job.world.team(), job.placements)
        if team.rank == 0:
            history, state = sitting.run(crew)
            crew.dismiss((history, state, learner.settings()))
        else:
            # A launcher signals every rank. Rank 0 needs the others in order to save, and then ends them.
            with Interrupts(math.inf).held_back():
                history, state, settings = crew.follow()
            learner.load_state(state)
            learner.change_settings(settings)
    return history


class MpiLauncher(Launcher):
    """Rank 0 calls the methods of a crew and then `dismiss`; the others call `follow`."""

    depth = 1

    def __init__(self, team: Group, placements: list[Placement]) -> None:
        super().__init__(placements)
        self._team, self._stack = team, ExitStack()
        self._answers: deque[Reply] = deque()
        self._strategy: Strategy

    def prepare(self, recipe: ReplicaSpec) -> None:
        """The ranks are running already."""

    def start(self, recipe: ReplicaSpec, state: State) -> None:
        self._join(*self._tell([(recipe.pack(), state)] * self._team.size))

    def send(self, order: Message) -> None:
        self._answers.append(reduce(Reply.merge, self._obey(self._tell(self.deal(order)))))

    def receive(self) -> Reply:
        return self._answers.popleft()

    def dismiss(self, result: Any) -> None:
        self._tell([[result]] * self._team.size)

    def follow(self) -> Any:
        """Obey rank 0 until it dismisses the crew, and return the result that it gives."""
        with self._stack:
            while not isinstance(message := self._tell([]), list):
                if isinstance(message, tuple):
                    self._join(*message)
                else:
                    self._obey(message)
        return message[0]

    def close(self, grace: float) -> None:
        self._stack.close()

    def _tell(self, messages: list[Any]) -> Any:
        """A tuple starts the replica, a list holds the run's result, and anything else is an order."""
        own = messages[0] if messages else None
        received = self._team.deliver("orders", dict(enumerate(messages[1:], start=1)))
        return received.get(0, own)

    def _join(self, recipe: PackedSpec, state: State) -> None:
        with self._blame(None):
            self._strategy = self._stack.enter_context(open_strategy(self._team, recipe, state))

    def _obey(self, order: Message) -> list[Reply]:
        with self._blame(order):
            report = self._strategy.handle(order)
        others = self._team.deliver("reports", {0: report} if self._team.rank else {})
        return [report, *others.values()]

    @contextmanager
    def _blame(self, order: Message | None) -> Iterator[None]:
        """Raise what a local worker's failure would be."""
        try:
            yield
        except RankGone:
            raise
        except Exception as error:
            raise failure_of(Failure.of(error), order, self.placements[self._team.rank].label) from error
