"""Finds out whether a batch's pieces add up to its loss, by trying two of them apart and together."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.keywords import Keywords, loss_in
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.nested import leaves
from gpujobs.training.batches import Batch, Piece, as_one
from gpujobs.training.passes import Passes
from gpujobs.training.piece_results import Results, alone, rightly_weighted

PIECES, OUTPUTS_GATHERED, ONE_PIECE = "pieces", "batch", "one piece"
"""What the loss is computed on: each piece, all the pieces' outputs, or a batch that isn't cut at all."""
LEAST_ROWS, MOST_ELEMENTS = 8, 4096
"""A trial takes half of a piece, but so many rows. It compares so much of each parameter's gradient."""


def find_rule(passes: Passes, pieces: Sequence[Piece], pieces_fail: bool, keeps: bool) -> tuple[str, bool]:
    """The rule, and whether its cause is that a forward pass uses what the one before has left.

    `pieces_fail` says that the pieces are known not to add up, though the rows tried may not show it.
    `keeps` says that a pass leaves something in the model or the loss.
    """
    trial = _Trial(passes, pieces, keeps)
    with warnings.catch_warnings(action="ignore"):  # they would be about sizes that the run doesn't have
        if keeps and trial.carries_state():
            return ONE_PIECE, True
        return _rule(trial, passes.learner, pieces_fail), False


def _rule(trial: "_Trial", learner: Learner, pieces_fail: bool) -> str:
    same, alike = trial.tolerances()
    for mode in learner.trial_modes():
        whole = trial.gradient(mode, [trial.whole])
        apart = None if pieces_fail else trial.gradient(mode, trial.parts)
        if _close(apart, whole, same):
            break
        gathered = None if trial.has_own_loss else trial.gradient(mode, trial.parts, gather=True)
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
    def __init__(self, passes: Passes, pieces: Sequence[Piece], keeps: bool) -> None:
        self._snapshot = passes.effects.snapshot() if keeps else None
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
        self.has_own_loss = False
        """Whether it gives a loss for keywords. With gathered outputs, that would weigh by samples."""

    def carries_state(self) -> bool:
        """Whether a piece's gradient depends on which piece came before or, with microbatch, on how many."""
        mode, found = self._learner.trial_modes()[0], []
        earlier = self.parts if self._passes.spec.microbatch is None else [self.parts[0], None]
        for piece in earlier:
            found.append(self.gradient(mode, self.parts[1:], after=piece))
        return all(each is not None for each in found) and not _close(
            found[0], found[1], self.tolerances()[1] / 10
        )

    def _undo(self) -> None:
        self._passes.undo()
        if self._snapshot:
            self._snapshot.restore()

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
        after: Piece | None = None,
    ) -> np.ndarray | None:
        """Part of the gradient that these pieces give, or None if the model or the loss can't take them."""
        gradients: dict[int, np.ndarray] = {}

        def compute(by_count: bool) -> Results:
            others, results = self._passes.others(pieces, key, alone) if gather else {}, {}
            for piece in pieces:
                self._undo()
                if after:
                    self._passes.differentiate(after, key, False, None, 1)
                    self._passes.undo()
                # The run's own loss scale may still be one that overflows.
                scale = min(self._passes.scale.value, 256)
                results[piece.index], evaluated = self._passes.differentiate(
                    piece, key, by_count, others.get(piece.index), scale
                )
                self.has_only_rows &= all(
                    getattr(leaf, "ndim", 0) for leaf in leaves(evaluated.output) if leaf is not None
                )
                self.has_own_loss |= isinstance(piece.x, Keywords) and loss_in(evaluated.output) is not None
                gradients[piece.index] = self._sample()
            return results

        total = None
        with suppress(Exception), self._passes.undone_on_error(), mode():
            weight = math.fsum(result.weight for result in rightly_weighted(compute, False)[0].values())
            total = sum(gradients.values(), np.zeros(1)) / (weight or 1)
        self._undo()
        return total if total is not None and np.isfinite(total).all() else None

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
