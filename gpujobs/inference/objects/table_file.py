"""Tables of objects as CSV or Parquet."""

import csv
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.loaders.positions.write_csv import as_text
from gpujobs.log.files import atomic, removed_afterwards

TABLE = "objects.npy"
"""In a run directory."""
Tables = Mapping[str | None, np.ndarray]
"""Those of several scans follow each other, with the scan's name in the column `image`."""
_ROWS_AT_ONCE = {"text": 4096, "parquet": 1 << 17}


def check_table_path(path: Path) -> None:
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"can't write the table {path}: it must be a file in a folder that is writable")
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "parquet", path.name)


def write_table(path: Path, tables: Tables) -> None:
    with pending_table(path) as write:
        write(tables)


@contextmanager
def pending_table(path: Path) -> Iterator[Callable[[Tables], None]]:
    """Yield what writes the table. It gets its name on leaving, and a kill before that leaves no file."""
    with ExitStack() as cleanup, atomic(Path(os.path.realpath(path)), durable=True) as hidden:
        cleanup.enter_context(removed_afterwards(hidden))
        yield partial(_write, hidden, path.suffix.lower())


def _write(path: Path, suffix: str, tables: Tables) -> None:
    (first, one), *others = tables.items()
    for name, other in others:
        if set(other.dtype.names or ()) != set(one.dtype.names or ()):
            raise InputError(
                f"{first} and {name} differ in their axes or channels, and so can't share a table"
            )
    if suffix == ".parquet":
        _write_parquet(path, tables)
    else:
        _write_text(path, tables, "\t" if suffix == ".tsv" else ",")


def _pieces(tables: Tables, rows: int) -> Iterator[dict[str, Any]]:
    """There is one even for no rows, since its columns are needed."""
    names = next(iter(tables.values())).dtype.names or ()
    for scan, table in tables.items():
        for start in range(0, max(1, len(table)), rows):
            piece = table[start : start + rows]
            columns = {name: np.ascontiguousarray(piece[name]) for name in names}
            yield columns if scan is None else {"image": np.full(len(piece), scan), **columns}


def _write_parquet(path: Path, tables: Tables) -> None:
    parquet, arrow = require("pyarrow.parquet", "parquet", "a Parquet table"), sys.modules["pyarrow"]
    pieces = map(arrow.table, _pieces(tables, _ROWS_AT_ONCE["parquet"]))
    with parquet.ParquetWriter(path, (first := next(pieces)).schema) as writer:
        writer.write_table(first)
        for piece in pieces:
            writer.write_table(piece.cast(first.schema))


def _write_text(path: Path, tables: Tables, separator: str) -> None:
    """napari takes a CSV file for points by its columns `axis-0` and so on, which repeat the position."""
    with open(path, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        for number, columns in enumerate(_pieces(tables, _ROWS_AT_ONCE["text"])):
            cells = {name: _cells(column) for name, column in columns.items()}
            # The scans of one table may have their axes in different orders.
            if len({table.dtype.names for table in tables.values()}) == 1:
                cells |= {
                    f"axis-{n}": cells[a] for n, a in enumerate([a for a in cells if a in ("z", "y", "x")])
                }
            writer.writerows([list(cells)] * (not number))
            writer.writerows(zip(*cells.values(), strict=True))


def _cells(column: np.ndarray) -> list[str]:
    values = (column.astype(np.uint8) if column.dtype == bool else column).tolist()
    return [*map(as_text if column.dtype.kind == "U" else repr, values)]
