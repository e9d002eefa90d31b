"""Replicas in workers on this machine. When one dies, the others' state carries the run on."""

import signal
from collections import deque
from dataclasses import dataclass
from functools import reduce
from typing import NoReturn

from gpujobs.comm.mailbox import RankGone
from gpujobs.comm.ranks import Ranks, rank_error, refusal_in
from gpujobs.comm.team import World, on_separate_cards
from gpujobs.devices import Placement
from gpujobs.scheduler import worker
from gpujobs.scheduler.channel import Channel
from gpujobs.scheduler.failures import Failure
from gpujobs.training.crew import Crew, Setback, subject
from gpujobs.training.orders import Order, PackedRecipe, Report, State, Step
from gpujobs.training.strategies import joining

TICK = 0.25
_HAND_OVER = "hand over"


@dataclass(frozen=True)
class _Stranded:
    """A rank's answer once another has vanished. Its replica is as it was before the step."""

    failure: Failure


class _Died(Exception):
    def __init__(self, who: worker.Worker) -> None:
        self.who = who


class LocalCrew(Crew):
    def __init__(self, placements: list[Placement]) -> None:
        super().__init__(placements)
        self._ranks: Ranks | None = None
        self._pending: deque[Order] = deque()
        self._answered: deque[Report] = deque()
        """Steps that were finished before the workers were replaced."""
        self._replies: list[deque[Report | _Stranded]] = []

    def start(self, recipe: PackedRecipe, state: State, preload: tuple[str, ...]) -> None:
        self.close(grace=0)
        self._recipe, self._preload = recipe, preload
        self._pending.clear()
        self._replies = [deque() for _ in self.placements]
        self._ranks = Ranks(self.placements, _serve, (__name__, *preload))
        self._workers = self._ranks.workers
        for each in self._workers:
            each.send((recipe, state))

    def send(self, order: Order) -> None:
        self._pending.append(order)
        for each, own in zip(self._workers, self.deal(order), strict=True):
            each.send(own)

    def receive(self) -> Report:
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

    def _await_replies(self, workers: list[worker.Worker], count: int) -> None:
        while any(len(self._replies[each.placement.rank]) < count for each in workers):
            self.hooks.while_waiting()
            for ready in worker.wait(workers, TICK):
                try:
                    reply = ready.recv()
                except EOFError:
                    raise _Died(ready) from None
                if isinstance(reply, Failure):
                    self._fail(ready, reply)
                self._replies[ready.placement.rank].append(reply)

    def _fail(self, who: worker.Worker, failure: Failure) -> NoReturn:
        place = min(len(self._replies[who.placement.rank]), len(self._pending) - 1)
        order = self._pending[place] if self._pending else None
        index = order.index if isinstance(order, Step) else -1
        raise refusal_in(rank_error(failure, subject(order), index, who.placement))

    def _recover(self, dead: worker.Worker) -> None:
        ending = dead.reap()
        self.count_death(dead.placement, ending, self._pending[0])
        # A rank that waits within NCCL can't be called back.
        on_nccl = on_separate_cards([placement.card for placement in self.placements])
        state = None if on_nccl else self._rescue([each for each in self._workers if each is not dead])
        if state is None:
            self.hooks.note(f"{dead.placement.label} {ending}; going back to the last checkpoint")
            raise Setback
        self.hooks.note(f"{dead.placement.label} {ending}; carrying on with a new one")
        unfinished = list(self._pending)
        self.start(self._recipe, state, self._preload)
        for order in unfinished:
            self.send(order)

    def _rescue(self, survivors: list[worker.Worker]) -> State | None:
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
            return handed.state if isinstance(handed, Report) else None
        return None

    def _finished_steps(self, who: worker.Worker) -> int:
        replies = self._replies[who.placement.rank]
        return sum(isinstance(reply, Report) and reply.step is not None for reply in replies)


def _merged(replies: list[Report | _Stranded]) -> Report:
    return reduce(Report.merge, (reply for reply in replies if isinstance(reply, Report)))


def _serve(channel: Channel, world: World) -> None:
    # Slurm signals every process, and the parent needs its workers in order to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    stranded = None
    try:
        recipe, state = channel.recv()
        with joining(recipe, state, world.team()) as strategy:
            del recipe, state
            while True:
                if (order := channel.recv()) == _HAND_OVER:
                    channel.send(Report(state=strategy.replica.state()))
                    continue
                try:
                    channel.send(stranded or strategy.obey(order))
                except RankGone as error:
                    channel.send(stranded := _Stranded(Failure.of(error)))
    except (Exception, SystemExit) as error:
        # Once the parent has closed the channel, this raises the EOFError that ends a worker quietly.
        channel.send(Failure.of(error))
        while True:
            channel.recv()
