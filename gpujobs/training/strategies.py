"""How the ranks of a group train one model. It is the same code on shared memory, NCCL and MPI."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.comm.group import Group
from gpujobs.training.buffers import inspect_buffers
from gpujobs.training.flat_buffer import FlatBuffer, as_changes
from gpujobs.training.messages import Inspect, Message, PackedSpec, ReplicaSpec, Reply, Score, State, Step
from gpujobs.training.replica import Replica, on_device
from gpujobs.training.step_timer import StepTimer

DRIFT_NOTE = (
    "the model changes its own parameters in a forward pass, each device by its own piece, so the devices' "
    "copies differ; if that initialises them, run the model on a batch before training, or use one device"
)


class Strategy(ABC):
    """One rank's part in each step, in validation and in saving."""

    def __init__(self, spec: ReplicaSpec, group: Group) -> None:
        self.group = group
        self.transport = group.transport(on_gpu=group.has_nccl) if group.size > 1 else None
        self.xp = self.transport.xp if self.transport else group.device.xp
        self.allocate = self.transport.buffer if self.transport else self.xp.zeros
        self.replica, self.timer = self.make_replica(spec), StepTimer(group.rank)

    def make_replica(self, spec: ReplicaSpec) -> Replica:
        return Replica(spec, self.group.device, self.allocate, self.xp)

    def handle(self, message: Message) -> Reply:
        self.timer.start()
        if isinstance(message, Step):
            return self.step(message)
        if isinstance(message, Inspect):
            return Reply(state=inspect_buffers(self.replica, message) if message.pieces else None)
        self.synchronize()
        if isinstance(message, Score):
            return Reply(self.replica.score(message.pieces, self.gather), work=[self.timer.stop(message)])
        note = DRIFT_NOTE if self._have_drifted() else ""
        return Reply(state=self.replica.state() if self.group.rank == 0 else None, note=note)

    def gather(self, own: dict[int, Any], large: bool = False) -> dict[int, Any]:
        """Among the ranks that make one update together."""
        return own

    def _have_drifted(self) -> bool:
        if self.group.size == 1:
            return False
        sizes = self.group.exchange(
            "saving", [float(abs(p).sum()) for p in self.replica.learner.parameters()]
        )
        return not np.allclose(sizes, sizes[0], rtol=1e-5, atol=0, equal_nan=True)

    @abstractmethod
    def step(self, step: Step) -> Reply: ...

    def synchronize(self) -> None:  # noqa: B027
        """Make all the replicas equal."""


class Sync(Strategy):
    """All ranks make the same update, from the sum of all their pieces' gradients."""

    def step(self, step: Step) -> Reply:
        replica, layout = self.replica, sum_order.share_out(step.piece_count, self.group.size)
        results = replica.accumulate(step.index, step.pieces, layout[self.group.rank], self.gather)
        with self.timer.exchanging():
            self._sum(layout)
        penalty = replica.apply(step, replica.sum(0), list(results.values()), replica.statistics.buffer)
        return replica.reply(step.index, results, penalty, self.timer.stop(step))

    def gather(self, own: dict[int, Any], large: bool = False) -> dict[int, Any]:
        with self.timer.exchanging():
            if large and self.group.size > 1:
                others = (rank for rank in range(self.group.size) if rank != self.group.rank)
                parts = [own, *self.group.deliver("a batch", dict.fromkeys(others, own)).values()]
            else:
                parts = self.group.exchange("a step", own)
        return dict(sorted(item for part in parts for item in part.items()))

    def _sum(self, layout: sum_order.Layout) -> None:
        if self.transport is None:
            return
        nodes = layout[self.group.rank]
        buffers = [self.replica.sum(slot).buffer for slot in range(max(1, len(nodes)))]
        if self.group.has_nccl and self.replica.spec.microbatch is None:
            if not nodes:
                buffers[0].fill(0)
            self.transport.sum_in_any_order(buffers[0])
        else:
            self.transport.reduce_in_place(buffers, layout)


