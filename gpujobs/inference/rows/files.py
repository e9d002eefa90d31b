"""From paths, folders and patterns to rows: those of the tables among them, or the files themselves."""

import glob
import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.rows.sources import Rows, rows_in_hand
from gpujobs.inference.rows.tables import TableFile, TextFile, open_table, table_kind
from gpujobs.loaders.volumes.urls import is_url
from gpujobs.log.stored import check_unchanged, file_fingerprint, stamp_of
from gpujobs.text import counted, note

CHECKED_FOLDERS = 100


class PathRows(Rows):
    """Each row is a file's path, as text."""

    lone_column = "path"

    def __init__(self, name: str, paths: list[str]) -> None:
        self.name, self.paths, self.count = name, paths, len(paths)

    def read(self, start: int, stop: int) -> Any:
        return self.paths[start:stop]

    def identity(self) -> Any:
        digest = hashlib.sha256()
        for path in self.paths:
            digest.update(repr((path, os.path.exists(path) and stamp_of(path))).encode())
        return digest.digest()

    def needed_paths(self) -> list[Path]:
        folders = list(dict.fromkeys(map(os.path.dirname, self.paths)))
        relative = [""] * (not all(map(os.path.isabs, folders)))
        return [*map(Path, relative + folders[:: 1 + len(folders) // CHECKED_FOLDERS])]

    def has_file(self, path: Path) -> bool:
        return any(each.endswith(path.name) and Path(each).resolve() == path.resolve() for each in self.paths)

    def place(self, index: int) -> str:
        return self.paths[index]


class TableRows(Rows):
    """The rows of one file after another."""

    def __init__(self, name: str, tables: list[TableFile]) -> None:
        self.name, self.tables = name, tables
        self._starts = [0, *accumulate(table.count for table in tables)]
        self.count, self.files = self._starts[-1], tuple(table.path for table in tables)
        self.in_workers = all(table.in_workers for table in tables)
        self.lone_column = tables[0].lone_column
        self._open: dict[str, TableFile] = {}
        if any(table.lone_column != self.lone_column for table in tables):
            raise InputError(f"{name} mixes text files with tables; give either")

    def read(self, start: int, stop: int) -> Any:
        rows: list[Any] = []
        while (index := start + len(rows)) < min(stop, self._starts[-1]):
            table, first = self._table_of(index, "rows")
            if not (more := table.read(index - first, min(stop - first, table.count))):
                raise InputError(f"{table.name} has fewer rows than it had")
            rows += more
        return rows

    def _table_of(self, index: int, purpose: str) -> tuple[TableFile, int]:
        """One stays open for each purpose. A worker seldom reads a file to its end."""
        number = bisect_right(self._starts, index) - 1
        if (last := self._open.get(purpose)) and last is not self.tables[number]:
            last.close(purpose)
        self._open[purpose] = self.tables[number]
        return self.tables[number], self._starts[number]

    def identity(self) -> Any:
        return [table.identity() for table in self.tables]

    def place(self, index: int) -> str:
        table, first = self._table_of(index, "places")
        return table.place(index - first)

    def column_types(self) -> Any:
        first, *others = (table.column_types() for table in self.tables)
        return first if all(first == other for other in others) else None


class ArrayFile(Rows):
    in_workers = True

    def __init__(self, path: Path) -> None:
        self.name, self.files, self._stamp = str(path), (path.absolute(),), stamp_of(path)
        self.count = len(self._mapped())

    def _mapped(self) -> np.ndarray:
        try:
            return np.atleast_1d(np.lib.format.open_memmap(self.files[0], "r"))
        except (ValueError, OSError) as error:
            raise InputError(f"can't read {self.name} as an array of numbers or text: {error}") from None

    def read(self, start: int, stop: int) -> Any:
        check_unchanged(self.files[0], self._stamp)
        return np.array(self._mapped()[start:stop])

    def identity(self) -> Any:
        return file_fingerprint(self.files[0])

    def place(self, index: int) -> str:
        return f"{self.name}, row {index}"


def bad_rows_file(out: Path) -> Path:
    return out.with_name(f"{out.name}.errors.jsonl")


def listing_file(out: Path) -> Path:
    return out.with_name(f"{out.name}.files.txt")


def open_rows(rows: Any, out: Path | None, run_dir: Any) -> Rows:
    is_path = isinstance(rows, str | os.PathLike)
    return rows_at([os.fspath(rows)], out, run_dir) if is_path else rows_in_hand(rows)


def rows_at(
    names: Sequence[str], out: Path | None = None, run_dir: Any = None, images: Sequence[str] = ()
) -> Rows:
    """Any files with the endings `images` are the rows."""
    if any(map(is_url, names)):
        raise InputError("rows are read from a disk, and not by URL: download them first")
    name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
    paths = [path for each in names for path in _files(os.path.expanduser(each), out, run_dir)]
    are_named = all(os.path.isfile(os.path.expanduser(each)) for each in names)
    if pictures := [path for path in paths if path.lower().endswith(tuple(images))]:
        if others := len(paths) - len(pictures):
            note(f"passing over {counted(others, 'files')} that are no pictures by their endings")
        return PathRows(name, pictures)
    if are_named and len(paths) == 1 and paths[0].lower().endswith(".npy"):
        return ArrayFile(Path(paths[0]))
    # In a folder, each text file is usually one document.
    if are_named or all(table_kind(Path(path)) not in (None, TextFile) for path in paths):
        return TableRows(name, [open_table(Path(path)) for path in paths])
    return PathRows(name, paths)


def _files(name: str, out: Path | None, run_dir: Any) -> list[str]:
    """In the order of `sorted`, and without hidden ones."""
    if os.path.isfile(name):
        return [name]
    if not (os.path.isdir(name) or glob.has_magic(name)):
        problem = "is neither a file nor a folder" if os.path.exists(name) else "doesn't exist"
        raise InputError(f"{name[:200]} {problem}; a text that is given as the rows is taken for a path")
    roots = [name] if os.path.isdir(name) else glob.glob(name, recursive=True)
    paths = _without_ours({path for root in roots for path in _below(root, "**" not in name)}, out, run_dir)
    if not paths:
        raise InputError(f"there is no file in {name}")
    return sorted(paths)


def _without_ours(paths: set[str], out: Path | None, run_dir: Any) -> list[str]:
    """What a run writes must not pass for input when it lies in the input's folder."""
    folder = os.path.join(os.path.abspath(run_dir), "") if isinstance(run_dir, str | os.PathLike) else "\0"
    ours = {*map(os.path.abspath, (out, bad_rows_file(out), listing_file(out)))} if out else set()
    others = [p for p in paths if not ((whole := os.path.abspath(p)) in ours or whole.startswith(folder))]
    is_found = out and os.path.abspath(out) in map(os.path.abspath, paths)
    if out and is_found and any(path.endswith(out.suffix) for path in others):
        raise InputError(
            f"the result would overwrite {out}, which lies among inputs of its kind: "
            "write to another folder, or delete it if it is an earlier result"
        )
    return others


def _below(root: str, descend: bool) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
    elif descend:
        for folder, folders, names in os.walk(root, onerror=_refuse, followlinks=True):
            inside = os.path.realpath(folder)
            # A link to a folder above would never end.
            loops = {n for n in folders if Path(inside).is_relative_to(os.path.realpath(Path(folder, n)))}
            folders[:] = [name for name in folders if not _is_hidden(name) and name not in loops]
            yield from (os.path.join(folder, name) for name in names if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "_SUCCESS")


def _refuse(error: OSError) -> None:
    raise InputError(f"can't list {error.filename}: {error.strerror}")
