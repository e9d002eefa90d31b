"""A kept run's digest of each chunk that it has read. Nothing else shows whether a lazy array has changed.

A result depends only on those chunks. So while they have the same values, the run's work is good, whatever
the graph, the files or the rest of the array have become.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from gpujobs.loaders.volumes.on_demand.recipe import ChunkGrid
from gpujobs.loaders.volumes.raw import locked
from gpujobs.log.files import atomic_file
from gpujobs.log.stored import check_format

FORMAT = 1
_FIELD = 16
_HEAD = 3 * _FIELD
"""The format, a digest of the chunks' places and type, and the token."""


@dataclass(frozen=True)
class ChunkRecord:
    path: Path
    token: str
    """It stands for the array in fingerprints, for as long as the digests hold."""

    @classmethod
    def found(cls, path: Path, grid: ChunkGrid, dtype: np.dtype) -> Self | None:
        """None if it is missing, damaged, or that of other chunks."""
        with suppress(FileNotFoundError), open(path, "rb") as file:
            head = file.read(_HEAD)
            if head[:_FIELD].isdigit():
                check_format(int(head[:_FIELD]), FORMAT, path)
            if head[:-_FIELD] == _layout(grid, dtype) and file.seek(0, os.SEEK_END) == _place(grid.count):
                return cls(path, head[-_FIELD:].hex())
        return None

    @classmethod
    def new(cls, path: Path, grid: ChunkGrid, dtype: np.dtype) -> Self:
        token = secrets.token_bytes(_FIELD)
        with atomic_file(path, durable=True) as file:
            file.write(_layout(grid, dtype) + token)
            file.truncate(_place(grid.count))
        return cls(path, token.hex())

    def numbers(self) -> list[int]:
        """Of the chunks that were read."""
        digests = np.fromfile(self.path, np.uint8, offset=_HEAD).reshape(-1, _FIELD)
        return np.flatnonzero(digests.any(axis=1)).tolist()

    def accepts(self, number: int, values: np.ndarray) -> bool:
        """Whether these are the values that the chunk had before. Those of a new one are entered."""
        digest = hashlib.sha256(np.ascontiguousarray(values).view(np.uint8).data).digest()[:_FIELD]
        with locked(self.path, _place(number), _FIELD, needed=False) as fd, open(self.path, "rb") as file:
            if any(earlier := os.pread(file.fileno(), _FIELD, _place(number))):
                return earlier == digest
            os.pwrite(fd, digest, _place(number))
        return True


def _place(number: int) -> int:
    return _HEAD + number * _FIELD


def _layout(grid: ChunkGrid, dtype: np.dtype) -> bytes:
    return b"%016d" % FORMAT + hashlib.sha256(repr((grid.edges, dtype.str)).encode()).digest()[:_FIELD]