class Average(Strategy):
    """Each rank updates its own copy. Now and then all take the mean, weighted by each one's samples."""

    def __init__(self, spec: ReplicaSpec, group: Group) -> None:
        super().__init__(spec, group)
        self._weight, self._diverged = 0.0, False
        self._flat: FlatBuffer | None = None
        self._last_mean = FlatBuffer(spec.learner, spec.learner.arrays(), self.xp.zeros)
        """The model as it was after the last averaging."""

    def make_replica(self, spec: ReplicaSpec) -> Replica:
        device = self.group.device
        return Replica(spec, device, device.xp.zeros, device.xp)  # its gradients never leave the device

    def step(self, step: Step) -> Reply:
        replica, results, penalty = self.replica, {}, {}
        if self.transport and not self._diverged:
            self._last_mean.store(replica.learner.arrays())
        if step.pieces:
            results = replica.accumulate(step.index, step.pieces, [(0, len(step.pieces))])
            penalty = replica.apply(step, replica.sum(0), list(results.values()), replica.statistics.buffer)
        self._weight += sum(result.weight for result in results.values())
        self._diverged = True
        if (step.index + 1) % replica.spec.sync_every == 0:
            with self.timer.exchanging():
                self.synchronize()
        return replica.reply(step.index, results, penalty, self.timer.stop(step))

    def synchronize(self) -> None:
        if not self._diverged or self.transport is None:
            return
        learner = self.replica.learner
        updates = {name: count for name, (count, _) in learner.moments().items()}
        gathered = self.group.exchange("averaging", (self._weight, updates, learner.counters()))
        weights, updates_by_rank, counters = zip(*gathered, strict=True)
        self._share_optimizer_state(updates_by_rank)
        learner.set_counters(counters[0])
        moments = [array for _, (_, held) in sorted(learner.moments().items()) for array in held]
        arrays = [*moments, *learner.arrays()]
        self._average(arrays, self._weight / sum(weights) if sum(weights) else 1 / self.group.size)
        self._weight, self._diverged = 0.0, False

    def _share_optimizer_state(self, updates_by_rank: tuple[dict[str, float], ...]) -> None:
        """Give a rank that has never updated some parameter another's optimizer state for it."""
        learner, own = self.replica.learner, updates_by_rank[self.group.rank]
        names = set().union(*updates_by_rank)
        missing = [name for name in sorted(names) if not all(name in updates for updates in updates_by_rank)]
        if missing:
            state = learner.optimizer_state()
            for offered in self.group.exchange("sharing state", {n: state[n] for n in missing if n in own}):
                learner.load_optimizer_state({name: offered[name] for name in offered if name not in own})
        most = {name: max(updates.get(name, 0) for updates in updates_by_rank) for name in names}
        learner.set_updates(most)

    def _average(self, arrays: list[Any], share: float) -> None:
        assert self.transport
        if self._flat is None or len(self._flat.views) != len(arrays):
            self._flat = FlatBuffer(self.replica.learner, arrays, self.allocate)
        self._flat.store(arrays)
        # The model is averaged as changes since the last time, so that what none has changed keeps its bits.
        model = self._flat.split(len(arrays) - len(self._last_mean.views))[1]
        as_changes(model, self._last_mean.buffer, self.xp)
        self._flat.buffer *= share
        self.transport.sum_in_any_order(self._flat.buffer)
        model += self._last_mean.buffer
        self._flat.load_into(arrays)


@contextmanager
def open_strategy(group: Group, packed: PackedSpec, state: State) -> Iterator[Strategy]:
    """This rank's strategy, with its replica on its device and in the given state."""
    with on_device(packed, group.device) as spec:
        strategy = Average(spec, group) if spec.strategy == "average" else Sync(spec, group)
        strategy.replica.load(state)
        del packed, state  # which would stay in memory for the whole run
        yield strategy
