"""Replicas in the ranks of an MPI job. Rank 0 also runs the training loop."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from typing import Any, NamedTuple

from gpujobs.comm import mpi
from gpujobs.comm.group import Group
from gpujobs.comm.mailbox import RankGone
from gpujobs.devices import DeviceList, Placement
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.scheduler.batch_slots import Region, Slot, SlotReader, SlotValue
from gpujobs.scheduler.shared_memory import Segment, attach
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.training.history import History
from gpujobs.training.launchers.base import Launcher, failure_of
from gpujobs.training.messages import Message, PackedSpec, ReplicaSpec, Reply, State
from gpujobs.training.strategies import open_strategy


class _Start(NamedTuple):
    packed: PackedSpec
    state: State


class _Finish(NamedTuple):
    history: History
    state: State
    settings: Settings
    groups: list[list[str]]


def train_on_mpi(
    run: Callable[[Launcher], tuple[History, State]],
    spec: ReplicaSpec,
    device_list: DeviceList,
    threads: int | None,
) -> History:
    """Only rank 0 calls `run`. At the end, every rank's model and optimizer hold the result."""
    if spec.strategy == "async":
        raise InputError("strategy='async' runs on one machine; under MPI use 'sync' or 'average'")
    with mpi.joined(device_list, threads) as (group, placements):
        launcher = MpiLauncher(group, placements)
        if group.rank == 0:
            history, state = run(launcher)
            launcher.scatter(
                [_Finish(history, state, spec.learner.settings(), spec.learner.groups())] * group.size
            )
        else:
            # Rank 0 needs the others in order to save, and then ends them.
            with launcher.interrupts.held_back():
                history, state, settings, groups = launcher.follow()
            spec.learner.add_groups(groups)
            spec.learner.load_state(state)
            spec.learner.change_settings(settings)
        _share_base(group, spec.learner, state["base"])
    return history


def _share_base(group: Group, learner: Learner, base: dict[str, str]) -> None:
    """The state leaves these weights out, and only a rank whose script made other ones needs rank 0's."""
    if not base:
        return
    same = group.exchange("comparing the bases", learner.digests(base) == base)
    lacking = [rank for rank, has in enumerate(same) if not has]
    if lacking and group.rank == 0:
        group.deliver("the base", dict.fromkeys(lacking, learner.weights()))
    elif lacking and (sent := group.deliver("the base", {})):
        learner.load_weights(sent[0])


def _neighbours(group: Group) -> list[int]:
    """On rank 0: the ranks that can map its memory, itself included. A host's name wouldn't prove that."""
    own, token = Segment(16), os.urandom(16)
    own.memory[:] = token
    address, token = group.exchange("finding neighbours", (own.address, token))[0]
    near = False
    with suppress(OSError):
        near = attach(address, len(token)).memory[:] == token
    answers = group.exchange("finding neighbours", near)
    return [rank for rank, answer in enumerate(answers) if answer and group.rank == 0]


class MpiLauncher(Launcher):
    """Rank 0 uses it as any launcher, and the other ranks call `follow`.

    A reply is gathered after the next message has been handled, so that the GPUs have work meanwhile.
    """

    def __init__(self, group: Group, placements: list[Placement]) -> None:
        super().__init__(placements)
        self._group, self._stack = group, ExitStack()
        self._answers: deque[Reply] = deque()
        self._held: Reply | None = None
        neighbours, self._slot_reader = _neighbours(group), SlotReader()
        self._slots = deque({rank: Slot() for rank in neighbours} for _ in range(self.depth))

    def prepare(self, spec: ReplicaSpec) -> None:
        """The ranks are running already."""

    def start(self, spec: ReplicaSpec, state: State) -> None:
        self._start(self.scatter([_Start(spec.pack(), state)] * self._group.size))

    def send(self, message: Message, regions: Sequence[Region] = ()) -> None:
        shares: list[Any] = self.split(message)
        self._slots.rotate()
        for rank, slot in self._slots[0].items():
            shares[rank] = slot.put(shares[rank], regions=regions)
        self._handle(self.scatter(shares))

    def receive(self) -> Reply:
        if not self._answers:
            self._handle(self.scatter([None] * self._group.size))
        return self._answers.popleft()

    def follow(self) -> _Finish:
        """Do what rank 0 asks, until it sends the run's result."""
        with self._stack:
            while not isinstance(message := self._group.deliver("training", {})[0], _Finish):
                if isinstance(message, _Start):
                    self._start(message)
                else:
                    self._handle(message)
        return message

    def close(self, grace: float) -> None:
        self._stack.close()

    def scatter(self, messages: list[Any]) -> Any:
        """On rank 0: send each other rank its message, and return its own, which needs no copy."""
        self._group.deliver("training", dict(enumerate(messages[1:], start=1)))
        return messages[0]

    def _start(self, start: _Start) -> None:
        self._stack.close()
        with self._as_local_failure(None):
            self._strategy = self._stack.enter_context(open_strategy(self._group, *start))

    def _handle(self, sent: Message | SlotValue | None) -> None:
        """None asks only for the reply that is held back."""
        message = self._slot_reader.take(sent) if isinstance(sent, SlotValue) else sent
        with self._as_local_failure(message):
            due, self._held = self._held, self._strategy.handle(message) if message else None
            due = due and due.fetch()
        if due and self._group.rank:
            try:
                self.interrupts.deliver()
            except (SystemExit, KeyboardInterrupt) as stop:
                due.stop = stop
            self._group.deliver("replies", {0: due})
        elif due:
            own = due if due.state else copy.deepcopy(due)  # its scores may hold views of a slot
            self._answers.append(reduce(Reply.merge, self._group.deliver("replies", {}).values(), own))
            if asked := self._answers[-1].stop:
                self.interrupts.ask_to_stop(asked)

    @contextmanager
    def _as_local_failure(self, message: Message | None) -> Iterator[None]:
        """Raise the error that a local worker's failure would give."""
        try:
            yield
        except RankGone:
            raise
        except Exception as error:
            raise failure_of(Failure.of(error), message, self.placements[self._group.rank].label) from error
