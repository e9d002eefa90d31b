"""One copy of the model on one device: it turns pieces into a flat gradient, and that into an update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.losses import Mean
from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.nested import map_leaves
from gpujobs.scheduler.seeding import seed_host
from gpujobs.scheduler.workers.startup import keep_heap
from gpujobs.training import changes as changed_values
from gpujobs.training.batches import Piece, takes_extra
from gpujobs.training.flat_buffer import Allocate, FlatBuffer, as_changes, float_type
from gpujobs.training.loss_scale import LossScale
from gpujobs.training.messages import PackedSpec, ReplicaSpec, Reply, State, Step, Work
from gpujobs.training.metrics import OUTPUTS, Scores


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
    density: float | None = None
    """If the loss is a `Mean` with a count: that count for each sample."""
    parts: tuple[float, ...] = ()
    """Likewise for each of the means that it mixes."""
    compares_samples: bool = False


Results = dict[int, PieceResult]
"""By the piece's index."""


class Replica:
    """A flat buffer holds a sum over pieces: of the gradients, then of the changes to the statistics.

    Computing a piece leaves the model as it was, so a step that is broken off has changed nothing.
    """

    def __init__(self, spec: ReplicaSpec, device: Device, allocate: Allocate, xp: Any) -> None:
        self.spec, self.learner, self.device = spec, spec.learner, device
        self._allocate, self._xp = allocate, xp
        self._loss = self.learner.counting_loss(_as_it_is if spec.on_batch else spec.loss)
        self._take_extra = {name for name, f in {"loss": spec.loss, **spec.metrics}.items() if takes_extra(f)}
        self._by_count = False
        """Whether the last batch's pieces differed in density, which is the guess for the next."""
        self._values = None if spec.changes is None else changed_values.survey(spec.parts, self.learner)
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
        self,
        step: int,
        pieces: Sequence[Piece],
        nodes: Sequence[sum_order.Node],
        gather: Callable[[Results], Results] = lambda own: own,
    ) -> Results:
        """Leave the sum for `nodes[i]` in `self.sum(i)`. The pieces are the nodes' terms, in order.

        `gather` adds the other ranks' results. Only all of them tell whether a `Mean` is weighted by its
        count or by its samples, so after a wrong guess the pieces are computed again.
        """
        results = gather(self._add_up(step, pieces, nodes))
        densities = {result.density for result in results.values()}
        if densities != {None} and self._by_count != (None not in densities and len(densities) > 1):
            self._by_count = not self._by_count
            results = gather(self._add_up(step, pieces, nodes))
        return results

    def _add_up(self, step: int, pieces: Sequence[Piece], nodes: Sequence[sum_order.Node]) -> Results:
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
        with self.learner.mode(training=False), self.learner.kept_weights():
            for piece in pieces:
                self._seed("validation", piece.index)
                scores[piece.index] = self._scores(piece, *self.evaluate(piece))
        return scores

    def state(self) -> State:
        # Some optimizers keep part of their state among their settings.
        drift = _changes(self._applied, self.learner.settings())
        state = self.learner.state() | {"drift": drift, "loss_scale": self.scale.state()}
        if self._values is not None:
            now = changed_values.survey(self.spec.parts, self.learner)
            state["numbers"] = changed_values.changed_numbers(self._values, now)
        return state

    def load(self, state: State) -> None:
        self.learner.load_state(state)
        self.scale.load(state.get("loss_scale"))

    def _differentiate(self, step: int, piece: Piece, into: FlatBuffer) -> PieceResult:
        self._seed(step, piece.index)
        self.learner.set_gradients([None] * self._parameter_count)
        with self.learner.mode(training=True):
            result, output, targets = self.evaluate(piece)
            mean = result if isinstance(result, Mean) else Mean(result, None)
            # The batch's true count is known only after the ranks' exchange; `apply` corrects this guess.
            expected, value, factor = _expected_count(result, piece), mean.value, piece.share
            if isinstance(result, tuple):
                value, factor = result[0], 1 / expected
            elif mean.count is not None and self._by_count:
                factor = mean.total_per_value(piece.samples) / piece.batch_labels
            elif mean.count == 0:
                factor = 1  # in all the pieces, whose values are then parts of one sum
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
        scores = self._scores(piece, result, output, targets)
        unused = [i for i, gradient in enumerate(gradients) if gradient is None]
        weight = piece.share if isinstance(result, Mean) else scores["loss"][1] / expected
        if mean.count is not None and self._by_count:
            weight = mean.count / piece.batch_labels
        density = None if mean.count is None else mean.count / piece.samples
        parts = tuple(count / piece.samples for count in mean.parts)
        counters, compares = self.learner.counters(), getattr(self._loss, "compares_samples", False)
        return PieceResult(
            scores, piece.samples, piece.share, weight, unused, counters, density, parts, compares
        )

    def evaluate(self, piece: Piece) -> tuple[Any, Any, tuple[Any, ...]]:
        """The loss, the model's output, and the target with any extra item."""
        x = map_leaves(self.learner.to_device, piece.x)
        if self.spec.on_batch:
            return self._loss(partial(self._on_batch, self.spec.on_batch, x), x)[0], None, ()
        targets = map_leaves(
            self.learner.to_device, (piece.y,) if piece.extra is None else (piece.y, piece.extra)
        )
        loss, output = self._loss(partial(self._forward, x), x, *self._targets_of("loss", targets))
        return loss, output, targets

    def _on_batch(self, on_batch: Callable[..., Any], batch: Any) -> Any:
        with self.learner.mixed_precision():
            return on_batch(self.learner.model, batch, *self._on_start_result)

    def _forward(self, x: Any) -> Any:
        output = self.learner.forward(x)
        if self.spec.loss is None and not self.learner.is_array(output):
            raise InputError(
                f"the model gave a {type(output).__name__}, but the default loss takes one array; "
                "for several outputs, pass loss=, which gets them as they are"
            )
        return output

    def _targets_of(self, name: str, targets: tuple[Any, ...]) -> tuple[Any, ...]:
        return targets if name in self._take_extra else targets[:1]

    def _scores(self, piece: Piece, loss: Any, output: Any, targets: tuple[Any, ...]) -> Scores:
        amount, count = self._sum_and_count(loss, piece)
        scores: Scores = {"loss": (np.asarray(amount).item(), np.asarray(count).item())}
        results = []
        with self.learner.without_graph():
            output = (
                map_leaves(self.learner.detach, output) if self.spec.metrics or piece.keep_outputs else None
            )
            for name, metric in self.spec.metrics.items():
                if metric is not None:
                    results.append(metric(output, *self._targets_of(name, targets)))
                    scores[name] = self._sum_and_count(results[-1], piece)
        counted = len(results) == len(self.spec.metrics) and all(isinstance(each, tuple) for each in results)
        if piece.keep_outputs and not counted:
            scores[OUTPUTS] = map_leaves(self._copy_to_host, (output, *targets)), piece.samples
        return scores

    def _copy_to_host(self, value: Any) -> Any:
        if self.learner.is_array(value):
            return np.array(self.learner.to_host(value))
        return None if value is None else type(value).__name__

    def _sum_and_count(self, result: Any, piece: Piece) -> tuple[Any, Any]:
        if isinstance(result, Mean):
            count = piece.samples if result.count is None else result.count
            return self._numbers(result.value) * result.total_per_value(piece.samples), count
        if not isinstance(result, tuple):
            return self._numbers(result) * piece.samples, piece.samples
        if len(result) != 2:
            raise InputError(
                "a loss or metric must give a mean or (sum, count); add up a loss's several terms"
            )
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
    changed_values.restore(changed_values.outside_pickles(spec.changes or {}), spec.parts, spec.learner)
    with spec.learner.set_up_on(device, spec.precision, deterministic=spec.microbatch is not None):
        yield spec


def step_reply(step: int, results: dict[int, PieceResult], penalty: Scores, work: Work) -> Reply:
    scores = {index: result.scores for index, result in results.items()}
    if 0 in scores:
        scores[0] = scores[0] | penalty
    samples = {index: result.samples for index, result in results.items()}
    return Reply(scores, step, samples, doubt=_doubt(list(results.values())), work=[work])


def _doubt(results: list[PieceResult]) -> str:
    """Why no weighting of these pieces gives the whole batch's loss."""
    if len(results) > 1 and any(result.compares_samples for result in results):
        return "compares a piece's samples with each other"
    if any(result.parts for result in results) and len({(r.density, r.parts) for r in results}) > 1:
        return "mixes a mean over some labels with other terms"
    return ""


def _as_it_is(loss: Any) -> Any:
    return loss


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
