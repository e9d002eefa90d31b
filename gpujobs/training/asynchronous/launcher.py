"""The caller's side: it hands each batch to a free gradient worker, and replaces those that die."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpujobs.devices import Device, Placement
from gpujobs.errors import whole_number
from gpujobs.scheduler.batch_slots import Region, Slot, SlotValue
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.process import Death, Worker, receive_all, stop
from gpujobs.training.asynchronous.gradient_worker import compute_gradients
from gpujobs.training.asynchronous.protocol import Connection, Pull, Pulled, SharedWeights, WorkerReady
from gpujobs.training.asynchronous.server import CALLER, serve
from gpujobs.training.launchers.base import TICK, Launcher, ReplicasLost, failure_of
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, State

STALENESS_PER_DEVICE = 4
"""The default bound lets a device be four times slower than the others without holding them up."""


class AsyncLauncher(Launcher):
    pieces_per_step = 1

    def __init__(self, placements: list[Placement], max_staleness: int | None) -> None:
        super().__init__(placements)
        self.depth = len(placements)
        bound = STALENESS_PER_DEVICE * len(placements) if max_staleness is None else max_staleness
        self.bound = whole_number("max_staleness", bound, least=0)
        self.answers: deque[Reply] = deque()
        self._slots = [Slot() for _ in placements]
        self._workers: dict[int, Worker] = {}
        """By rank, and the server under `CALLER`."""

    @property
    def busy(self) -> int:
        return len(self._assigned)

    def start(self, spec: ReplicaSpec, state: State) -> None:
        self.close(grace=0)
        self._packed, self._preload = spec.pack(), self.preload(spec)
        self._fetched = SharedWeights(spec.learner)
        self._assigned: dict[int, tuple[Message, SlotValue]] = {}
        self._free = deque(range(self.depth))
        self._starting: set[int] = set()
        self._pulled: Pulled | None = None
        self.answers.clear()
        host = replace(self.placements[0], rank=self.depth, device=Device(), gpu="")
        self._server = self._workers[CALLER] = Worker(host, serve, preload=self._preload)
        self._server.send((self._packed, state, self.bound, self._fetched.segment))
        for placement in self.placements:
            self._start_worker(placement)
        while self._starting:
            self.listen(TICK)

    def send(self, message: Message, regions: Sequence[Region] = ()) -> None:
        if isinstance(message, Export):
            self._server.send(message)
            return
        self.remember_step(message)
        rank = self._free.popleft()
        self._assigned[rank] = message, self._slots[rank].put(message, regions=regions)
        self._send_assigned(rank)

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
        self._fetched.load(self._pulled)
        return self._pulled.version

    def listen(self, timeout: float) -> None:
        """Take all messages that have come, waiting at most `timeout` for the first."""
        self.interrupts.deliver_if_overdue()
        for sender, message in receive_all(self._workers.values(), timeout):
            label = "the parameter server" if sender is self._server else sender.placement.label
            if isinstance(message, Failure):
                raise failure_of(message, self._message_of(sender), label)
            if isinstance(message, Death):
                self._replace(sender, label, message)
            else:
                self._on_server_message(*message)

    def close(self, grace: float) -> None:
        workers, self._workers = self._workers, {}
        stop(workers.values(), grace)

    def _on_server_message(self, rank: int, content: Pulled | WorkerReady | Reply) -> None:
        if isinstance(content, Pulled):
            self._pulled = content
        elif isinstance(content, WorkerReady):
            self._starting.discard(rank)
            self._send_assigned(rank)
        else:
            self.answers.append(content)
            if self._assigned.pop(rank, None):
                self._free.append(rank)

    def _send_assigned(self, rank: int) -> None:
        if rank in self._assigned and rank not in self._starting:
            self._workers[rank].send(self._assigned[rank][1])

    def _message_of(self, worker: Worker) -> Message | None:
        return self._assigned.get(worker.placement.rank, (None,))[0]

    def _replace(self, dead: Worker, label: str, death: Death) -> None:
        self.count_death(label, death, self._message_of(dead))
        if dead is self._server:
            raise ReplicasLost(f"{label} {death}")
        self.note(f"{label} {death}; carrying on with a new one")
        self._start_worker(dead.placement)

    def _start_worker(self, placement: Placement) -> None:
        rank = placement.rank
        started = self._workers[rank] = Worker(placement, compute_gradients, (rank,), preload=self._preload)
        self._starting.add(rank)
        started.send(self._packed)
        self._server.send(Connection(rank))
        for process, end in zip((started, self._server), Channel.pair(), strict=True):
            with suppress(EOFError):  # `listen` reports the death
                process.channel.send_connection(end)
