"""Writing Zarr in place. Writers take turns on each chunk, or shard, that their boxes share.

The partial result's folder holds the `store`, and a file `lock` with one byte range for each chunk. The lock
file also names the store's inode, which tells the new store from the old one that it is swapped with.
"""

import ctypes
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.boxes import Box, cells, overlap, share
from gpujobs.loaders.volumes.raw import locked
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec
from gpujobs.loaders.volumes.zarr_layout import ZarrLayout
from gpujobs.log.files import PARTIAL_SUFFIX, atomic, sync

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class ZarrWriter(ZarrLayout):
    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.store, self.lock = self.path / "store", self.path / "lock"

    def disk_needs(self) -> list[tuple[Path, int]]:
        """As if nothing could be compressed. Space can't be reserved, but a full disk is a plain error."""
        written = sum(path.stat().st_size for path in self._files()) if self.exists() else 0
        return [(self.path.parent, max(0, self.nbytes - written))]

    def exists(self) -> bool:
        try:
            return self.lock.read_text() == str(self.store.stat().st_ino)
        except FileNotFoundError:
            return False

    def create(self) -> None:
        self.discard()
        self.path.mkdir()
        self._create_first_level(self.store)
        with atomic(self.lock) as partial:
            partial.write_text(str(self.store.stat().st_ino))

    def create_levels(self) -> list[Iterable[Box]]:
        if self.ome:
            # A result that the first release began has the attributes of one level.
            zarr.open_group(self.store, mode="r+").attrs.put(self._ome_attributes())
            self._create_other_levels(self.store)
        return super().create_levels()

    def _level(self, level: int) -> Any:
        return zarr.open_array(self.store / str(level), mode="r+")

    @cached_property
    def _array(self) -> Any:
        return zarr.open_array(self._array_path(self.store), mode="r+")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    def _locking(self, place: tuple[int, ...], count: int = 1) -> AbstractContextManager[int]:
        """zarr replaces a chunk's file in one step, so a writer that is killed leaves the old one."""
        grid = [
            ceil_div(n, size) for n, size in zip(self.stored_shape, self.shards or self.chunks, strict=True)
        ]
        return locked(self.lock, int(np.ravel_multi_index(place, grid)), count)

    def _write_box(self, box: Box, values: np.ndarray) -> None:
        # A row of chunks is one range of the lock file, and one call, whose chunks zarr handles together.
        *size, width = self.shards or self.chunks
        first, last = box[-1].start // width, (box[-1].stop - 1) // width
        for place, cell in cells(box, (*size, self.stored_shape[-1])):
            if places := share(box, cell):
                with self._locking((*place[:-1], first), last - first + 1):
                    self._array[overlap(box, cell)] = values[places[1]]

    def _write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        numbers = rows // self.chunks[0]
        for number in np.unique(numbers):
            chosen = numbers == number
            with self._locking((number, *[0] * (len(self.shape) - 1))):
                self._array.oindex[rows[chosen]] = values[chosen]

    def _files(self) -> Iterator[Path]:
        return (Path(folder, name) for folder, _, names in os.walk(self.store) for name in names)

    def sync(self) -> None:
        """Only what changed since the last call, whose start is the time of the file `synced`."""
        mark, now = self.path / "synced", self.path / "syncing"
        since = mark.stat().st_mtime_ns if mark.exists() else 0
        now.touch()
        for folder, _, names in os.walk(self.path):
            for path in [Path(folder), *(Path(folder, n) for n in names if not n.endswith(PARTIAL_SUFFIX))]:
                if path.stat().st_ctime_ns >= since:
                    sync(path)
        now.replace(mark)

    def peek(self) -> Any:
        return zarr.open_array(self._array_path(self.store), mode="r")

    def finish(self) -> None:
        if self.exists():
            for path in self._files():
                if path.suffix == PARTIAL_SUFFIX:  # zarr's own temporary file, from a writer that was killed
                    path.unlink()
            if not (self.out.exists() and _exchange(self.store, self.out)):
                if self.out.exists():
                    self.out.rename(self.path / "old")
                self.store.rename(self.out)
        self.discard()

    def open_finished(self) -> Any:
        return zarr.open_array(self._array_path(self.out), mode="r")

    def discard(self) -> None:
        self.lock.unlink(missing_ok=True)
        if self.path.exists():
            shutil.rmtree(self.path)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the file system can. NFS can't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0)
