"""Exact percentiles in flat memory: each pass over the values finds 16 more bits of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_DIGIT = 16


def _keys(values: np.ndarray) -> np.ndarray:
    """Unsigned numbers of the same width and order."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    keys = values.view(f"u{values.itemsize}")
    sign = keys.dtype.type(1 << 8 * values.itemsize - 1)
    if values.dtype.kind == "f":
        return np.where(keys & sign, ~keys, keys | sign)
    return keys ^ sign if values.dtype.kind == "i" else keys


def _value(key: int, dtype: np.dtype) -> float:
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "fi":
        key = key ^ sign if dtype.kind == "i" or key & sign else 2 * sign - 1 - key
    return float(np.array(key, f"u{dtype.itemsize}").view(dtype.newbyteorder("=")))


@dataclass(frozen=True)
class Counts:
    """How often each next digit follows each of some prefixes. Those of parts add up to the whole's."""

    dtype: np.dtype
    rows: np.ndarray

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.dtype, self.rows + other.rows)


@dataclass(frozen=True)
class Search:
    """For the two neighbours of each percentile: their leading bits, and their rank among all with those."""

    percentiles: tuple[float, ...]
    known: int = 0
    prefixes: tuple[int, ...] = (0,)
    ranks: tuple[int, ...] = ()
    fractions: tuple[float, ...] = ()
    found: tuple[float, ...] | None = None
    stepwise: bool = False

    def count(self, values: np.ndarray) -> Counts:
        """`values` are flat and finite."""
        keys, unknown = _keys(values), 8 * values.itemsize - self.known
        width, rows = min(_DIGIT, unknown), []
        leading = keys >> unknown if self.known else None
        for prefix in sorted(set(self.prefixes)):
            chosen = keys if leading is None else keys[leading == prefix]
            digits = (chosen >> unknown - width).astype(np.uint16)
            rows.append(np.bincount(digits, minlength=1 << width))
        return Counts(values.dtype, np.stack(rows))

    def narrowed(self, counts: Counts) -> Self:
        """After a pass over all values."""
        kind, prefixes, ranks, fractions = type(self), self.prefixes, self.ranks, self.fractions
        if not self.known:
            if not (total := int(counts.rows.sum())):
                return kind(self.percentiles, found=(np.nan,) * len(self.percentiles))
            ranks, fractions = _places(self.percentiles, total, self.stepwise)
            prefixes *= len(ranks)
        width, longer, left = counts.rows.shape[1].bit_length() - 1, [], []
        for prefix, rank in zip(prefixes, ranks, strict=True):
            row = counts.rows[sorted(set(prefixes)).index(prefix)]
            digit = int(np.searchsorted(row.cumsum(), rank, "right"))
            longer.append(prefix << width | digit)
            left.append(rank - int(row[:digit].sum()))
        if self.known + width < 8 * counts.dtype.itemsize:
            return kind(self.percentiles, self.known + width, tuple(longer), tuple(left), fractions)
        return kind(
            self.percentiles, found=_between([_value(key, counts.dtype) for key in longer], fractions)
        )


def percentiles_of(
    values: np.ndarray, percentiles: Sequence[float], stepwise: bool = False
) -> tuple[float, ...]:
    """What a search finds, for values that are all at hand."""
    if not values.size:
        return (np.nan,) * len(percentiles)
    ranks, fractions = _places(percentiles, values.size, stepwise)
    ordered = np.sort(values, kind="stable" if values.itemsize <= 2 else None)  # which is then by radix
    return _between(ordered[list(ranks)].astype(float).tolist(), fractions)


def _places(
    percentiles: Sequence[float], count: int, stepwise: bool
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    places = [(count - 1) * (percentile / 100) for percentile in percentiles]
    if stepwise:
        places = [max(0, math.ceil(count * (percentile / 100) - 1)) for percentile in percentiles]
    ranks = tuple(min(int(place) + above, count - 1) for place in places for above in (0, 1))
    return ranks, tuple(place % 1 for place in places)


def _between(neighbours: Sequence[float], fractions: Sequence[float]) -> tuple[float, ...]:
    """Rounded as by NumPy, which goes from the nearer end."""
    ends = zip(neighbours[::2], neighbours[1::2], fractions, strict=True)
    return tuple(a + (b - a) * t if t < 0.5 else b - (b - a) * (1 - t) for a, b, t in ends)
