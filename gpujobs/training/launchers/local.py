"""Replicas in workers on this machine. When one dies, the others' state carries the run on."""

from collections import deque
from dataclasses import dataclass
from functools import reduce
from typing import NoReturn

from gpujobs.comm.group import World, on_separate_gpus
from gpujobs.comm.local_ranks import LocalRanks
from gpujobs.comm.mailbox import RankGone
from gpujobs.devices import Placement
from gpujobs.scheduler.workers import process
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.training.launchers.base import TICK, Launcher, ReplicasLost, failure_of, reporting_failure
from gpujobs.training.messages import Message, ReplicaSpec, Reply, State
from gpujobs.training.slots import Slot, SlotReader, Ticket
from gpujobs.training.strategies import open_strategy

_HAND_OVER = "hand over"


@dataclass(frozen=True)
class _Stranded:
    """A rank's answer once another has vanished. Its replica is as it was before the step."""

    failure: Failure


class _Died(Exception):
    def __init__(self, who: process.Worker) -> None:
        self.who = who


class LocalLauncher(Launcher):
    def __init__(self, placements: list[Placement]) -> None:
        super().__init__(placements)
        self._ranks: LocalRanks | None = None
        self._pending: deque[tuple[Message, list[Ticket]]] = deque()
        self._slots = deque([Slot() for _ in placements] for _ in range(self.depth))
        self._answered: deque[Reply] = deque()
        """Steps that were finished before the workers were replaced."""
        self._replies: list[deque[Reply | _Stranded]] = []

    def start(self, recipe: ReplicaSpec, state: State) -> None:
        self._packed, self._preload = recipe.pack(), self.preload(recipe)
        self._pending.clear()
        self._answered.clear()
        self._start_workers(state)

    def send(self, order: Message) -> None:
        self.note_place(order)
        self._slots.rotate()
        tickets = [slot.put(own) for slot, own in zip(self._slots[0], self.deal(order), strict=True)]
        self._pending.append((order, tickets))
        self._hand_out(tickets)

    def receive(self) -> Reply:
        while not self._answered:
            try:
                self._await_replies(self._workers, 1)
                replies = [queue.popleft() for queue in self._replies]
                for each, reply in zip(self._workers, replies, strict=True):
                    if isinstance(reply, _Stranded):
                        self._fail(each, reply.failure)
            except _Died as death:
                self._recover(death.who)
            else:
                self._pending.popleft()
                return _merged(replies)
        return self._answered.popleft()

    def close(self, grace: float) -> None:
        if self._ranks:
            self._ranks.close(grace)
            self._ranks = None

    def _start_workers(self, state: State) -> None:
        self.close(grace=0)
        self._replies = [deque() for _ in self.placements]
        self._ranks = LocalRanks(self.placements, _serve, self._preload)
        self._workers = self._ranks.workers
        for each in self._workers:
            each.send((self._packed, state))

    def _hand_out(self, tickets: list[Ticket]) -> None:
        for each, ticket in zip(self._workers, tickets, strict=True):
            each.send(ticket)

    def _await_replies(self, workers: list[process.Worker], count: int) -> None:
        while any(len(self._replies[each.placement.rank]) < count for each in workers):
            self.hooks.while_waiting()
            for ready in process.wait(workers, TICK):
                try:
                    reply = ready.recv()
                except EOFError:
                    raise _Died(ready) from None
                if isinstance(reply, Failure):
                    self._fail(ready, reply)
                self._replies[ready.placement.rank].append(reply)

    def _fail(self, who: process.Worker, failure: Failure) -> NoReturn:
        raise failure_of(failure, self._order_of(who), who.placement.label)

    def _order_of(self, who: process.Worker) -> Message:
        """The first that it hasn't answered, or else the last."""
        return self._pending[min(len(self._replies[who.placement.rank]), len(self._pending) - 1)][0]

    def _recover(self, dead: process.Worker) -> None:
        ending = dead.reap()
        self.count_death(dead.placement.label, ending, self._order_of(dead))
        # A rank that waits within NCCL can't be called back.
        on_nccl = on_separate_gpus([placement.gpu for placement in self.placements])
        state = None if on_nccl else self._rescue([each for each in self._workers if each is not dead])
        if state is None:
            raise ReplicasLost(f"{dead.placement.label} {ending}")
        self.hooks.note(f"{dead.placement.label} {ending}; carrying on with a new one")
        self._start_workers(state)
        for _, tickets in self._pending:
            self._hand_out(tickets)

    def _rescue(self, survivors: list[process.Worker]) -> State | None:
        """The state of the survivor that got furthest, whose finished steps become answers."""
        assert self._ranks
        self._ranks.pipes.sound_alarm()
        while survivors:
            try:
                self._await_replies(survivors, len(self._pending))
                donor = max(survivors, key=self._finished_steps)
                finished, replies = self._finished_steps(donor), self._replies[donor.placement.rank]
                donor.send(_HAND_OVER)
                self._await_replies([donor], len(self._pending) + 1)
            except _Died as death:
                survivors.remove(death.who)
                continue
            handed = replies.pop()
            for _ in range(finished):
                self._pending.popleft()
                self._answered.append(_merged([queue.popleft() for queue in self._replies if queue]))
            return handed.state if isinstance(handed, Reply) else None
        return None

    def _finished_steps(self, who: process.Worker) -> int:
        replies = self._replies[who.placement.rank]
        return sum(isinstance(reply, Reply) and reply.step is not None for reply in replies)


def _merged(replies: list[Reply | _Stranded]) -> Reply:
    return reduce(Reply.merge, (reply for reply in replies if isinstance(reply, Reply)))


def _serve(channel: Channel, world: World) -> None:
    stranded, slots = None, SlotReader()
    with reporting_failure(channel), open_strategy(world.team(), *channel.recv()) as strategy:
        while True:
            if (ticket := channel.recv()) == _HAND_OVER:
                channel.send(Reply(state=strategy.replica.state()))
                continue
            try:
                channel.send(stranded or strategy.handle(slots.take(ticket)))
            except RankGone as error:
                channel.send(stranded := _Stranded(Failure.of(error)))
