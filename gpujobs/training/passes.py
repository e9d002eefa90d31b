"""Forward and backward passes over a batch's pieces, each of which finds the model as it was before all."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.losses import Mean
from gpujobs.training.batches import Piece
from gpujobs.training.evaluation import Evaluated, Evaluator, Others
from gpujobs.training.flat_buffer import FlatBuffer, float_type, zeros_of
from gpujobs.training.keyword_batches import filling
from gpujobs.training.loss_scale import LossScale
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.piece_results import Gather, PieceResult, weighting
from gpujobs.training.side_effects import SideEffects


class Passes:
    def __init__(self, spec: ReplicaSpec, device: Device, xp: Any) -> None:
        self.spec, self.learner, self.device = spec, spec.learner, device
        self.gpu: Any = None if xp is np else self.learner.gpu
        """With it, the flat buffers are on the GPU, and so are the numbers that an update needs."""
        self.evaluator, self.effects = Evaluator(spec, device), SideEffects(spec)
        self.scale = LossScale(enabled=spec.precision == "fp16")
        self.parameter_count = len(self.learner.parameters())
        self.dtype = float_type(self.learner, self.learner.arrays())
        self.statistics = FlatBuffer(self.learner, self.learner.statistics(), zeros_of(xp), self.dtype)
        """The running statistics, such as BatchNorm's, as they were before the step."""

    def begin(self, training: bool = True) -> None:
        """Remember what a forward pass may change."""
        self.statistics.store(self.learner.statistics())
        self.counters = self.learner.counters(bool(self.gpu))
        self.effects.begin(training)

    def undo(self) -> None:
        """Put the buffers back."""
        self.statistics.load_into(self.learner.statistics())
        self.learner.set_counters(self.counters)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.undo()
            self.effects.take(0)
            raise

    def others(self, pieces: Sequence[Piece], key: int | str, gather: Gather) -> dict[int, Others]:
        """For each of this rank's pieces, its way to all the outputs. Several need a forward pass ahead."""
        evaluator = self.evaluator
        if len(pieces) == 1:
            (only,) = pieces
            return {only.index: lambda output: gather({only.index: evaluator.rows(only, output)}, large=True)}
        own = {}
        for piece in pieces:
            own[piece.index] = evaluator.rows(piece, evaluator.output(piece, key))
            self.undo()
            self.effects.take(0)
        rows = gather(own, large=True)
        return dict.fromkeys(own, lambda output: rows)

    def differentiate(
        self,
        piece: Piece,
        key: int | str,
        by_count: bool,
        others: Others | None,
        scale: Any,
        around_backward: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> tuple[PieceResult, Evaluated]:
        """Leave the piece's gradient in the learner, and its buffers too until `undo`."""
        learner, samples = self.learner, piece.samples
        learner.set_gradients([None] * self.parameter_count)
        loss = (evaluated := self.evaluator.evaluate(piece, key, others)).loss
        value, factor, weight = weighting(loss, piece, by_count, learner.gpu.number if learner.gpu else float)
        if math.prod(getattr(value, "shape", ())) != 1:
            raise InputError(f"the loss must give one number or (sum, count), not shape {tuple(value.shape)}")
        mean, parts = loss if isinstance(loss, Mean) else Mean(None, None), None
        if mean.parts:
            parts = learner.read_later(mean.parts, lambda *counts: tuple(c.item() / samples for c in counts))
        # Queued ahead of the backward pass, so that the GPU still has work if the host must wait for it.
        early = (
            self.evaluator.loss_score(piece, evaluated) if learner.gpu and learner.is_array(value) else None
        )
        with around_backward():
            learner.backward(value, factor * scale)
        loss_score = early or self.evaluator.loss_score(piece, evaluated)
        result = PieceResult(
            [loss_score, *self.evaluator.metric_scores(piece, evaluated)],
            samples,
            piece.share,
            weight if self.gpu else float(weight),
            learner.unused(),
            learner.counters(bool(self.gpu)),
            self.effects.take(samples),
            None if mean.count is None else mean.count / samples,
            parts,
            evaluated.by_sample,
            evaluated.operations,
            filling(piece.x),
        )
        return result, evaluated
