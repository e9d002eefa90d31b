"""The server process: it holds the model and its optimizer, and makes one update at a time."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import current_device
from gpujobs.scheduler.workers.channel import Channel, readable
from gpujobs.training.asynchronous.protocol import Connection, Pull, Pulled, Push, SharedWeights
from gpujobs.training.asynchronous.staleness import Staleness
from gpujobs.training.launchers.base import reporting_failure
from gpujobs.training.messages import Reply
from gpujobs.training.replica import Replica, on_device

CALLER = -1
"""Takes the place of a rank in the answer to the caller's own request."""


@dataclass
class _WorkerLink:
    channel: Channel
    weights: SharedWeights
    gradient: SharedWeights


def serve(caller: Channel) -> None:
    with reporting_failure(caller):
        packed, state, bound, fetched = caller.recv()
        with on_device(packed, current_device()) as spec:
            replica = Replica(spec, current_device(), np.zeros, np)
            replica.load(state)
            del packed, state
            _ServerLoop(caller, replica, Staleness(bound), SharedWeights(spec.learner, fetched)).run()


class _ServerLoop:
    """All that it tells the caller has the form `(rank, message)`."""

    def __init__(
        self, caller: Channel, replica: Replica, staleness: Staleness, fetched: SharedWeights
    ) -> None:
        self._caller, self._replica, self._staleness, self._fetched = caller, replica, staleness, fetched
        self._workers: dict[int, _WorkerLink] = {}
        self._waiting: dict[int, Pull | Push] = {}
        """By rank, oldest first: the requests that must wait, since serving them would break the bound."""

    def run(self) -> None:
        while True:
            ranks = {worker.channel.fileno(): rank for rank, worker in self._workers.items()}
            ready = readable([*ranks, self._caller.fileno()], None)
            for rank in (ranks[fd] for fd in ranks if fd in ready):
                self._receive(rank)
            self._serve_waiting()
            if self._caller.fileno() in ready:
                self._handle(self._caller.recv())
                self._serve_waiting()

    def _handle(self, request: Any) -> None:
        if isinstance(request, Connection):
            self._connect(request.rank, self._caller.recv_connection())
        elif isinstance(request, Pull):
            self._caller.send((CALLER, self._fill(self._fetched)))
        else:
            self._caller.send((CALLER, Reply(state=self._replica.state())))

    def _connect(self, rank: int, channel: Channel) -> None:
        self._disconnect(rank)
        learner = self._replica.learner
        worker = self._workers[rank] = _WorkerLink(channel, SharedWeights(learner), SharedWeights(learner))
        self._send(worker, (worker.weights.segment, worker.gradient.segment))

    def _disconnect(self, rank: int) -> None:
        """A dead process's gradient is dropped even if it is whole, since the caller reruns its batch."""
        if worker := self._workers.pop(rank, None):
            worker.channel.close()
        self._waiting.pop(rank, None)
        self._staleness.forget(rank)

    def _receive(self, rank: int) -> None:
        try:
            message = self._workers[rank].channel.recv()
        except EOFError:
            self._disconnect(rank)
            return
        if isinstance(message, Pull | Push):
            self._waiting[rank] = message
        else:
            self._caller.send((rank, message))

    def _serve_waiting(self) -> None:
        while allowed := [rank for rank, request in self._waiting.items() if self._allows(rank, request)]:
            # Updates go first, so that what is pulled is as fresh as it can be.
            rank = min(allowed, key=lambda rank: isinstance(self._waiting[rank], Pull))
            request, worker = self._waiting.pop(rank), self._workers[rank]
            if isinstance(request, Push):
                self._caller.send((rank, self._update(rank, worker, request)))
                continue
            if request.for_update:
                self._staleness.begin(rank)
            self._send(worker, self._fill(worker.weights))

    def _allows(self, rank: int, request: Pull | Push) -> bool:
        if isinstance(request, Push):
            return self._staleness.may_apply(rank)
        return not request.for_update or self._staleness.may_begin()

    def _update(self, rank: int, worker: _WorkerLink, push: Push) -> Reply:
        # The pusher's statistics replace the model's: adding up stale changes could make a variance negative.
        statistics = worker.weights.split(len(self._replica.learner.parameters()))[1]
        penalty = self._replica.apply(push.step, worker.gradient, list(push.results.values()), statistics)
        reply = self._replica.reply(push.step.index, push.results, penalty, push.work)
        reply.note = reply.note or push.note
        reply.staleness = self._staleness.apply(rank)
        return reply

    def _fill(self, buffer: SharedWeights) -> Pulled:
        learner = self._replica.learner
        buffer.store(learner.arrays())
        numbers = self._replica.passes.effects.numbers()
        return Pulled(self._staleness.version, learner.counters(), self._replica.scale.state(), numbers)

    def _send(self, worker: _WorkerLink, message: Any) -> None:
        with suppress(EOFError):  # `_receive` will notice its death
            worker.channel.send(message)
