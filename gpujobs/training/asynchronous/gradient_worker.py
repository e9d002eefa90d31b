"""A gradient worker: for each batch it pulls the weights, computes a gradient, and pushes that."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.devices import current_device
from gpujobs.scheduler.batch_slots import SlotReader
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.training.asynchronous.protocol import Pull, Push, SharedWeights, WorkerReady
from gpujobs.training.buffers import inspect_buffers
from gpujobs.training.launchers.base import reporting_failure
from gpujobs.training.messages import Inspect, ReplicaSpec, Reply, Score, Step
from gpujobs.training.replica import Replica, on_device
from gpujobs.training.step_timer import StepTimer


class _ServerGone(Exception):
    pass


def compute_gradients(caller: Channel, rank: int) -> None:
    with reporting_failure(caller):
        packed, link, slots = caller.recv(), caller.recv_connection(), SlotReader()
        with on_device(packed, current_device()) as spec, suppress(_ServerGone):
            client = _Client(spec, link, rank)
            while True:
                client.handle(slots.take(caller.recv()))
        while True:  # the caller notices the server's death by itself, and then ends this worker
            caller.recv()


class _Client:
    def __init__(self, spec: ReplicaSpec, link: Channel, rank: int) -> None:
        self._link = link
        self._replica = Replica(spec, current_device(), np.zeros, np)
        self._replica.passes.evaluator.start()
        self._weights, gradient = (SharedWeights(spec.learner, segment) for segment in self._recv())
        self._replica.sums.append(gradient)
        self._send(WorkerReady())
        self._timer = StepTimer(rank)

    def handle(self, message: Step | Score | Inspect) -> None:
        replica = self._replica
        self._timer.start()
        with self._timer.exchanging():
            self._send(Pull(for_update=isinstance(message, Step)))
            pulled = self._recv()
        self._weights.load(pulled)
        replica.scale.load(pulled.loss_scale)
        replica.passes.effects.set_numbers(pulled.numbers)
        if isinstance(message, Inspect):
            self._send(Reply(state=inspect_buffers(replica, message)))
        elif isinstance(message, Score):
            self._send(Reply(late=replica.score(message), work=[self._timer.stop(message)]))
        else:
            results = replica.accumulate(message.index, message.pieces, [(0, len(message.pieces))])
            self._send(Push(replace(message, pieces=[]), results, self._timer.stop(message), replica.note))

    def _send(self, message: object) -> None:
        with suppress(EOFError):  # the next `_recv` notices that the server is gone
            self._link.send(message)

    def _recv(self) -> Any:
        try:
            return self._link.recv()
        except (EOFError, FileNotFoundError, ProcessLookupError, PermissionError):  # its memory is gone too
            raise _ServerGone from None
