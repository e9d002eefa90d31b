"""What the replicas tell each other of a batch's pieces, and how much each piece weighs."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.late import Late
from gpujobs.kernels.frameworks.losses import Mean
from gpujobs.training.batches import Piece
from gpujobs.training.metrics import Scores
from gpujobs.training.side_effects import Effects


class Gather(Protocol):
    """Given this rank's values by the piece's index, it gives those of all the batch's pieces, in order."""

    def __call__(self, own: dict[int, Any], large: bool = False) -> dict[int, Any]: ...


def alone(own: dict[int, Any], large: bool = False) -> dict[int, Any]:
    """The `Gather` of a rank that has all the pieces."""
    return own


@dataclass(frozen=True)
class PieceResult:
    """What the update must know of a piece, besides its gradient."""

    scores: list[Late[Scores]]
    """The loss, and then the metrics."""
    samples: int
    share: float
    """The piece's fraction of the batch's samples."""
    weight: Any
    """The piece's gradient is that of its mean loss times this number, which may be on the GPU.

    A batch's weights usually add up to 1.
    """
    unused: list[int]
    """The parameters that got no gradient."""
    counters: list[Any]
    effects: Effects
    density: float | None
    """If the loss is a `Mean` with a count: that count for each sample."""
    parts: Late[tuple[float, ...]] | None
    """Likewise for each of the means that it mixes."""
    by_sample: bool
    """Whether the model and the loss were seen to keep the samples apart, so that they need no trial."""
    operations: int
    filling: tuple[float, ...]
    """Pieces that agree in this seem to have as many tokens in a sample, so any weights would add them up."""


Results = dict[int, PieceResult]
"""By the piece's index."""


def weighting(
    loss: Any, piece: Piece, by_count: bool, number: Callable[[Any], Any]
) -> tuple[Any, float, Any]:
    """The value to differentiate, its factor, and the piece's weight.

    The batch's true count is known only after the ranks' exchange, so the update divides by the weights' sum.
    """
    if isinstance(loss, tuple):
        if len(loss) != 2:
            raise InputError("a loss must give a mean or (sum, count); add up its several terms")
        if loss[1] is None:
            return loss[0], 1, piece.share
        return loss[0], 1 / piece.batch_labels, number(loss[1]) / number(piece.batch_labels)
    mean = loss if isinstance(loss, Mean) else Mean(loss, None)
    if mean.count is not None and by_count:
        labels = piece.batch_labels
        return mean.value, mean.total_per_value(piece.samples) / labels, mean.count / labels
    # With nothing to count in any piece, their values are parts of one sum.
    return mean.value, 1 if mean.count == 0 else piece.share, piece.share


def rightly_weighted(compute: Callable[[bool], Results], by_count: bool) -> tuple[Results, bool]:
    """Only all the results tell whether a `Mean` weighs by its count. After a wrong guess they are redone."""
    results = compute(by_count)
    densities = {result.density for result in results.values()}
    if densities != {None} and by_count != (None not in densities and len(densities) > 1):
        return compute(not by_count), not by_count
    return results, by_count


def all_finite(results: Collection[PieceResult]) -> bool:
    return all(math.isfinite(result.scores[0].get()["loss"][0]) for result in results)


def cannot_be_weighted(results: Collection[PieceResult]) -> bool:
    """Whether the loss mixes a mean over some labels with other terms, or a piece is too small for it."""
    kinds = {(result.density, result.parts and result.parts.get()) for result in results}
    mixed = any(result.parts for result in results) and len(kinds) > 1
    return mixed or not all_finite([result for result in results if not result.by_sample])
