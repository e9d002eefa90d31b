"""Outputs for a .npy file that a cluster's workers store themselves, so that the caller never carries them.

The result's dtype is known only after its last row. So each job writes a file of its own, and at the end the
workers copy those into the result. A worker that doesn't see the folder sends its arrays as usual.
"""

import math
import os
import secrets
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpujobs.errors import GpujobsError, JobError
from gpujobs.inference.rows.columns import Bad, Good
from gpujobs.loaders.volumes.raw import locked
from gpujobs.scheduler.jobs.engine import Done, Engine
from gpujobs.scheduler.jobs.file_use import WithFiles
from gpujobs.scheduler.shared_memory import write_all
from gpujobs.scheduler.workers.waiting import result_of

STORE_FROM = 16 << 10
"""The bytes of a job's outputs that are worth a file."""


class Stored(NamedTuple):
    """Consecutive rows of a column. Kept work has it as a dict, with the file's name for its path."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def no_rows(self) -> np.ndarray:
        return np.empty((0, *self.shape[1:]), self.dtype)

    def read(self) -> np.ndarray:
        return np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset).reshape(
            self.shape
        )


class Hole(NamedTuple):
    """Where stored rows belong in the result."""

    row: int
    stored: Stored

    def joined(self, later: "Hole") -> "Hole | None":
        first, second = self.stored, later.stored
        follows = (self.row + first.shape[0], first.path, first.end) == (
            later.row,
            second.path,
            second.offset,
        )
        if not follows or first.dtype != second.dtype:
            return None
        return Hole(self.row, first._replace(shape=(first.shape[0] + second.shape[0], *first.shape[1:])))


def store(pieces: list[Good | Bad], folder: Path) -> None:
    """In a worker: replace the arrays of numbers by their places in a new file."""
    good = [piece.columns for piece in pieces if isinstance(piece, Good)]
    arrays: list[tuple[Any, Any]] = [
        (columns, key)
        for key in (good[0] if good else ())
        for columns in good
        if isinstance(columns.get(key), np.ndarray) and np.asarray(columns[key]).dtype.kind in "biufc"
    ]
    if sum(columns[key].nbytes for columns, key in arrays) < STORE_FROM or not os.access(folder, os.W_OK):
        return
    with open(path := folder / secrets.token_hex(8), "xb") as file:
        for columns, key in arrays:
            array = columns[key]
            columns[key] = Stored(path, file.tell(), array.shape, array.dtype)
            file.write(array.tobytes())
        file.flush()
        os.fsync(file.fileno())  # kept work will say that it is there


def any_stored(pieces: list[Good | Bad]) -> bool:
    good = (piece for piece in pieces if isinstance(piece, Good))
    return any(type(column) is Stored for piece in good for column in piece.columns.values())


def in_memory(piece: Good) -> Good:
    columns: dict[Any, Any] = piece.columns
    return piece._replace(columns={k: v.read() if isinstance(v, Stored) else v for k, v in columns.items()})


def to_keep(piece: Good | Bad) -> tuple[Any, ...]:
    if isinstance(piece, Bad):
        return tuple(piece)
    columns: dict[Any, Any] = piece.columns
    plain: dict[Any, Any] = {
        k: v._asdict() | {"path": v.path.name} for k, v in columns.items() if isinstance(v, Stored)
    }
    return tuple(piece._replace(columns=columns | plain))


def from_kept(values: tuple[Any, ...], folder: Path) -> Good | Bad:
    """`KeyError` if a file is gone or cut short."""
    if len(values) != len(Good._fields):
        return Bad(*values)
    columns: dict[Any, Any] = (piece := Good(*values)).columns
    for key, column in columns.items():
        if isinstance(column, dict):
            columns[key] = stored = Stored(**column | {"path": folder / column["path"]})
            if not stored.path.exists() or stored.path.stat().st_size < stored.end:
                raise KeyError(stored.path)
    return piece


def copy_into(path: str, first_byte: int, dtype: np.dtype[Any], hole: Hole) -> bool:
    """False on a host that doesn't see both files."""
    if not (os.access(path, os.W_OK) and hole.stored.path.exists()):
        return False
    rows = hole.stored.read().astype(dtype, copy=False)
    start = first_byte + hole.row * rows[:1].nbytes
    # Without a lock, an NFS client sends back whole pages, with stale bytes in place of another host's rows.
    with locked(Path(path), start, rows.nbytes, needed=False) as fd:
        write_all(fd, rows.reshape(-1).view("u1"), start)
        os.fsync(fd)
    return True


def fill(engine: Engine, path: str, first_byte: int, dtype: np.dtype[Any], holes: Iterable[Hole]) -> None:
    running: deque[tuple[Future[Done], Hole]] = deque()

    def finish_one() -> None:
        future, hole = running.popleft()
        try:
            answer = result_of(future).value
        except JobError as error:
            raise GpujobsError(
                f"writing the result's rows from {hole.row} on failed: {error.reason}"
            ) from error
        is_copied = answer.value if type(answer) is WithFiles else answer
        if not (is_copied or copy_into(path, first_byte, dtype, hole)):
            raise GpujobsError(f"{hole.stored.path} is gone, with rows of the result; run it again")

    for hole in holes:
        running.append((engine.submit_unit(copy_into, path, first_byte, dtype, hole, light=True), hole))
        if len(running) > 4 * len(engine.workers):
            finish_one()
    while running:
        finish_one()
