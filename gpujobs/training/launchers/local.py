"""Replicas in workers on this machine. When one dies, the others' state carries the run on."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from gpujobs.comm.group import World, on_separate_gpus
from gpujobs.comm.local_ranks import LocalRanks
from gpujobs.comm.mailbox import RankGone
from gpujobs.devices import Placement
from gpujobs.scheduler.batch_slots import Region, Slot, SlotReader, SlotValue
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.process import GRACE, Death, Worker, receive
from gpujobs.training.launchers.base import TICK, Launcher, ReplicasLost, failure_of, reporting_failure
from gpujobs.training.messages import Message, ReplicaSpec, Reply, State
from gpujobs.training.strategies import open_strategy

_SEND_STATE = "send state"
MOST_QUEUED = 6
"""A socket holds this many of the largest packets, so sending never waits for a rank that is stuck."""
QUEUED_SECONDS = 0.02
"""The work to keep queued beyond the next steps: longer than a busy machine leaves the caller waiting."""


@dataclass(frozen=True)
class _Aborted:
    """A rank's answer to every message once another rank is gone. Its replica is as before the step."""

    failure: Failure


class LocalLauncher(Launcher):
    def __init__(self, placements: list[Placement]) -> None:
        super().__init__(placements)
        self._ranks: LocalRanks | None = None
        self._pending: deque[tuple[Message, list[Any], list[Slot]]] = deque()
        self._free: list[list[Slot]] = []
        self._answered: deque[Reply] = deque()
        """Steps that were finished before the workers were replaced."""
        self._replies: list[deque[Reply | _Aborted]] = []

    def start(self, spec: ReplicaSpec, state: State) -> None:
        if not self._pending:
            self.close(GRACE)
        self._packed, self._preload = spec.pack(), self.preload(spec)
        self._pending.clear()
        self._answered.clear()
        self._start_workers(state)

    def send(self, message: Message, regions: Sequence[Region] = ()) -> None:
        self.remember_step(message)
        if not self._pending:  # the next steps may be of another kind, and slower
            self.depth = Launcher.depth
        slots = self._free.pop() if self._free else [Slot() for _ in self.placements]
        shares = zip(slots, self.split(message), strict=True)
        # As plain tuples, which spare both sides the lookup of a class.
        values = [tuple(slot.put(own, regions=regions)) for slot, own in shares]
        self._pending.append((message, values, slots))
        self._send_each(values)

    def receive(self) -> Reply:
        while not self._answered:
            if dead := self._await_replies(self._workers, 1):
                self._recover(dead)
                continue
            replies = [queue.popleft() for queue in self._replies]
            for worker, reply in zip(self._workers, replies, strict=True):
                if isinstance(reply, _Aborted):
                    raise failure_of(reply.failure, self._message_of(worker), worker.placement.label)
            self._free.append(self._pending.popleft()[2])
            self.depth = _depth_after(merged := _merged(replies))
            return merged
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
        self._send_each([(self._packed, state)] * len(self._workers))

    def _send_each(self, messages: list[Any]) -> None:
        for worker, message in zip(self._workers, messages, strict=True):
            worker.send(message)

    def _await_replies(self, workers: list[Worker], count: int) -> Worker | None:
        """Wait until each has `count` replies, or until one dies, which is then returned."""
        while any(len(self._replies[each.placement.rank]) < count for each in workers):
            self.interrupts.deliver_if_overdue()
            for worker, reply in receive(workers, TICK):
                if isinstance(reply, Death):
                    return worker
                if isinstance(reply, Failure):
                    raise failure_of(reply, self._message_of(worker), worker.placement.label)
                self._replies[worker.placement.rank].extend(reply)
        return None

    def _message_of(self, worker: Worker) -> Message:
        """The first message that it hasn't answered, or else the last."""
        return self._pending[min(len(self._replies[worker.placement.rank]), len(self._pending) - 1)][0]

    def _recover(self, dead: Worker) -> None:
        self.count_death(dead.placement.label, dead.kill(), self._message_of(dead))
        # A rank that waits within NCCL can't be interrupted.
        on_nccl = on_separate_gpus([placement.gpu for placement in self.placements])
        state = None if on_nccl else self._latest_state([each for each in self._workers if each is not dead])
        if state is None:
            raise ReplicasLost(f"{dead.placement.label} {dead.death}")
        self.note(f"{dead.placement.label} {dead.death}; carrying on with a new one")
        self._start_workers(state)
        for _, values, _ in self._pending:
            self._send_each(values)

    def _latest_state(self, survivors: list[Worker]) -> State | None:
        """The state of the survivor that got furthest, whose finished steps become answers."""
        assert self._ranks
        self._ranks.abort_waits()
        while survivors:
            if not (dead := self._await_replies(survivors, len(self._pending))):
                furthest = max(survivors, key=self._finished_steps)
                furthest.send(_SEND_STATE)
                dead = self._await_replies([furthest], len(self._pending) + 1)
            if dead:
                survivors.remove(dead)
                continue
            last = self._replies[furthest.placement.rank].pop()
            for _ in range(self._finished_steps(furthest)):
                self._pending.popleft()
                self._answered.append(_merged([queue.popleft() for queue in self._replies if queue]))
            return last.state if isinstance(last, Reply) else None
        return None

    def _finished_steps(self, worker: Worker) -> int:
        replies = self._replies[worker.placement.rank]
        return sum(isinstance(reply, Reply) and reply.step is not None for reply in replies)


def _seconds(reply: Reply) -> float:
    return max((work.compute + work.exchange for work in reply.work), default=math.inf)


def _may_wait(oldest: Reply) -> int:
    """How many replies a rank holds back while it has more to do.

    Those to quick steps are cheaper to send together, and one that a GPU hasn't finished would block it.
    """
    return (
        MOST_QUEUED // 2 - 1 if _seconds(oldest) < QUEUED_SECONDS / MOST_QUEUED else int(not oldest.ready())
    )


def _depth_after(reply: Reply) -> int:
    """A GPU has one step running, one being launched and one waiting. But a stop must wait for them all."""
    seconds = _seconds(reply)
    return min(MOST_QUEUED, Launcher.depth + (seconds < 1) + int(QUEUED_SECONDS / max(seconds, 1e-6)))


def _merged(replies: list[Reply | _Aborted]) -> Reply:
    return reduce(Reply.merge, (reply for reply in replies if isinstance(reply, Reply)))


def _serve(channel: Channel, world: World) -> None:
    aborted, slots = None, SlotReader()
    unsent: deque[Reply] = deque()
    with reporting_failure(channel), open_strategy(world.group(), *channel.recv()) as strategy:
        while True:
            while unsent and (len(unsent) > _may_wait(unsent[0]) or channel.stays_quiet(0)):
                due = [unsent.popleft()]
                while unsent and unsent[0].ready():
                    due.append(unsent.popleft())
                channel.send(due)
            if (message := channel.recv()) == _SEND_STATE:
                unsent.append(Reply(state=strategy.replica.state()))
            elif aborted:
                channel.send([aborted])
            else:
                try:
                    unsent.append(strategy.handle(slots.take(SlotValue(*message))))
                except (Exception, SystemExit) as error:
                    channel.send(list(unsent))  # or the caller would blame an earlier step
                    unsent.clear()
                    if not isinstance(error, RankGone):
                        raise
                    channel.send([aborted := _Aborted(Failure.of(error))])
