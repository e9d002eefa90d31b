"""How the ranks of a team train one model. It is the same code on shared memory, NCCL and MPI."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpujobs.comm import sum_order
from gpujobs.comm.group import Group
from gpujobs.training.flat_buffer import FlatBuffer, as_changes
from gpujobs.training.messages import Message, PackedSpec, ReplicaSpec, Reply, Score, State, Step
from gpujobs.training.replica import Replica, on_device, report_of
from gpujobs.training.step_timer import StepTimer


class Strategy(ABC):
    """One rank's side of it."""

    def __init__(self, recipe: ReplicaSpec, team: Group) -> None:
        self.team = team
        self.carrier = team.carrier(on_gpu=team.has_nccl) if team.size > 1 else None
        xp = self.carrier.xp if self.carrier else team.device.xp
        self.allocate = self.carrier.buffer if self.carrier else xp.zeros
        self.replica, self.watch = self.make_replica(recipe, xp), StepTimer(team.rank)

    def make_replica(self, recipe: ReplicaSpec, xp: Any) -> Replica:
        return Replica(recipe, self.team.device, self.allocate, xp)

    def obey(self, order: Message) -> Reply:
        self.watch.start()
        if isinstance(order, Step):
            return self.step(order)
        self.agree()
        if isinstance(order, Score):
            return Reply(self.replica.score(order.pieces), work=[self.watch.stop(order)])
        return Reply(state=self.replica.state() if self.team.rank == 0 else None)

    @abstractmethod
    def step(self, step: Step) -> Reply: ...

    def agree(self) -> None:  # noqa: B027
        """Make all the replicas equal."""


class Sync(Strategy):
    """All ranks make the same update, from the sum of all their pieces' gradients."""

    def step(self, step: Step) -> Reply:
        replica, layout = self.replica, sum_order.share_out(step.piece_count, self.team.size)
        own = replica.accumulate(step.index, step.pieces, layout[self.team.rank])
        with self.watch.exchanging():
            heard = self.team.exchange("a step", own)
            self._sum(layout)
        outcomes = {i: outcome for theirs in heard for i, outcome in theirs.items()}
        penalty = replica.apply(step, replica.sum(0), list(outcomes.values()), replica.statistics.buffer)
        return report_of(step.index, outcomes, penalty, self.watch.stop(step))

    def _sum(self, layout: sum_order.Layout) -> None:
        if self.carrier is None:
            return
        nodes = layout[self.team.rank]
        buffers = [self.replica.sum(slot).buffer for slot in range(max(1, len(nodes)))]
        if self.team.has_nccl and self.replica.recipe.microbatch is None:
            if not nodes:
                buffers[0].fill(0)
            self.carrier.sum_in_any_order(buffers[0])
        else:
            self.carrier.reduce_in_place(buffers, layout)


class Average(Strategy):
    """Each rank updates its own copy. Now and then all take the mean, weighted by each one's samples."""

    def __init__(self, recipe: ReplicaSpec, team: Group) -> None:
        super().__init__(recipe, team)
        self._weight, self._apart = 0.0, False
        self._flat: FlatBuffer | None = None
        learner, xp = recipe.learner, self.carrier.xp if self.carrier else team.device.xp
        self._agreed = FlatBuffer(learner, learner.arrays(), xp.zeros)

    def make_replica(self, recipe: ReplicaSpec, xp: Any) -> Replica:
        device = self.team.device
        return Replica(recipe, device, device.xp.zeros, device.xp)  # its gradients never leave the device

    def step(self, step: Step) -> Reply:
        replica, outcomes, penalty = self.replica, {}, {}
        if self.carrier and not self._apart:
            self._agreed.store(replica.learner.arrays())
        if step.pieces:
            outcomes = replica.accumulate(step.index, step.pieces, [(0, len(step.pieces))])
            penalty = replica.apply(step, replica.sum(0), list(outcomes.values()), replica.statistics.buffer)
        self._weight += sum(outcome.weight for outcome in outcomes.values())
        self._apart = True
        if (step.index + 1) % replica.recipe.sync_every == 0:
            with self.watch.exchanging():
                self.agree()
        return report_of(step.index, outcomes, penalty, self.watch.stop(step))

    def agree(self) -> None:
        if not self._apart or self.carrier is None:
            return
        learner = self.replica.learner
        updates = {name: count for name, (count, _) in learner.moments().items()}
        heard = self.team.exchange("averaging", (self._weight, updates, learner.counters()))
        weights, updates_by_rank, counters = zip(*heard, strict=True)
        self._even_out(updates_by_rank)
        learner.set_counters(counters[0])
        moments = [array for _, (_, held) in sorted(learner.moments().items()) for array in held]
        arrays = [*moments, *learner.arrays()]
        self._average(arrays, self._weight / sum(weights) if sum(weights) else 1 / self.team.size)
        self._weight, self._apart = 0.0, False

    def _even_out(self, updates_by_rank: tuple[dict[str, float], ...]) -> None:
        """Give a rank that has never updated some parameter another's optimizer state for it."""
        learner, own = self.replica.learner, updates_by_rank[self.team.rank]
        names = set().union(*updates_by_rank)
        patchy = [name for name in sorted(names) if not all(name in updates for updates in updates_by_rank)]
        if patchy:
            state = learner.optimizer_state()
            for offered in self.team.exchange("sharing state", {n: state[n] for n in patchy if n in own}):
                learner.load_optimizer_state({name: offered[name] for name in offered if name not in own})
        learner.set_updates(
            {name: max(updates.get(name, 0) for updates in updates_by_rank) for name in names}
        )

    def _average(self, arrays: list[Any], share: float) -> None:
        assert self.carrier
        if self._flat is None or len(self._flat.views) != len(arrays):
            self._flat = FlatBuffer(self.replica.learner, arrays, self.allocate)
        self._flat.store(arrays)
        # The model is averaged as changes since the last time, so that what none has changed keeps its bits.
        model = self._flat.split(len(arrays) - len(self._agreed.views))[1]
        as_changes(model, self._agreed.buffer, self.carrier.xp)
        self._flat.buffer *= share
        self.carrier.sum_in_any_order(self._flat.buffer)
        model += self._agreed.buffer
        self._flat.load_into(arrays)


_BY_NAME = {"sync": Sync, "average": Average}


@contextmanager
def joining(team: Group, packed: PackedSpec, state: State) -> Iterator[Strategy]:
    with on_device(packed, team.device) as recipe:
        strategy = _BY_NAME[recipe.strategy](recipe, team)
        strategy.replica.load(state)
        del packed, state  # which would stay in memory for the whole run
        yield strategy
