"""One copy of the model on one device: it turns pieces into a flat gradient, and that into an update."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.learner import Settings
from gpujobs.nested import map_leaves
from gpujobs.scheduler.seeding import seed_host
from gpujobs.scheduler.workers.startup import keep_heap
from gpujobs.training.batches import Piece
from gpujobs.training.flat_buffer import Allocate, FlatBuffer, as_changes, float_type
from gpujobs.training.messages import PackedSpec, ReplicaSpec, Reply, State, Step, Work
from gpujobs.training.metrics import Scores

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class PieceResult:
    """What the update must know of a piece, besides its gradient."""

    scores: Scores
    samples: int
    share: float
    """The piece's fraction of the batch's samples."""
    weight: float
    """The piece's gradient is that of its mean loss times this. A batch's weights usually add up to 1."""
    unused: list[int]
    """The parameters that got no gradient."""
    counters: list[Any]


class LossScale:
    """Keeps small gradients from vanishing in float16. It is a power of two, so taking it off is exact."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._good_steps = enabled, 0
        self.value = INITIAL_SCALE if enabled else 1.0

    def remove_from(self, gradients: Any) -> None:
        if self._enabled:
            gradients /= self.value

    def accepts(self, gradients: Any, xp: Any) -> bool:
        """Whether to make this update. After an overflow it is skipped, and the scale is halved."""
        if not self._enabled:
            return True
        finite = bool(xp.isfinite(gradients).all())
        self._good_steps = self._good_steps + 1 if finite else 0
        if not finite:
            self.value /= 2
        elif self._good_steps % GROWTH_INTERVAL == 0:
            self.value *= 2
        return finite

    def state(self) -> tuple[float, int] | None:
        return (self.value, self._good_steps) if self._enabled else None

    def load(self, state: tuple[float, int] | None) -> None:
        if self._enabled and state:
            self.value, self._good_steps = state


