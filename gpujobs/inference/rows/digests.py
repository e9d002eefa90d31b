"""Digests of rows that have no identity of their own, and of the files that rows name."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.inference.rows.files import TableRows
from gpujobs.inference.rows.sources import Rows
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.inputs import stamp

_ROWS, _BYTES = 1024, 8 << 20
_TABLE_ROWS = 32


def digest_of(rows: Any, run_dir: Path) -> bytes:
    """It covers the files that the rows name, too."""
    fingerprint = (digest := Fingerprinter([], fixed=False))(rows)
    if isinstance(rows, np.ndarray) and rows.dtype.kind == "U":
        digest.texts.update(rows.ravel().tolist())
    return fingerprint + digest([_stamp(text, run_dir) for text in sorted(digest.texts) if "\n" not in text])


def _stamp(text: str, run_dir: Path) -> str | None:
    """A text such as "log" may happen to name the folder that every run changes."""
    state = stamp(text)
    return None if state and run_dir.absolute().is_relative_to(os.path.abspath(text)) else state


def digest_of_all(rows: Rows, run_dir: Path) -> bytes:
    digest = hashlib.sha256()
    step = max(1, min(_ROWS, _BYTES // max(1, getattr(rows.read(0, 1), "nbytes", 0))))
    for start in range(0, rows.count or 0, step):
        digest.update(digest_of(rows.read(start, start + step), run_dir))
    return digest.digest()


class FileColumns:
    """The columns of a table whose first cells name files, as in a list of pictures with their labels."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        cells = self._cells(0) if isinstance(rows, TableRows) else ()
        self._first = [(name, cell, stamp(cell)) for name, cell in cells if os.path.isfile(cell)]

    def inputs(self) -> list[str]:
        """For after the sample, which has shown whose files the function writes."""
        written = {name for name, cell, state in self._first if stamp(cell) != state}
        return sorted({name for name, _, _ in self._first} - written)

    def digest(self, columns: Sequence[str]) -> str:
        if not columns:
            return ""
        digest = hashlib.sha256()
        for start in range(0, self._rows.count or 0, _TABLE_ROWS):
            paths = (cell for name, cell in self._cells(start) if name in columns)
            digest.update(repr([os.path.isfile(path) and stamp(path) for path in paths]).encode())
        return digest.hexdigest()

    def _cells(self, start: int) -> Iterator[tuple[str, str]]:
        for row in self._rows.read(start, start + _TABLE_ROWS):
            cells = row.items() if isinstance(row, dict) else [("", row)]
            yield from ((name, cell) for name, cell in cells if isinstance(cell, str))
