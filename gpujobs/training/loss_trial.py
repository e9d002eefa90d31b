"""Finds out whether a batch's pieces add up to its loss, by trying two of them apart and together."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from gpujobs.nested import leaves
from gpujobs.training.batches import Batch, Piece, as_one
from gpujobs.training.passes import Passes
from gpujobs.training.piece_results import Results, alone, rightly_weighted

PIECES, OUTPUTS_GATHERED, ONE_PIECE = "pieces", "batch", "one piece"
"""What the loss is computed on: each piece, all the pieces' outputs, or a batch that isn't cut at all."""
LEAST_ROWS, MOST_ELEMENTS = 8, 4096
"""A trial takes half of a piece, but so many rows. It compares so much of each parameter's gradient."""


def find_rule(passes: Passes, pieces: Sequence[Piece], pieces_fail: bool) -> str:
    """`pieces_fail` says that the pieces are known not to add up, though the rows tried may not show it."""
    trial, learner = _Trial(passes, pieces), passes.learner
    same, alike = trial.tolerances()
    for mode in learner.trial_modes():
        whole = trial.gradient(mode, [trial.whole])
        apart = None if pieces_fail else trial.gradient(mode, trial.parts)
        if _close(apart, whole, same):
            break
        gathered = trial.gradient(mode, trial.parts, gather=True)
        helps = gathered is not None and (
            trial.has_only_rows if pieces_fail else not _close(gathered, apart, same)
        )
        # Only if the model draws no random numbers can the whole be compared with its parts.
        if _close(trial.gradient(mode, [trial.whole], key="again"), whole, alike / 10):
            if helps and _close(gathered, whole, alike):
                return OUTPUTS_GATHERED
            if not _close(apart, whole, alike):
                return ONE_PIECE
            break
        if helps:
            return OUTPUTS_GATHERED
    return ONE_PIECE if pieces_fail else PIECES


class _Trial:
    def __init__(self, passes: Passes, pieces: Sequence[Piece]) -> None:
        self._passes, self._learner = passes, passes.learner
        cut = [
            _as_batch(p).piece(p.index, range(min(p.samples, max(LEAST_ROWS, p.samples // 2))))
            for p in pieces
        ]
        batch, middle = _as_batch(as_one(cut)), cut[0].samples
        self.whole = batch.piece(0, range(batch.samples))
        self.parts = [batch.piece(0, range(middle)), batch.piece(1, range(middle, batch.samples))]
        self.has_only_rows = True
        """Whether the model gives nothing that it has computed from a whole piece, such as a loss."""

    def tolerances(self) -> tuple[float, float]:
        """How far rounding parts two gradients: from the same forward passes, and from other ones."""
        passes = self._passes
        if passes.spec.precision != "fp32" or any(p.itemsize < 4 for p in self._learner.parameters()):
            return 3e-3, 5e-2
        return (1e-4, 1e-2) if passes.device.is_gpu else (1e-5, 1e-3)  # a GPU may round to TF32

    def gradient(
        self,
        mode: Callable[[], AbstractContextManager[None]],
        pieces: list[Piece],
        gather: bool = False,
        key: str = "trial",
    ) -> np.ndarray | None:
        """Part of the gradient that these pieces give, or None if the model or the loss can't take them."""
        gradients: dict[int, np.ndarray] = {}

        def compute(by_count: bool) -> Results:
            others, results = self._passes.others(pieces, key, alone) if gather else {}, {}
            for piece in pieces:
                # The run's own loss scale may still be one that overflows.
                scale = min(self._passes.scale.value, 256)
                results[piece.index], evaluated = self._passes.differentiate(
                    piece, key, by_count, others.get(piece.index), scale
                )
                self.has_only_rows &= all(
                    getattr(leaf, "ndim", 0) for leaf in leaves(evaluated.output) if leaf is not None
                )
                gradients[piece.index] = self._sample()
                self._passes.undo()
            return results

        with suppress(Exception), self._passes.undone_on_error(), mode():
            weight = math.fsum(result.weight for result in rightly_weighted(compute, False)[0].values())
            total = sum(gradients.values(), np.zeros(1)) / (weight or 1)
            return total if np.isfinite(total).all() else None
        return None

    def _sample(self) -> np.ndarray:
        def of(parameter: Any, gradient: Any) -> np.ndarray:
            step = math.prod(parameter.shape) // MOST_ELEMENTS | 1
            if gradient is None:
                return np.zeros(len(range(0, math.prod(parameter.shape), step)))
            return np.array(self._learner.to_host(gradient.reshape(-1)[::step]))

        return np.concatenate(list(map(of, self._learner.parameters(), self._learner.gradients())))


def _as_batch(piece: Piece) -> Batch:
    return Batch(piece.x, piece.y, piece.samples, extra=piece.extra, changes=piece.changes)


def _close(first: np.ndarray | None, second: np.ndarray | None, tolerance: float) -> bool:
    if first is None or second is None:
        return False
    return bool(np.linalg.norm(first - second) <= tolerance * np.linalg.norm(second))
