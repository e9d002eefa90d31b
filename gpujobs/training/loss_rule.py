"""How a batch's loss comes from its pieces. It is their weighted sum, until a trial shows otherwise."""

import operator
from collections.abc import Sequence

from gpujobs.training.batches import Piece, as_one
from gpujobs.training.changes import spelt
from gpujobs.training.evaluation import Others
from gpujobs.training.loss_trial import ONE_PIECE, OUTPUTS_GATHERED, PIECES, find_rule
from gpujobs.training.passes import Passes
from gpujobs.training.piece_results import Gather, Results, all_finite, cannot_be_weighted

MOST_FORMS = 8
"""For so many different numbers of operations, a loss is tried at once."""
_WHOLE = "each batch runs whole on one device"
_KEEPS = "{} carries data from one forward pass to the next, so {}; make it a buffer"
_NOTE = (
    "the model mixes a batch's samples, or has a loss that is no mean over them, so {}; have it return a row "
    "for each sample and leave the rest to loss=, or pass loss_on='pieces' to accept a loss for each piece"
)


class LossRule:
    """All ranks call each method alike, and so have the same rule."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._unproven_steps = passes, 0
        self._forms: set[tuple[int, ...]] = set()
        self.rule, self.note = passes.spec.loss_on, ""

    def changes_after(self, pieces: Sequence[Piece], results: Results, gather: Gather) -> bool:
        """Whether this batch, of which these are the rank's pieces, must be computed again in another way."""
        if self.rule or len(results) < 2 or not self._trial_due(results):
            return False
        kept, fail = next(iter(results.values())).effects.kept, cannot_be_weighted(results.values())
        rule, carried = self._try(pieces, list(results)[:2], gather, fail, bool(kept))
        if rule == PIECES:
            return False
        # With microbatch, a whole batch may not fit on a device.
        may_join = self._passes.spec.microbatch is None
        self.rule = rule if rule != ONE_PIECE or may_join else PIECES
        if rule == ONE_PIECE and all_finite([result for result in results.values() if result.scores]):
            outcome = _WHOLE if may_join else "the result depends on microbatch"
            self.note = _KEEPS.format(spelt(kept), outcome) if carried else _NOTE.format(outcome)
        return self.rule != PIECES

    def try_before_scoring(self, pieces: Sequence[Piece], gather: Gather) -> None:
        """For a replica that validates before its first step, as after a stop during validation."""
        indices = [] if self.rule else list(gather(dict.fromkeys(piece.index for piece in pieces)))
        if len(indices) > 1:
            self._passes.begin(training=False)  # or only the rank that tries would learn of side effects
            rule, _ = self._try(pieces, indices[:2], gather, fail=False, keeps=True)
            if rule == OUTPUTS_GATHERED or (rule == ONE_PIECE and self._passes.spec.microbatch is None):
                self.rule = rule
                self.note = _NOTE.format(_WHOLE) if rule == ONE_PIECE else ""

    def _try(
        self, pieces: Sequence[Piece], indices: list[int], gather: Gather, fail: bool, keeps: bool
    ) -> tuple[str, bool]:
        own, first = {piece.index: piece for piece in pieces if piece.index in indices}, indices[0]
        tried = list(gather(own, large=True).values())
        return gather({first: find_rule(self._passes, tried, fail, keeps)} if first in own else {})[first]

    def _trial_due(self, results: Results) -> bool:
        """A loss may show only later how it uses the batch, above all if it counts its steps."""
        if cannot_be_weighted(results.values()):
            return True
        if all(result.by_sample and result.effects.kept[:1] != ("model",) for result in results.values()):
            return False
        steps = self._unproven_steps = self._unproven_steps + 1
        first, second, *_ = results.values()
        form = first.operations, *map(operator.eq, first.filling, second.filling)
        is_new = form not in self._forms and len(self._forms) < MOST_FORMS
        self._forms |= {form} if is_new else set()
        return is_new or steps in (100, 10_000) or (bool(first.effects.numbers) and steps.bit_count() == 1)

    def share_out(
        self, pieces: Sequence[Piece], key: int | str, gather: Gather
    ) -> tuple[Sequence[Piece], dict[int, Others]]:
        """The pieces that this rank computes and, where their loss needs it, the way to the other outputs."""
        if self.rule == ONE_PIECE:
            batch = gather({piece.index: piece for piece in pieces}, large=True)
            return [as_one(list(batch.values())) for piece in pieces if piece.index == min(batch)], {}
        return pieces, self._passes.others(pieces, key, gather) if self.rule == OUTPUTS_GATHERED else {}
