"""Predictions as a table, beside the columns that the positions came with."""

import csv
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.loaders.positions.table import Positions, number
from gpujobs.log.files import atomic

_CELLS_AT_ONCE = 1 << 17


def write_predictions(path: str | os.PathLike, positions: Positions, predictions: Any) -> None:
    """Write one row for each position. `predictions` is (N, ...), and may be lazy."""
    table, shape = positions.table, tuple(predictions.shape)
    if shape[0] != len(positions):
        raise ValueError(f"{shape[0]} predictions for {len(positions)} positions")
    headings = list(table.headings or ())
    width = math.prod(shape[1:])
    step = max(1, _CELLS_AT_ONCE // (width + len(headings)))
    with (
        atomic(Path(os.path.realpath(path)), durable=True) as partial,
        open(partial, "w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file, delimiter="\t" if Path(path).suffix.lower() == ".tsv" else ",")
        writer.writerow([*map(as_text, headings), *_prediction_headings(shape[1:], headings)])
        for start in range(0, shape[0], step):
            own = [
                _cells(column[start : start + step], index in positions.coordinate_columns)
                for index, column in enumerate(table.columns)
            ]
            values = np.asarray(predictions[start : start + step]).reshape(-1, width)
            writer.writerows(zip(*own, *values.T.astype(str).tolist(), strict=True))


def as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a cell for a formula."""
    risky = cell.lstrip().startswith(("=", "+", "-", "@")) and math.isnan(number(cell))
    return "'" + cell if risky else cell


def _cells(column: np.ndarray, coordinate: bool) -> list[str]:
    if column.dtype.kind in "buif":
        return column.astype(str).tolist()
    cells = [str(cell) for cell in column]
    if coordinate:
        return [cell if cell.isdigit() else repr(number(cell)).removesuffix(".0") for cell in cells]
    return [as_text(cell) for cell in cells]


def _prediction_headings(shape: tuple[int, ...], taken: list[str]) -> list[str]:
    """A table that went through another model keeps those predictions under their names."""
    stem, count = "prediction", 1
    while any(heading == stem or heading.startswith(stem + "_") for heading in taken):
        count += 1
        stem = f"prediction{count}"
    if math.prod(shape) == 1:
        return [stem]
    return ["_".join([stem, *map(str, index)]) for index in np.ndindex(*[n for n in shape if n > 1])]
