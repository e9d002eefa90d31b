"""Arrays that are no volumes, such as stored batches and videos, given as files or as they are."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.formats import is_folder, is_path, open_array, volumes_in
from gpujobs.loaders.volumes.source import Source


@dataclass(frozen=True)
class StoredArray:
    name: str
    source: Source

    @classmethod
    def open(cls, given: Any, name: str, dataset: str | None = None) -> "StoredArray":
        """`name` is what messages call it, unless it is a file."""
        return cls(os.fspath(given) if is_path(given) else name, open_array(given, dataset, name))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some rows, or all. It may be a read-only view of the file."""
        box = whole(self.shape)
        return self.source.read(box if stop is None else (slice(start, stop), *box[1:]))


def open_all(given: Any, name: str, dataset: str | None = None) -> list[StoredArray]:
    """A list of files or arrays, the files of a folder, or a single file or array."""
    if is_path(given) and is_folder(folder := Path(given).expanduser()):
        items = volumes_in(folder)
    else:
        items = [given] if is_path(given) or hasattr(given, "shape") else list(given)
    if not items:
        raise InputError(f"{name} is empty; give at least one file or array")
    return [StoredArray.open(item, f"{name}[{number}]", dataset) for number, item in enumerate(items)]
