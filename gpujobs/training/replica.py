"""One copy of the model on one device: it turns pieces into a flat gradient, and that into an update."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

from gpujobs.comm import sum_order
from gpujobs.devices import Device
from gpujobs.kernels.frameworks.late import Late
from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.scheduler.workers.startup import keep_heap
from gpujobs.training import changes as changed_values
from gpujobs.training.batches import Piece
from gpujobs.training.buckets import Buckets
from gpujobs.training.flat_buffer import Allocate, FlatBuffer, as_changes
from gpujobs.training.loss_rule import LossRule
from gpujobs.training.messages import PackedSpec, ReplicaSpec, Reply, Score, State, Step, Work
from gpujobs.training.metrics import Scores
from gpujobs.training.optimizer_parts import OptimizerParts
from gpujobs.training.passes import Passes
from gpujobs.training.piece_results import (
    Gather,
    PieceResult,
    Results,
    all_finite,
    alone,
    rightly_weighted,
)

_ROUNDING = 1e-14


class Replica:
    """A flat buffer holds a sum over pieces: of the gradients, then of the changes to the statistics.

    Computing a piece leaves the model as it was, so a step that is broken off has changed nothing.
    """

    def __init__(self, spec: ReplicaSpec, device: Device, allocate: Allocate, xp: Any) -> None:
        self.spec, self.learner, self.device = spec, spec.learner, device
        self._allocate, self._xp = allocate, xp
        self.passes = Passes(spec, device, xp)
        self.scale, self.statistics = self.passes.scale, self.passes.statistics
        self.loss = LossRule(self.passes)
        self._by_count = False
        """Whether the last batch's pieces differed in density, which is the guess for the next."""
        self._values = changed_values.survey(spec.parts, self.learner) if spec.has_callback else None
        self._optimizer_parts = OptimizerParts(spec)
        self._requested = self._applied = self.learner.settings()
        self._parameter_count = self.passes.parameter_count
        self._frozen = self.learner.digests(set(self.learner.frozen_keys()))
        """The weights that the caller has as they are here, and so isn't sent."""
        self.sums: list[FlatBuffer] = []
        self.buckets: Buckets | None = None
        """If there are any, it is for them to put the gradients in the flat buffer."""
        self._plain_update = spec.penalty is None and self.learner.has_plain_update()
        gpu_skips = self.passes.gpu and self._plain_update and self.learner.can_skip_updates()
        self._gpu_skips_overflows = bool(self.scale.enabled and gpu_skips)

    def sum(self, slot: int) -> FlatBuffer:
        while len(self.sums) <= slot:
            self.sums.append(
                FlatBuffer(self.learner, self.learner.arrays(), self._allocate, self.passes.dtype)
            )
        return self.sums[slot]

    def accumulate(
        self,
        step: int,
        pieces: Sequence[Piece],
        nodes: Sequence[sum_order.Node],
        gather: Gather = alone,
        share: Callable[[Results], Results] | None = None,
    ) -> Results:
        """Leave the sum for `nodes[i]` in `self.sum(i)`. The pieces are the nodes' terms, in order.

        `share` takes the place of `gather` for the pieces' results.
        """

        def compute(by_count: bool) -> Results:
            if start and next(attempts):
                start.restore()
            return (share or gather)(self._add_up(step, pieces, nodes, gather, by_count))

        self.passes.begin()
        start, attempts = self.passes.effects.start, count()
        results, self._by_count = rightly_weighted(compute, self._by_count)
        return compute(False) if self.loss.changes_after(pieces, results, gather) else results

    def _add_up(
        self,
        step: int,
        pieces: Sequence[Piece],
        nodes: Sequence[sum_order.Node],
        gather: Gather,
        by_count: bool,
    ) -> Results:
        passes, results = self.passes, Results()
        around_backward = self.buckets.filling if self.buckets else nullcontext

        def compute_next(into: FlatBuffer) -> None:
            if (piece := next(waiting, None)) is None:  # it has joined the first
                into.buffer[...] = 0
                return
            results[piece.index], _ = passes.differentiate(
                piece, step, by_count, others.get(piece.index), self.scale.value, around_backward
            )
            self._store(piece, into)
            passes.undo()

        with passes.undone_on_error(), self.learner.mode(training=True):
            own, others = self.loss.share_out(pieces, step, gather)
            waiting = iter(own)
            for slot, node in enumerate(nodes):
                self._add_terms(node, slot, compute_next)
        return results

    def _add_terms(self, node: sum_order.Node, slot: int, compute_next: Callable[[FlatBuffer], None]) -> None:
        if node[1] - node[0] == 1:
            compute_next(self.sum(slot))
            return
        for offset, child in enumerate(sum_order.children(node)):
            self._add_terms(child, slot + offset, compute_next)
        self.sum(slot).buffer += self.sum(slot + 1).buffer

    def _store(self, piece: Piece, into: FlatBuffer) -> None:
        scaled, changes = into.split(self._parameter_count)
        if not self.buckets:
            into.store(self.learner.gradients())
            self.scale.remove_from(scaled)
        if statistics := self.learner.statistics():
            into.store(statistics, self._parameter_count)
            as_changes(changes, self.statistics.buffer, self._xp)
            changes *= piece.share

    def apply(
        self, step: Step, total: FlatBuffer, results: Sequence[PieceResult], statistics: Any
    ) -> Late[Scores] | None:
        """Update by the pieces' sum, adding its changes to the flat `statistics`. Returns the penalty.

        A loss that isn't finite stops the run. On a GPU it isn't known yet, and spoils the weights, but the
        caller reads all replies before it asks for those.
        """
        if not (self.passes.gpu or all_finite(results)):
            return None
        gradients, changes = total.split(self._parameter_count)
        if len(changes):
            self._divide(changes, [result.share for result in results])
            changes += statistics
            total.load_into(self.learner.statistics())
        self.learner.set_counters(results[0].counters)
        self.passes.effects.apply([result.effects for result in results])
        self._divide(gradients, [result.weight for result in results])
        finite = self.scale.accepts_on_gpu(gradients, self._xp) if self._gpu_skips_overflows else None
        if finite is None and not self.scale.accepts(gradients, self._xp):
            return None
        unused = set.intersection(*(set(result.unused) for result in results))
        views = total.views[: self._parameter_count]
        self.learner.set_gradients([None if i in unused else view for i, view in enumerate(views)])
        penalty = None
        if not self._plain_update:
            self.passes.evaluator.seed(step.index, "update")
            penalty = self._penalise()
            self.learner.run_gradient_hooks()
        if self.spec.clip_norm is not None:
            self.learner.clip(self.spec.clip_norm)
        self._apply_settings(step.settings, step.rate_factor)
        self.learner.update() if finite is None else self.learner.update_if(finite)
        return penalty

    def _divide(self, array: Any, terms: list[Any]) -> None:
        """By the terms' sum, unless only rounding keeps that from 1, or nothing was counted."""
        gpu, known = self.passes.gpu, all(isinstance(term, float) for term in terms)
        divisor = math.fsum(terms) if known else gpu.fsum(terms)
        if not known:
            array /= self._xp.where((divisor == 0) | (abs(divisor - 1) <= _ROUNDING), 1, divisor)
        elif divisor and abs(divisor - 1) > _ROUNDING:
            array /= gpu.number(divisor) if gpu else divisor

    def score(self, message: Score, gather: Gather = alone) -> list[tuple[int, Late[Scores]]]:
        passes, pieces, scores, effects = self.passes, message.pieces, [], {}
        if message.try_loss:
            self.loss.try_before_scoring(pieces, gather)
        with self.learner.mode(training=False), self.learner.kept_weights():
            passes.begin(training=False)
            with passes.undone_on_error():
                own, others = self.loss.share_out(pieces, "validation", gather)
                for piece in own:
                    evaluated = passes.evaluator.evaluate(piece, "validation", others.get(piece.index))
                    scores.append((piece.index, passes.evaluator.loss_score(piece, evaluated)))
                    scores += [(piece.index, s) for s in passes.evaluator.metric_scores(piece, evaluated)]
                    effects[piece.index] = passes.effects.take(piece.samples)
            if passes.effects and (effects := gather(effects)):
                passes.effects.apply(list(effects.values()))
        return scores

    def reply(self, step: int, results: Results, penalty: Late[Scores] | None, work: Work) -> Reply:
        late = [(index, scores) for index, result in results.items() for scores in result.scores]
        if penalty and 0 in results:
            late.append((0, penalty))
        samples = {index: result.samples for index, result in results.items()}
        reply = Reply({}, step, samples, note=self.note, work=[work], late=late)
        return reply if self.learner.gpu else reply.fetch()

    @property
    def note(self) -> str:
        return self.loss.note or self.passes.effects.note

    def state(self) -> State:
        # Some optimizers keep part of their state among their settings.
        drift = _changes(self._applied, self.learner.settings())
        self._frozen = self.learner.unchanged(self._frozen)  # a forward pass or a hook may change any
        state = self.learner.state(self._frozen) | {"drift": drift, "loss_scale": self.scale.state()}
        numbers = self.passes.effects.numbers() | self._optimizer_parts.changed()
        if self._values is not None:
            now = changed_values.survey(self.spec.parts, self.learner)
            numbers |= changed_values.changed_numbers(self._values, now)
        return state | {"numbers": numbers, "loss_rule": self.loss.rule}

    def load(self, state: State) -> None:
        self.learner.load_state(state)
        self.scale.load(state.get("loss_scale"))
        self.loss.rule = state.get("loss_rule", self.loss.rule)
        numbers = {path: value for path, value in state.get("numbers", {}).items() if value is not None}
        changed_values.restore(numbers, self.spec.roots, self.learner)

    def _penalise(self) -> Late[Scores] | None:
        if self.spec.penalty is None:
            return None
        with self.learner.mode(training=True):
            value = self.spec.penalty(self.learner.model)
            self.learner.backward(value, 1.0)
        return self.learner.read_later([value], lambda array: {"penalty": (array.item(), 1)})

    def _apply_settings(self, requested: Settings, rate_factor: float) -> None:
        """Apply only what the caller has changed, since an optimizer may change its other settings itself."""
        changes, rate = _changes(self._requested, requested), self.learner.rate_name
        for changed, group in zip(changes, requested, strict=True):
            if rate and group.get(rate) is not None:
                changed[rate] = group[rate] * rate_factor
        self.learner.change_settings(changes)
        self._requested = requested
        self._applied = [old | changed for old, changed in zip(self._applied, changes, strict=True)]


@contextmanager
def on_device(packed: PackedSpec, device: Device) -> Iterator[ReplicaSpec]:
    """The spec, with its learner ready to compute here."""
    keep_heap()
    spec = packed.unpack(device)
    del packed
    changed_values.restore(changed_values.outside_pickles(spec.changes), spec.roots, spec.learner)
    with spec.learner.set_up_on(device, spec.precision, deterministic=spec.microbatch is not None):
        yield spec


def _changes(old: Settings, new: Settings) -> Settings:
    return [
        {name: value for name, value in after.items() if name not in before or before[name] != value}
        for before, after in zip(old, new, strict=True)
    ]
