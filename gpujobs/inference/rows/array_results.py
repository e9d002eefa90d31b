"""Results as arrays and lists: in memory, or in .npy files."""

import math
import os
import re
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpujobs.inference.rows.columns import Bad, Column, Good, OutputError, check_same_keys, fit_together
from gpujobs.inference.rows.results import Destination, Result, side_by_side
from gpujobs.inference.rows.sources import Rows
from gpujobs.inference.rows.stored_columns import Hole, Stored, fill
from gpujobs.nested import leaves
from gpujobs.scheduler.jobs.engine import Engine

_COPIED_BYTES = 8 << 20
_USE_TABLE = "write to .parquet or .jsonl"


class _ColumnsResult(Result):
    """Each column apart. Bad rows before the first good one wait until it shows what a row is."""

    def __init__(self) -> None:
        self.columns: dict[Any, Any] = {}
        self._missing = 0

    def new_column(self, key: Any) -> Any:
        raise NotImplementedError

    def add(self, piece: Good | Bad) -> None:
        if isinstance(piece, Bad):
            self._missing += 1
            return
        self.columns = self.columns or {key: self.new_column(key) for key in piece.columns}
        check_same_keys(self.columns, piece.columns)
        for key, column in self.columns.items():
            column.add(piece.columns[key], self._missing)
        self._missing = 0

    def finish(self) -> Any:
        self.columns = self.columns or {None: self.new_column(None)}
        return {key: column.finish(self._missing) for key, column in self.columns.items()}


def _blank(count: int, like: np.ndarray) -> np.ndarray:
    """What stands for bad rows in an array."""
    blank = np.zeros((count, *like.shape[1:]), like.dtype)
    if like.dtype.kind in "fcO":
        blank[...] = None if like.dtype.kind == "O" else np.nan
    return blank


