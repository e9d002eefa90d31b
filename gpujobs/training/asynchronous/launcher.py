"""The caller's side: it hands each batch to a free optimizer process, and replaces those that die."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpujobs.devices import Device, Placement
from gpujobs.errors import whole_number
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.process import Worker, stop, wait
from gpujobs.training.asynchronous.gradient_worker import optimize
from gpujobs.training.asynchronous.protocol import (
    Connection,
    Pull,
    Pulled,
    SharedWeights,
    WorkerReady,
    send_connection,
)
from gpujobs.training.asynchronous.server import CALLER, serve
from gpujobs.training.launchers.base import TICK, Launcher, ReplicasLost, failure_of
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, State
from gpujobs.training.slots import Slot, Ticket

STALENESS_PER_DEVICE = 4
"""The default bound lets a device be four times slower than the others without holding them up."""


class AsyncLauncher(Launcher):
    pieces_per_step = 1

    def __init__(self, placements: list[Placement], max_staleness: int | None) -> None:
        super().__init__(placements)
        self.depth = len(placements)
        default = STALENESS_PER_DEVICE * len(placements)
        self.bound = (
            default if max_staleness is None else whole_number("max_staleness", max_staleness, least=0)
        )
        self.answers: deque[Reply] = deque()
        self._slots = [Slot() for _ in placements]
        self._workers: dict[int, Worker] = {}
        """By rank, and the server under `CALLER`."""

    @property
    def busy(self) -> int:
        return len(self._held)

    def start(self, recipe: ReplicaSpec, state: State) -> None:
        self.close(grace=0)
        self._packed, self._preload, self._fetched = (
            recipe.pack(),
            self.preload(recipe),
            SharedWeights(recipe.learner),
        )
        self._held: dict[int, tuple[Message, Ticket]] = {}
        self._free = deque(range(self.depth))
        self._starting: set[int] = set()
        self._pulled: Pulled | None = None
        self.answers.clear()
        host = replace(self.placements[0], rank=self.depth, device=Device(), gpu="")
        self._server = self._workers[CALLER] = Worker(host, serve, preload=self._preload)
        self._server.send((self._packed, state, self.bound, self._fetched.segment))
        for placement in self.placements:
            self._start_optimizer(placement)
        while self._starting:
            self.listen(TICK)

    def send(self, order: Message) -> None:
        if isinstance(order, Export):
            self._server.send(order)
            return
        self.note_place(order)
        rank = self._free.popleft()
        self._held[rank] = order, self._slots[rank].put(order)
        self._hand_out(rank)

    def receive(self) -> Reply:
        while not self.answers:
            self.listen(TICK)
        return self.answers.popleft()

    def fetch(self) -> int:
        """Load the newest weights into the caller's model, and return the number of updates in them."""
        self._pulled = None
        self._server.send(Pull())
        while self._pulled is None:
            self.listen(TICK)
        self._fetched.hand_over(self._pulled)
        return self._pulled.version

    def listen(self, timeout: float) -> None:
        """Take all messages that have come, waiting at most `timeout` for the first."""
        self.hooks.while_waiting()
        while ready := wait(self._workers.values(), timeout):
            timeout = 0
            try:
                message = ready[0].recv()
            except EOFError:
                self._replace(ready[0])
            else:
                self._take(ready[0], message)

    def close(self, grace: float) -> None:
        workers, self._workers = self._workers, {}
        stop(workers.values(), grace)

    def _take(self, sender: Worker, message: Any) -> None:
        if isinstance(message, Failure):
            if sender is self._server:
                raise failure_of(message, None, "the parameter server")
            raise failure_of(message, self._order_of(sender), sender.placement.label)
        rank, content = message
        if isinstance(content, Pulled):
            self._pulled = content
        elif isinstance(content, WorkerReady):
            self._starting.discard(rank)
            self._hand_out(rank)
        else:
            self.answers.append(content)
            if self._held.pop(rank, None):
                self._free.append(rank)

    def _hand_out(self, rank: int) -> None:
        if rank in self._held and rank not in self._starting:
            self._workers[rank].send(self._held[rank][1])

    def _order_of(self, who: Worker) -> Message | None:
        return self._held.get(who.placement.rank, (None,))[0]

    def _replace(self, dead: Worker) -> None:
        label = "the parameter server" if dead is self._server else dead.placement.label
        ending = dead.reap()
        self.count_death(label, ending, self._order_of(dead))
        if dead is self._server:
            raise ReplicasLost(f"{label} {ending}")
        self.hooks.note(f"{label} {ending}; carrying on with a new one")
        self._start_optimizer(dead.placement)

    def _start_optimizer(self, placement: Placement) -> None:
        rank = placement.rank
        started = self._workers[rank] = Worker(placement, optimize, (rank,), preload=self._preload)
        self._starting.add(rank)
        started.send(self._packed)
        self._server.send(Connection(rank))
        for process, end in zip((started, self._server), Channel.pair(), strict=True):
            with suppress(BrokenPipeError, ConnectionResetError):  # `listen` reports the death
                send_connection(process.channel, end)
