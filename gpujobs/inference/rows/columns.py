"""What the function returns, as columns: arrays or lists with one entry for each row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS, is_instance
from gpujobs.kernels.frameworks.predictor import with_keys
from gpujobs.nested import map_leaves

Column = np.ndarray | list[Any]
Columns = dict[Any, Column]
"""By the keys of a dict that the function returns. None is that of a lone output."""


class OutputError(InputError):
    """The function doesn't give one row for each row. No row of the input is to blame for that."""


class Good(NamedTuple):
    """Consecutive rows that succeeded."""

    length: int
    columns: Columns
    kept: dict[str, list[Any]]


class Bad(NamedTuple):
    """One row that failed."""

    reason: str
    traceback: str
    cause: bytes
    kept: dict[str, list[Any]]
    length: int = 1


def as_columns(output: Any, count: int) -> Columns:
    """Copies on the host, since the function may use its arrays again."""
    output = with_keys(output)
    if is_instance(output, "pandas.DataFrame"):
        output = dict(output.items())
    parts = (
        {k: v for k, v in output.items() if v is not None} if isinstance(output, Mapping) else {None: output}
    )
    if not parts:
        raise OutputError("the function returned an empty dict")
    return {key: _as_column(value, count, key) for key, value in parts.items()}


def _as_column(value: Any, count: int, key: Any) -> Column:
    what = "the function returned" if key is None else f"the function's {key!r} is"
    if isinstance(value, list):
        column: Any = [map_leaves(_on_host, row) for row in value]
    elif not isinstance(column := _on_host(value), np.ndarray) or not column.ndim:
        kind = "a single number" if getattr(column, "ndim", 1) == 0 else f"a {type(value).__name__}"
        raise OutputError(
            f"{what} {'None' if value is None else kind}; it must give an array, a tensor or a list with "
            "one entry for each row, or a dict of those"
        )
    if len(column) != count:
        raise OutputError(f"{what} {len(column):,} rows for a batch of {count:,}; it must give one for each")
    return column


def _on_host(value: Any) -> Any:
    if type(value) in (str, int, float, bool):
        return value
    for framework in FRAMEWORKS:
        if is_instance(value, framework.array_class):
            return np.array(framework.module("common").to_array(value))
    if hasattr(value, "__cuda_array_interface__"):
        return value.get()
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise OutputError("the function returned a masked array, whose mask would be lost; return .filled()")
    is_array = isinstance(value, np.ndarray) or (hasattr(value, "__array__") and hasattr(value, "__len__"))
    return np.array(value) if is_array else value


def joined(parts: Sequence[Columns]) -> Columns:
    for part in parts:
        check_same_keys(parts[0], part)
    return parts[0] if len(parts) == 1 else {key: _joined([part[key] for part in parts]) for key in parts[0]}


def _joined(parts: list[Column]) -> Column:
    if all(fit_together(parts[0], part) for part in parts):
        return np.concatenate(parts)
    return [row for part in parts for row in part]


def fit_together(one: Any, other: Any) -> bool:
    """Whether both are arrays, and can be one. NumPy would also turn numbers into text."""
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    if not are_arrays or one.shape[1:] != other.shape[1:]:
        return False
    return one.dtype.kind == other.dtype.kind or {one.dtype.kind, other.dtype.kind} <= set("biufc")


def check_same_keys(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> None:
    if one.keys() != other.keys():
        first, second = (list(each) if None not in each else "no dict" for each in (one, other))
        raise OutputError(f"the function returned {first} for one batch and {second} for another")


def picked(rows: Any, indices: Sequence[int]) -> Any:
    """Those rows of a list or an array, as a copy."""
    return [rows[index] for index in indices] if isinstance(rows, list) else rows[list(indices)]