class Replica:
    """A flat buffer holds a sum over pieces: of the gradients, then of the changes to the statistics.

    Computing a piece leaves the model as it was, so a step that is broken off has changed nothing.
    """

    def __init__(self, spec: ReplicaSpec, device: Device, allocate: Allocate, xp: Any) -> None:
        self.spec, self.learner, self.device = spec, spec.learner, device
        self._allocate, self._xp = allocate, xp
        self._loss = self.learner.counting_loss(spec.loss)
        self.scale = LossScale(enabled=spec.precision == "fp16")
        self._requested = self._applied = self.learner.settings()
        self._parameter_count = len(self.learner.parameters())
        self._dtype = float_type(self.learner, self.learner.arrays())
        self.statistics = FlatBuffer(self.learner, self.learner.statistics(), xp.zeros, self._dtype)
        """The running statistics, such as BatchNorm's, as they were before the step."""
        self.sums: list[FlatBuffer] = []
        self._on_start_result: tuple[Any, ...] = ()

    def start(self) -> None:
        """Run the user's callback for a process that will compute."""
        if self.spec.on_start:
            self._on_start_result = (self.spec.on_start(self.device),)

    def sum(self, slot: int) -> FlatBuffer:
        while len(self.sums) <= slot:
            self.sums.append(FlatBuffer(self.learner, self.learner.arrays(), self._allocate, self._dtype))
        return self.sums[slot]

    def accumulate(
        self, step: int, pieces: Sequence[Piece], nodes: Sequence[sum_order.Node]
    ) -> dict[int, PieceResult]:
        """Leave the sum for `nodes[i]` in `self.sum(i)`. The pieces are the nodes' terms, in order."""
        self.statistics.store(self.learner.statistics())
        counters, waiting, results = self.learner.counters(), iter(pieces), {}

        def add_up(node: sum_order.Node, slot: int) -> None:
            if node[1] - node[0] == 1:
                piece = next(waiting)
                results[piece.index] = self._differentiate(step, piece, self.sum(slot))
                self.learner.set_counters(counters)
                return
            left, right = sum_order.children(node)
            add_up(left, slot)
            add_up(right, slot + 1)
            self.sum(slot).buffer += self.sum(slot + 1).buffer

        for slot, node in enumerate(nodes):
            add_up(node, slot)
        return results

    def apply(self, step: Step, total: FlatBuffer, results: Sequence[PieceResult], statistics: Any) -> Scores:
        """Update by the pieces' sum, adding its changes to the flat `statistics`. Returns the penalty."""
        if not all(math.isfinite(result.scores["loss"][0]) for result in results):
            return {}  # the training loop stops the run
        gradients, changes = total.split(self._parameter_count)
        _divide(changes, math.fsum(result.share for result in results))
        changes += statistics
        total.load_into(self.learner.statistics())
        self.learner.set_counters(results[0].counters)
        _divide(gradients, math.fsum(result.weight for result in results))
        if not self.scale.accepts(gradients, self._xp):
            return {}
        unused = set.intersection(*(set(result.unused) for result in results))
        views = total.views[: self._parameter_count]
        self.learner.set_gradients([None if i in unused else view for i, view in enumerate(views)])
        self._seed(step.index, "update")
        penalty = self._penalise()
        if self.spec.clip_norm is not None:
            self.learner.clip(self.spec.clip_norm)
        self._apply_settings(step.settings, step.rate_factor)
        self.learner.update()
        return penalty

    def score(self, pieces: Sequence[Piece]) -> dict[int, Scores]:
        scores = {}
        with self.learner.mode(training=False):
            for piece in pieces:
                self._seed("validation", piece.index)
                scores[piece.index] = self._scores(piece, *self._evaluate(piece))
        return scores

    def state(self) -> State:
        # Some optimizers keep part of their state among their settings.
        drift = _changes(self._applied, self.learner.settings())
        weights, optimizer = self.learner.weights(), self.learner.optimizer_state()
        return {"weights": weights, "optimizer": optimizer, "drift": drift, "loss_scale": self.scale.state()}

    def load(self, state: State) -> None:
        self.learner.load_state(state)
        self.scale.load(state.get("loss_scale"))

    def _differentiate(self, step: int, piece: Piece, into: FlatBuffer) -> PieceResult:
        self._seed(step, piece.index)
        self.learner.set_gradients([None] * self._parameter_count)
        with self.learner.mode(training=True):
            result, output, target = self._evaluate(piece)
            # The batch's true count is known only after the ranks' exchange; `apply` corrects this guess.
            expected = _expected_count(result, piece)
            value, factor = (result[0], 1 / expected) if isinstance(result, tuple) else (result, piece.share)
            if np.prod(getattr(value, "shape", ())) != 1:
                raise InputError(
                    f"the loss must give one number or (sum, count), not shape {tuple(value.shape)}"
                )
            self.learner.backward(value, factor * self.scale.value)
        gradients, statistics = self.learner.gradients(), self.learner.statistics()
        into.store([*gradients, *statistics])
        scaled, changes = into.split(self._parameter_count)
        self.scale.remove_from(scaled)
        if statistics:
            as_changes(changes, self.statistics.buffer, self._xp)
            changes *= piece.share
            self.statistics.load_into(statistics)
        scores = self._scores(piece, result, output, target)
        unused = [i for i, gradient in enumerate(gradients) if gradient is None]
        weight = scores["loss"][1] / expected
        return PieceResult(scores, piece.samples, piece.share, weight, unused, self.learner.counters())

    def _evaluate(self, piece: Piece) -> tuple[Any, Any, Any]:
        x = map_leaves(self.learner.to_device, piece.x)
        if self.spec.on_batch:
            with self.learner.mixed_precision():
                return self.spec.on_batch(self.learner.model, x, *self._on_start_result), None, None
        y = map_leaves(self.learner.to_device, piece.y)
        output = self.learner.forward(x)
        return self._loss(output, y), output, y

    def _scores(self, piece: Piece, loss: Any, output: Any, target: Any) -> Scores:
        amount, count = self._sum_and_count(loss, piece)
        scores = {"loss": (np.asarray(amount).item(), np.asarray(count).item())}
        with self.learner.without_graph():
            output = map_leaves(self.learner.detach, output) if self.spec.metrics else None
            for name, metric in self.spec.metrics.items():
                scores[name] = self._sum_and_count(metric(output, target), piece)
        return scores

    def _sum_and_count(self, result: Any, piece: Piece) -> tuple[Any, Any]:
        if not isinstance(result, tuple):
            return self._numbers(result) * piece.samples, piece.samples
        if len(result) != 2:
            raise InputError(f"a loss or metric must give a mean or (sum, count), not {len(result)} values")
        return self._numbers(result[0]), piece.share if result[1] is None else self._numbers(result[1])

    def _numbers(self, value: Any) -> Any:
        array = self.learner.to_host(value).astype(np.float64)
        return array if array.ndim else float(array)

    def _penalise(self) -> Scores:
        if self.spec.penalty is None:
            return {}
        with self.learner.mode(training=True):
            value = self.spec.penalty(self.learner.model)
            self.learner.backward(value, 1.0)
        return {"penalty": (self.learner.to_host(value).item(), 1)}

    def _apply_settings(self, requested: Settings, rate_factor: float) -> None:
        """Apply only what the caller has changed, since an optimizer may change its other settings itself."""
        changes, rate = _changes(self._requested, requested), self.learner.rate_name
        for changed, group in zip(changes, requested, strict=True):
            if rate and group.get(rate) is not None:
                changed[rate] = group[rate] * rate_factor
        self.learner.change_settings(changes)
        self._requested = requested
        self._applied = [old | changed for old, changed in zip(self._applied, changes, strict=True)]

    def _seed(self, *key: int | str) -> None:
        seed = seed_host(self.spec.seed, *key)
        if self.device.is_gpu:
            self.learner.seed_gpu(seed)


@contextmanager
def on_device(packed: PackedSpec, device: Device) -> Iterator[ReplicaSpec]:
    """The spec, with its learner ready to compute here."""
    keep_heap()
    spec = packed.unpack(device)
    del packed
    with spec.learner.set_up_on(device, spec.precision, deterministic=spec.microbatch is not None):
        yield spec


def step_reply(step: int, results: dict[int, PieceResult], penalty: Scores, work: Work) -> Reply:
    scores = {index: result.scores for index, result in results.items()}
    if 0 in scores:
        scores[0] = scores[0] | penalty
    samples = {index: result.samples for index, result in results.items()}
    return Reply(scores, step, samples, work=[work])


def _expected_count(loss: Any, piece: Piece) -> int:
    if not isinstance(loss, tuple):
        return piece.batch_samples
    return 1 if loss[-1] is None else piece.batch_labels


def _divide(array: Any, divisor: float) -> None:
    """Skips the pass over memory where only rounding keeps the divisor from 1, or nothing was counted."""
    if divisor and abs(divisor - 1) > 1e-14:
        array /= divisor


def _changes(old: Settings, new: Settings) -> Settings:
    return [
        {name: value for name, value in after.items() if name not in before or before[name] != value}
        for before, after in zip(old, new, strict=True)
    ]
