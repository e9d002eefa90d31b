"""Rows that the caller has in hand: sequences, arrays, tables, data sets and generators."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import is_instance
from gpujobs.scheduler.pickling import dump
from gpujobs.scheduler.workers.failures import Failure


class Unreadable(NamedTuple):
    """It stands in the place of a row that couldn't be read."""

    reason: str
    traceback: str = ""


class Rows:
    """A source of rows. Each process asks for ever later ones, but for a second pass."""

    name = "the rows"
    count: int | None = None
    in_workers = False
    """Workers get this object, and read for themselves. Otherwise the caller sends them the rows."""
    files: tuple[Path, ...] = ()
    """What the rows are read from."""
    lone_column: str | None = None
    """What a row that is no dict is called in a table."""

    def read(self, start: int, stop: int) -> Any:
        """A list or an array, which is shorter at the end."""
        raise NotImplementedError

    def identity(self) -> Any:
        """Something that changes when any row does. None if only reading them would tell."""

    def needed_paths(self) -> list[Path]:
        """What a cluster's workers must be able to see."""
        return list(self.files) if self.in_workers else []

    def has_file(self, path: Path) -> bool:
        """Whether a file that exists is part of the input."""
        return any(map(path.samefile, self.files))

    def place(self, index: int) -> str:
        """How a message names a row."""
        return f"row {index}"

    def column_types(self) -> Any:
        """An Arrow schema, if the source has one."""


class _Sliced(Rows):
    def __init__(self, rows: Any) -> None:
        self._rows, self.count = rows, len(rows) if hasattr(rows, "__len__") else rows.shape[0]
        if isinstance(rows, np.memmap) and rows.filename:
            self.files = (Path(rows.filename),)


class _Sequence(_Sliced):
    def read(self, start: int, stop: int) -> Any:
        return list(self._rows[start:stop])


class _Array(_Sliced):
    """Of NumPy, PyTorch, Zarr or h5py."""

    def read(self, start: int, stop: int) -> Any:
        rows = self._rows[start : min(stop, self.count or 0)]
        return rows if hasattr(rows, "__dlpack__") else np.asarray(rows)


class _Pandas(_Sliced):
    def read(self, start: int, stop: int) -> Any:
        rows = self._rows.iloc[start:stop]
        return rows.to_dict("records") if rows.ndim == 2 else rows.tolist()

    def column_types(self) -> Any:
        """Without those of object columns, which only their values tell."""
        import pyarrow

        with suppress(Exception):  # then the values tell for all
            schema = pyarrow.Schema.from_pandas(self._rows.iloc[:0], preserve_index=False)
            return pyarrow.schema(field for field in schema if field.type != pyarrow.null())
        return None


class _Arrow(_Sliced):
    def read(self, start: int, stop: int) -> Any:
        return self._rows.slice(start, stop - start).to_pylist()

    def column_types(self) -> Any:
        return getattr(self._rows, "schema", None)


class _Dataset(_Sliced):
    """PyTorch's or Hugging Face's. Getting a row may be most of the work, so workers do it."""

    def __init__(self, rows: Any) -> None:
        super().__init__(rows)
        with suppress(Exception):  # one that holds an open file can be read only here
            dump(rows, cloudpickle.Pickler)
            self.in_workers = True

    def read(self, start: int, stop: int) -> Any:
        indices = list(range(start, min(stop, self.count or 0)))
        if several := getattr(self._rows, "__getitems__", None):
            with suppress(Exception):  # which of them it was shows below
                if isinstance(rows := several(indices), list) and len(rows) == len(indices):
                    return rows
        return [*map(self._row, indices)]

    def _row(self, index: int) -> Any:
        try:
            return self._rows[index]
        except Exception as error:
            return Unreadable((failure := Failure.of(error)).reason, failure.traceback)

    def identity(self) -> Any:
        """Hugging Face keeps a hash of the data and of all that was done to it."""
        if is_instance(self._rows, "datasets.Dataset"):
            return self._rows._fingerprint, self._rows.format, self._rows.cache_files
        return self._rows


class _Stream(Rows):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows: Iterator[Any] = iter(rows)
        self._ahead: list[Any] = []
        self._first = 0

    def read(self, start: int, stop: int) -> Any:
        """The last rows stay, since the sample and the first job begin at the same one."""
        del self._ahead[: start - self._first]
        self._first = start
        # A generator may fill the same array or dict again, so each row is copied when it comes.
        more = islice(self._rows, max(0, stop - start - len(self._ahead)))
        self._ahead += map(_snapshot, more)
        return self._ahead[: stop - start]


def _snapshot(row: Any) -> Any:
    return row if type(row) in (str, int, float, bytes) else copy.deepcopy(row)


def rows_in_hand(rows: Any) -> Rows:
    if is_instance(rows, "pandas.DataFrame", "pandas.Series"):
        return _Pandas(rows)
    if hasattr(rows, "to_pylist") and hasattr(rows, "slice"):
        return _Arrow(rows)
    if isinstance(rows, Mapping):
        first = repr(next(iter(rows), "name"))
        raise InputError(f"rows can't be a dict; give one of its values, as in rows[{first}], or a table")
    if isinstance(rows, Set | bytes):
        raise InputError(f"rows can't be a {type(rows).__name__}; give a list, whose order is the result's")
    if hasattr(rows, "tocsr"):
        raise InputError("rows can't be a sparse matrix; give range(its rows), and index it in the function")
    if hasattr(rows, "dtype") and hasattr(rows, "shape"):
        if not rows.shape:
            raise InputError("an array of rows needs at least one axis")
        return _Array(rows)
    if type(rows) in (list, tuple, range):
        return _Sequence(rows)
    streams = is_instance(rows, "torch.utils.data.IterableDataset", "datasets.IterableDataset")
    if hasattr(rows, "__len__") and hasattr(rows, "__getitem__") and not streams:
        return _Dataset(rows)
    if is_instance(rows, "torch.utils.data.DataLoader"):
        raise InputError("a DataLoader gives batches, not rows; give its .dataset, and collate in prepare=")
    if not isinstance(rows, Iterable):
        raise InputError(
            f"rows must be a sequence, a data set, a generator or a path, not {type(rows).__name__}"
        )
    return _Stream(rows)