class _ColumnInMemory:
    """An array for as long as its rows fit into one, and else a list."""

    def __init__(self, count: int | None) -> None:
        self._values: Any = None
        self._length, self._count, self._missing = 0, count or 0, list[int]()

    def add(self, column: Column, missing: int) -> None:
        if self._values is None:
            self._values = [] if isinstance(column, list) else column[:0].copy()
        if not (isinstance(self._values, list) or fit_together(self._values, column)):
            self._values = list(self._values[: self._length])
            for index in self._missing:
                self._values[index] = None
        self._skip(missing)
        self._append(column)

    def _skip(self, count: int) -> None:
        self._missing += range(self._length, self._length + count)
        self._append([None] * count if isinstance(self._values, list) else _blank(count, self._values))

    def _append(self, column: Any) -> None:
        values, end = self._values, self._length + len(column)
        if isinstance(values, list):
            values.extend(column)
        else:
            if (dtype := np.promote_types(values.dtype, column.dtype)) != values.dtype:
                self._values = values = values.astype(dtype)
            if end > len(values):  # in place, so that the rows never exist twice
                values.resize(
                    (max(self._count, end + end // 8 * (not self._count)), *values.shape[1:]), refcheck=False
                )
            values[self._length : end] = column
        self._length = end

    def finish(self, missing: int) -> Any:
        self._values = [] if self._values is None else self._values
        self._skip(missing)
        if not isinstance(self._values, list):
            self._values.resize((self._length, *self._values.shape[1:]), refcheck=False)
        return self._values


class InMemory(_ColumnsResult):
    def __init__(self, count: int | None) -> None:
        super().__init__()
        self._count, self._kept = count, dict[str, list[Any]]()

    def new_column(self, key: Any) -> Any:
        return _ColumnInMemory(self._count)

    def add(self, piece: Good | Bad) -> None:
        super().add(piece)
        for name, values in piece.kept.items():
            self._kept.setdefault(name, []).extend(values)

    def finish(self) -> Any:
        columns = super().finish()
        if None in columns and not self._kept:
            return columns[None]
        return side_by_side(self._kept, columns)


class _ColumnInFile:
    def __init__(self, destination: Destination, path: Path) -> None:
        self._destination, self._path = destination, path
        self._file: IO[bytes] | None = None
        self._like, self._length = np.empty(0, np.float32), 0
        """An array without rows, of the dtype and shape that the file has."""
        self._holes: list[Hole] = []

    def add(self, column: Column | Stored, missing: int) -> None:
        array = column.no_rows() if isinstance(column, Stored) else self._as_array(column)
        if self._file is None:
            self._begin(array[:0])
        elif not fit_together(self._like, array):
            old, new = (f"{each.shape[1:]} {each.dtype}" for each in (self._like, array))
            raise OutputError(f"{self._path.name} can't hold rows of {old} and of {new}; {_USE_TABLE}")
        elif (dtype := np.promote_types(self._like.dtype, array.dtype)) != self._like.dtype:
            self._widen(dtype)
        self._skip(missing)
        self._append(array)
        if isinstance(column, Stored):
            self._leave_room(column)

    def _leave_room(self, stored: Stored) -> None:
        assert self._file
        hole = Hole(self._length, stored)
        if self._holes and (joined := self._holes[-1].joined(hole)):
            self._holes[-1] = joined
        else:
            self._holes.append(hole)
        self._length += stored.shape[0]
        self._file.seek(self._first_byte + self._length * self._like.itemsize * math.prod(stored.shape[1:]))

    def fill_holes(self, engine: Engine) -> None:
        """After `finish`."""
        if self._file and self._holes:
            os.fsync(self._file.fileno())  # other hosts are about to write beside what we wrote
            fill(engine, self._file.name, self._first_byte, self._like.dtype, self._holes)

    def _skip(self, count: int) -> None:
        for _ in range(count):  # one at a time, since there may be any number
            self._append(_blank(1, self._like))

    def _as_array(self, column: Column) -> np.ndarray:
        values = column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind in "OT" else column
        try:
            array = np.asarray(values)
        except ValueError:  # ragged
            array = np.empty(0, object)
        if array.dtype.hasobject or (array.dtype.kind in "US" and not self._are_texts(values)):
            raise OutputError(f"{self._path.name} can't hold rows of different shapes or types; {_USE_TABLE}")
        return array

    def _are_texts(self, values: Column) -> bool:
        """NumPy would turn numbers among them into text, and drop zero bytes from their ends."""
        texts = leaves(values)
        if any(isinstance(text, str | bytes) and text[-1:] in ("\0", b"\0") for text in texts):
            raise OutputError(
                f"{self._path.name} can't hold text that ends in a zero byte; write to .parquet"
            )
        return all(isinstance(text, str | bytes | np.ndarray) for text in texts)

    def _begin(self, like: np.ndarray) -> None:
        self._file, self._like, self._length = self._destination.open(self._path), like, 0
        self._write_header()

    def _write_header(self) -> None:
        """NumPy leaves room in it for any number of rows."""
        assert self._file
        shape, descr = (self._length, *self._like.shape[1:]), np.lib.format.dtype_to_descr(self._like.dtype)
        self._file.seek(0)
        np.lib.format.write_array_header_1_0(
            self._file, {"descr": descr, "fortran_order": False, "shape": shape}
        )
        self._first_byte = self._file.tell()

    def _widen(self, dtype: np.dtype[Any]) -> None:
        """As for a longer text than any before, or for fractions after whole numbers."""
        assert self._file
        old, like, length = self._file, self._like, self._length
        old.truncate()  # which lengthens it if it ends in a hole
        old.seek(self._first_byte)
        self._begin(like.astype(dtype))
        row_bytes = like.itemsize * int(np.prod(like.shape[1:]))
        step = max(1, _COPIED_BYTES // max(1, row_bytes))
        for count in (min(step, length - start) for start in range(0, length, step)):
            self._append(np.ndarray((count, *like.shape[1:]), like.dtype, old.read(count * row_bytes)))
        old.close()

    def _append(self, array: np.ndarray) -> None:
        assert self._file
        self._file.write(array.astype(self._like.dtype, copy=False).tobytes())
        self._length += len(array)

    def finish(self, missing: int) -> None:
        if self._file is None:
            self._begin(self._like)
        assert self._file
        self._skip(missing)
        self._file.truncate()
        self._write_header()
        self._file.flush()


class NpyResult(_ColumnsResult):
    """Of several outputs, each has its key at the end of its file's name."""

    def __init__(self, destination: Destination, rows: Rows) -> None:
        super().__init__()
        self._destination = destination
        self.paths: dict[Any, Path] = {}

    def fill_holes(self, engine: Engine) -> None:
        for column in self.columns.values():
            column.fill_holes(engine)

    def new_column(self, key: Any) -> Any:
        out = self._destination.out
        path = out if key is None else out.with_stem(f"{out.stem}_{re.sub(r'[^A-Za-z0-9_-]', '_', str(key))}")
        if path in self.paths.values():
            raise OutputError(f"two of the function's keys would be written to {path.name}; rename one")
        self.paths[key] = path
        return _ColumnInFile(self._destination, path)
