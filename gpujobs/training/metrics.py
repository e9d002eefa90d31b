"""Losses and metrics as sums and counts, which add up exactly over pieces, devices and batches."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.nested import map_leaves

Scores = dict[str, tuple[Any, Any]]
"""For each name a sum and a count: floats, or arrays of one shape, as for a score per class."""
OUTPUTS = ""
"""Under this name a piece's scores may hold the metrics' arguments, on their way to the caller."""


def is_whole_set(metric: Any) -> bool:
    """Whether it gathers batches and then gives one value, like those of torchmetrics and MONAI."""
    ways = (("reset", "update", "compute"), ("reset", "__call__", "aggregate"))
    return not isinstance(metric, type) and any(
        all(callable(getattr(metric, n, None)) for n in way) for way in ways
    )


def add(totals: Scores, more: Iterable[Scores]) -> None:
    for scores in more:
        for name, (amount, count) in scores.items():
            total, counted = totals.get(name, (amount * 0, 0))
            if np.shape(total) != np.shape(amount):
                raise InputError(
                    f"the metric {name!r} gave the shapes {np.shape(total)} and {np.shape(amount)}; "
                    "it must give a mean over samples, or (sum, count)"
                )
            totals[name] = (total + amount, counted + count) if name in totals else (amount, count)


def means(totals: Scores, prefix: str = "") -> dict[str, Any]:
    """Floats or lists of floats; NaN where nothing was counted."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return {prefix + name: np.divide(amount, count).tolist() for name, (amount, count) in totals.items()}


def means_of(scores: Iterable[Scores]) -> dict[str, Any]:
    add(totals := Scores(), scores)
    return means(totals)


def overall(value: Any) -> float:
    """One number for a score, which may be a list by class."""
    known = [number for number in np.ravel(value).tolist() if not np.isnan(number)]
    return sum(known) / len(known) if known else math.nan


def for_json(scores: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    return map_leaves(lambda v: None if isinstance(v, float) and not math.isfinite(v) else v, scores)
