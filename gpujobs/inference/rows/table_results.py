"""Results as JSONL or Parquet, with kept columns beside the outputs."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from gpujobs.errors import require
from gpujobs.inference.rows.columns import Bad, Good, OutputError, check_same_keys
from gpujobs.inference.rows.results import Destination, Result, side_by_side
from gpujobs.inference.rows.sources import Rows
from gpujobs.nested import map_leaves

ERROR = "error"
_ROW_GROUP_BYTES, _ROW_GROUP_PIECES = 8 << 20, 1024


class _TableResult(Result):
    def __init__(self, destination: Destination, rows: Rows) -> None:
        self._destination, self._file = destination, destination.open(destination.out)
        self._first: Good | None = None

    def _columns(self, piece: Good | Bad) -> dict[str, Any]:
        if isinstance(piece, Bad):
            own = ERROR in piece.kept or (self._first and ERROR in self._first.columns)
            return piece.kept | {f"gpujobs_{ERROR}" if own else ERROR: [piece.reason]}
        self._first = self._first or piece
        check_same_keys(self._first.columns, piece.columns)
        return {str(key): column for key, column in side_by_side(piece.kept, piece.columns).items()}


class JsonLinesResult(_TableResult):
    def add(self, piece: Good | Bad) -> None:
        columns = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in self._columns(piece).items()}
        for values in zip(*columns.values(), strict=True):
            line = json.dumps(dict(zip(columns, values, strict=True)), ensure_ascii=False, default=_for_json)
            self._file.write(f"{line}\n".encode(errors="backslashreplace"))

    def finish(self) -> None:
        self._file.flush()


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike | Decimal | date | time | UUID):
        if value != value:  # pandas' NaT
            return None
        return value.isoformat() if isinstance(value, date | time) else str(value)
    raise OutputError(f"JSONL can't hold a {type(value).__name__}; return numbers, text, lists or dicts")


class ParquetResult(_TableResult):
    """Types follow from the values. Where later ones need a wider type, the file is written anew."""

    def __init__(self, destination: Destination, rows: Rows) -> None:
        self._parquet = require("pyarrow.parquet", "parquet", f"writing {destination.out.name}")
        self._arrow, self._types = sys.modules["pyarrow"], rows.column_types()
        super().__init__(destination, rows)
        self._waiting: list[Any] = []
        self._bytes = 0
        self._writer: Any = None

    def add(self, piece: Good | Bad) -> None:
        with self._explained():
            columns = {
                name: self._kept(name, column) if name in piece.kept else self._array(column)
                for name, column in self._columns(piece).items()
            }
            self._waiting.append(table := self._arrow.table(columns))
            self._bytes += table.nbytes
            if self._bytes >= _ROW_GROUP_BYTES or len(self._waiting) >= _ROW_GROUP_PIECES:
                self._write_group()

    def _kept(self, name: str, column: list[Any]) -> Any:
        """In the input's type, if it has any. pandas marks a missing value of any type with NaN."""
        arrow = self._arrow
        if self._types is None or name not in self._types.names:
            return arrow.array([map_leaves(_for_arrow, row) for row in column], from_pandas=True)
        kind = self._types.field(name).type
        if getattr(kind, "ordered", False):  # categories, whose order the values alone don't tell
            kind = kind.value_type
        return arrow.array(column, kind, from_pandas=not arrow.types.is_floating(kind))

    def _array(self, column: Any) -> Any:
        arrow = self._arrow
        if isinstance(column, np.ndarray) and column.ndim > 1:
            inner = self._array(column.reshape(len(column) * column.shape[1], *column.shape[2:]))
            return arrow.ListArray.from_arrays(np.arange(len(column) + 1) * column.shape[1], inner)
        if isinstance(column, np.ndarray) and not column.dtype.hasobject:
            return arrow.array(column.astype(column.dtype.newbyteorder("=")))
        return arrow.array([map_leaves(_for_arrow, row) for row in column])

    def _write_group(self) -> None:
        earlier = [self._writer.schema.empty_table()] if self._writer else []
        table = self._arrow.concat_tables([*earlier, *self._waiting], promote_options="permissive")
        self._waiting, self._bytes = [], 0
        if self._writer is None:
            self._begin(table.schema)
        elif table.schema != self._writer.schema:
            self._widen(table.schema)
        self._writer.write_table(table)

    def _begin(self, schema: Any) -> None:
        self._writer = self._destination.enter_context(self._parquet.ParquetWriter(self._file, schema))

    def _widen(self, schema: Any) -> None:
        self._writer.close()
        old, self._file = self._file, self._destination.open(self._destination.out)
        self._begin(schema)
        with old, self._parquet.ParquetFile(old) as written:
            for group in map(written.read_row_group, range(written.num_row_groups)):
                tables = [schema.empty_table(), group]
                self._writer.write_table(self._arrow.concat_tables(tables, promote_options="permissive"))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OverflowError, UnicodeError) as error:
            raise OutputError(f"Parquet can't hold these values in one column: {error}; try .jsonl") from None

    def finish(self) -> None:
        with self._explained():
            if self._waiting:
                self._write_group()
            elif self._writer is None:
                self._begin(self._arrow.schema([]))
            self._writer.close()
        self._file.flush()


def _for_arrow(value: Any) -> Any:
    """Arrow takes arrays of one axis only."""
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return [*map(_for_arrow, value)] if value.ndim else value[()]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
