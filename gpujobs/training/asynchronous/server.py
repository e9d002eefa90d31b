"""The server process: it holds the model and its optimizer, and makes one update at a time."""

import select
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices import current_device
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.training.asynchronous.protocol import (
    Connection,
    Pull,
    Pulled,
    Push,
    SharedWeights,
    receive_connection,
)
from gpujobs.training.asynchronous.staleness import Staleness
from gpujobs.training.launchers.base import reporting_failure
from gpujobs.training.messages import Reply
from gpujobs.training.replica import Replica, on_device, step_reply

CALLER = -1
"""Stands for the rank in the answer to a request of the caller's own."""


@dataclass
class _WorkerLink:
    link: Channel
    weights: SharedWeights
    gradient: SharedWeights


def serve(caller: Channel) -> None:
    with reporting_failure(caller):
        packed, state, bound, fetched = caller.recv()
        with on_device(packed, current_device()) as recipe:
            replica = Replica(recipe, current_device(), np.zeros, np)
            replica.load(state)
            del packed, state
            _ServerLoop(caller, replica, Staleness(bound), SharedWeights(recipe.learner, fetched)).run()


class _ServerLoop:
    """All that it tells the caller has the form `(rank, message)`."""

    def __init__(self, caller: Channel, replica: Replica, ledger: Staleness, fetched: SharedWeights) -> None:
        self._caller, self._replica, self._ledger, self._fetched = caller, replica, ledger, fetched
        self._seats: dict[int, _WorkerLink] = {}
        self._held: dict[int, Pull | Push] = {}
        """Requests that wait for the ledger's leave, oldest first."""

    def run(self) -> None:
        while True:
            poller = select.poll()
            ranks = {seat.link.fileno(): rank for rank, seat in self._seats.items()}
            for fd in (*ranks, self._caller.fileno()):
                poller.register(fd, select.POLLIN)
            ready = [fd for fd, _ in poller.poll()]
            for rank in (ranks[fd] for fd in ready if fd in ranks):
                self._hear(rank)
            self._grant()
            if self._caller.fileno() in ready:
                self._obey(self._caller.recv())
                self._grant()

    def _obey(self, request: Any) -> None:
        if isinstance(request, Connection):
            self._seat(request.rank, receive_connection(self._caller))
        elif isinstance(request, Pull):
            self._caller.send((CALLER, self._fill(self._fetched)))
        else:
            self._caller.send((CALLER, Reply(state=self._replica.state())))

    def _seat(self, rank: int, link: Channel) -> None:
        self._unseat(rank)
        learner = self._replica.learner
        seat = self._seats[rank] = _WorkerLink(link, SharedWeights(learner), SharedWeights(learner))
        self._tell(seat, (seat.weights.segment, seat.gradient.segment))

    def _unseat(self, rank: int) -> None:
        """A dead process's gradient is dropped even if it is whole, since the caller reruns its batch."""
        if seat := self._seats.pop(rank, None):
            seat.link.close()
        self._held.pop(rank, None)
        self._ledger.forget(rank)

    def _hear(self, rank: int) -> None:
        try:
            message = self._seats[rank].link.recv()
        except EOFError:
            self._unseat(rank)
            return
        if isinstance(message, Pull | Push):
            self._held[rank] = message
        else:
            self._caller.send((rank, message))

    def _grant(self) -> None:
        while allowed := [rank for rank, request in self._held.items() if self._allows(rank, request)]:
            # Updates go first, so that what is pulled is as fresh as it can be.
            rank = min(allowed, key=lambda rank: isinstance(self._held[rank], Pull))
            request, seat = self._held.pop(rank), self._seats[rank]
            if isinstance(request, Push):
                self._caller.send((rank, self._update(rank, seat, request)))
                continue
            if request.for_update:
                self._ledger.begin(rank)
            self._tell(seat, self._fill(seat.weights))

    def _allows(self, rank: int, request: Pull | Push) -> bool:
        if isinstance(request, Push):
            return self._ledger.may_apply(rank)
        return not request.for_update or self._ledger.may_begin()

    def _update(self, rank: int, seat: _WorkerLink, push: Push) -> Reply:
        # Statistics become the pusher's own: stale changes, added up, could make a variance negative.
        statistics = seat.weights.split(len(self._replica.learner.parameters()))[1]
        penalty = self._replica.apply(push.step, seat.gradient, list(push.outcomes.values()), statistics)
        report = step_reply(push.step.index, push.outcomes, penalty, push.work)
        report.staleness = self._ledger.apply(rank)
        return report

    def _fill(self, shelf: SharedWeights) -> Pulled:
        learner = self._replica.learner
        shelf.store(learner.arrays())
        return Pulled(self._ledger.version, learner.counters(), self._replica.scale.state())

    def _tell(self, seat: _WorkerLink, message: Any) -> None:
        with suppress(EOFError):  # its death shows when it is next heard
            seat.link.send(message)
