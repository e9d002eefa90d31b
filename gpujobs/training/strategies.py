"""How the ranks of a group train one model. It is the same code on shared memory, NCCL and MPI."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.comm.group import Group
from gpujobs.comm.transport import Transport
from gpujobs.training.buckets import Buckets
from gpujobs.training.buffers import inspect_buffers
from gpujobs.training.flat_buffer import FlatBuffer, as_changes, zeros_of
from gpujobs.training.messages import Inspect, Message, PackedSpec, ReplicaSpec, Reply, Score, State, Step
from gpujobs.training.piece_results import PieceResult, Results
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
        self.transport: Transport | None = None
        if group.has_nccl and spec.learner.gpu:
            self.transport = group.tensor_transport()
        elif group.size > 1:
            self.transport = group.transport(on_gpu=group.has_nccl)
        self.xp = np if self.transport and not group.has_nccl else _library(spec, group)
        self.allocate = self.transport.buffer if self.transport else zeros_of(self.xp)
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
            return Reply(late=self.replica.score(message, self.gather), work=[self.timer.stop(message)])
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
        if self.transport:
            with self.timer.exchanging():
                self._sum(layout)
        penalty = replica.apply(step, replica.sum(0), list(results.values()), replica.statistics.buffer)
        return replica.reply(step.index, results, penalty, self.timer.stop(step))

    def gather(self, own: dict[int, Any], large: bool = False) -> dict[int, Any]:
        if self.group.size == 1:
            return own
        with self.timer.exchanging():
            if large:
                others = (rank for rank in range(self.group.size) if rank != self.group.rank)
                parts = [own, *self.group.deliver("a batch", dict.fromkeys(others, own)).values()]
            else:
                parts = self.group.exchange("a step", own)
        return dict(sorted(item for part in parts for item in part.items()))

    def _sum(self, layout: sum_order.Layout) -> None:
        assert self.transport
        nodes = layout[self.group.rank]
        buffers = [self.replica.sum(slot).buffer for slot in range(max(1, len(nodes)))]
        if self.group.has_nccl and self.replica.spec.microbatch is None:
            if not nodes:
                buffers[0][...] = 0
            self.transport.sum_in_any_order(buffers[0])
        else:
            self.transport.reduce_in_place(buffers, layout)


class SyncOnGpus(Sync):
    """Between separate GPUs, for a learner with a `GpuQueue`. The host sees no number that a GPU computes."""

    def __init__(self, spec: ReplicaSpec, group: Group) -> None:
        super().__init__(spec, group)
        if spec.microbatch is None:  # or else the order of the sums is fixed
            self.replica.buckets = Buckets(self.replica.sum(0), self.replica.scale, self.transport)

    def step(self, step: Step) -> Reply:
        replica, layout = self.replica, sum_order.share_out(step.piece_count, self.group.size)
        results = replica.accumulate(
            step.index, step.pieces, layout[self.group.rank], self.gather, self._share
        )
        if not replica.buckets:
            self._sum(layout)
        penalty = replica.apply(step, replica.sum(0), self._completed(results), replica.statistics.buffer)
        return replica.reply(step.index, self._own, penalty, self.timer.stop(step))

    def _share(self, own: Results) -> Results:
        """All the results, without what is on a GPU. A loss is sent only if it may call for a trial."""
        replica, buckets, self._own = self.replica, self.replica.buckets, own
        if buckets and not own:
            replica.learner.set_gradients([None] * replica.passes.parameter_count)
            replica.sum(0).buffer[...] = 0
        outdated = buckets.finish() if buckets else False
        sent, undecided = {}, not replica.loss.rule
        for index, result in own.items():
            scores = result.scores[:1] if undecided and not result.by_sample else []
            parts, counters = result.parts if undecided else None, result.counters[1:]
            sent[index] = replace(result, scores=scores, weight=None, counters=counters, parts=parts)
        with self.timer.exchanging():
            theirs = self.group.exchange("a step", (sent, outdated))
        if buckets and any(flag for _, flag in theirs):
            buckets.sum_again()
        return dict(sorted(item for results, _ in theirs for item in results.items()))

    def _completed(self, results: Results) -> list[PieceResult]:
        """With every piece's weight and the first one's counters, whose bits are summed with zeros."""
        assert self.transport
        own, gpu, pieces = self._own, self.replica.passes.gpu, len(results)
        counted = len(self.replica.passes.counters[0])
        bits = self.transport.buffer(pieces + counted, "int64")
        weights = bits[:pieces].view(self.transport.xp.float64)
        for place, index in enumerate(results):
            if index in own:
                weights[place : place + 1].copy_(gpu.number(own[index].weight))
        if counted and min(results) in own:
            bits[pieces:] = own[min(results)].counters[0]
        self.transport.sum_in_any_order(bits)
        return [
            replace(result, weight=weight, counters=[bits[pieces:] if counted else [], *result.counters])
            for result, weight in zip(results.values(), weights.unbind(), strict=True)
        ]


class Average(Strategy):
    """Each rank updates its own copy. Now and then all take the mean, weighted by each one's samples."""

    def __init__(self, spec: ReplicaSpec, group: Group) -> None:
        super().__init__(spec, group)
        self._weight, self._diverged = 0.0, False
        self._flat: FlatBuffer | None = None
        self._last_mean = FlatBuffer(spec.learner, spec.learner.arrays(), zeros_of(self.xp))
        """The model as it was after the last averaging."""

    def make_replica(self, spec: ReplicaSpec) -> Replica:
        xp = _library(spec, self.group)  # its gradients never leave the device
        return Replica(spec, self.group.device, zeros_of(xp), xp)

    def step(self, step: Step) -> Reply:
        replica, results, penalty = self.replica, {}, None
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
        learner, self._weight = self.replica.learner, float(self._weight)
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


def _library(spec: ReplicaSpec, group: Group) -> Any:
    """That of the flat buffers on this rank's device."""
    return (spec.learner.gpu or group.device).xp


@contextmanager
def open_strategy(group: Group, packed: PackedSpec, state: State) -> Iterator[Strategy]:
    """This rank's strategy, with its replica on its device and in the given state."""
    with on_device(packed, group.device) as spec:
        sync = SyncOnGpus if group.has_nccl and spec.learner.gpu else Sync
        strategy = Average(spec, group) if spec.strategy == "average" else sync(spec, group)
        strategy.replica.load(state)
        del packed, state  # which would stay in memory for the whole run
        yield strategy
