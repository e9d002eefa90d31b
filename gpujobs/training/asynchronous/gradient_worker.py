"""An optimizer process: for each batch it pulls the weights, computes a gradient, and pushes that."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.devices import current_device
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.training.asynchronous.protocol import Pull, Push, SharedWeights, WorkerReady, receive_connection
from gpujobs.training.launchers.base import reporting_failure
from gpujobs.training.messages import ReplicaSpec, Reply, Score, Step
from gpujobs.training.replica import Replica, on_device
from gpujobs.training.slots import SlotReader
from gpujobs.training.step_timer import StepTimer


class _ServerGone(Exception):
    pass


def optimize(caller: Channel, rank: int) -> None:
    with reporting_failure(caller):
        packed, link, slots = caller.recv(), receive_connection(caller), SlotReader()
        with on_device(packed, current_device()) as recipe, suppress(_ServerGone):
            client = _Client(recipe, link, rank)
            while True:
                client.obey(slots.take(caller.recv()))
        while True:  # the caller sees the server's end for itself
            caller.recv()


class _Client:
    def __init__(self, recipe: ReplicaSpec, link: Channel, rank: int) -> None:
        self._link = link
        self._replica = Replica(recipe, current_device(), np.zeros, np)
        self._replica.start()
        self._weights, gradient = (SharedWeights(recipe.learner, segment) for segment in self._hear())
        self._replica.sums.append(gradient)
        self._tell(WorkerReady())
        self._watch = StepTimer(rank)

    def obey(self, order: Step | Score) -> None:
        replica = self._replica
        self._watch.start()
        with self._watch.exchanging():
            self._tell(Pull(for_update=isinstance(order, Step)))
            pulled = self._hear()
        self._weights.hand_over(pulled)
        replica.scale.load(pulled.loss_scale)
        if isinstance(order, Score):
            self._tell(Reply(replica.score(order.pieces), work=[self._watch.stop(order)]))
        else:
            outcomes = replica.accumulate(order.index, order.pieces, [(0, len(order.pieces))])
            self._tell(Push(replace(order, pieces=[]), outcomes, self._watch.stop(order)))

    def _tell(self, message: object) -> None:
        with suppress(EOFError):  # which the next `_hear` finds too
            self._link.send(message)

    def _hear(self) -> Any:
        try:
            return self._link.recv()
        except (EOFError, FileNotFoundError, ProcessLookupError, PermissionError):  # it, or its memory
            raise _ServerGone from None
