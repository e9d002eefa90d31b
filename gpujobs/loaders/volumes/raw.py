"""Uncompressed values at an offset in a file, which is what most formats come down to."""

import errno
import fcntl
import functools
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import psutil

from gpujobs.loaders.volumes.boxes import Box, extent
from gpujobs.loaders.volumes.limits import check_array, check_length
from gpujobs.loaders.volumes.source import Source
from gpujobs.log.files import lock_request
from gpujobs.log.stored import Stamp, check_unchanged, file_fingerprint, stamp_of
from gpujobs.scheduler.shared_memory import write_all

_ONE_HOST = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
# From this length on, a system call for each run costs less than a fault for each page.
_LONG_RUN = 8192
# Each map holds a descriptor, and the disk space of a deleted file, so it must not outlive its array.
_MAX_MAPS = 32
_maps: WeakKeyDictionary["RawArray", tuple[int, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RawArray(Source):
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False
    stamp: Stamp = (0, 0)
    direct = True

    @classmethod
    def checked(cls, path: Path, offset: int, shape: Any, dtype: Any, fortran: bool = False) -> "RawArray":
        """An input, refused if its file can't hold it."""
        raw = cls(path, int(offset), tuple(map(int, shape)), np.dtype(dtype), fortran, stamp_of(path))
        check_array(path.name, raw.shape, raw.dtype)
        check_length(path.name, raw.end, raw.stamp[0])
        return raw

    @property
    def end(self) -> int:
        return self.offset + self.nbytes

    def read(self, box: Box) -> np.ndarray:
        inode = check_unchanged(self.path, self.stamp)
        entry = _maps.get(self)
        if entry is None or entry[0] != inode:
            if len(_maps) >= _MAX_MAPS:
                _maps.clear()
            entry = _maps[self] = inode, np.asarray(self.map())
        return entry[1][box]

    def fingerprint(self) -> str:
        return f"{file_fingerprint(self.path)} {self.offset} {self.fortran}"

    def map(self, mode: Any = "r") -> np.ndarray:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        return np.memmap(self.path, self.dtype, mode, self.offset, self.shape, "F" if self.fortran else "C")

    def write(self, box: Box, values: np.ndarray) -> None:
        """Change the box's bytes and no others, so that writers of other boxes need not take turns."""
        starts, length = runs(self.shape[::-1], box[::-1]) if self.fortran else runs(self.shape, box)
        if length * self.dtype.itemsize < _LONG_RUN and on_one_host(self.path.parent):
            self.map("r+")[box] = values
        else:
            self._write_runs(starts, values.T if self.fortran else values)

    def write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        if on_one_host(self.path.parent):
            self.map("r+")[rows] = values
        else:
            self._write_runs(rows.astype(np.int64) * math.prod(self.shape[1:]), values)

    def _write_runs(self, starts: np.ndarray, values: np.ndarray) -> None:
        if not values.size:
            return
        data = np.ascontiguousarray(values, self.dtype).reshape(len(starts), -1).view(np.uint8)
        offsets = (self.offset + starts * self.dtype.itemsize).tolist()
        # An NFS client sends back whole cached pages, with stale bytes of other hosts, unless it has a lock.
        # Cluster file systems that offer no locks keep their caches coherent themselves.
        span = max(offsets) + data.shape[1] - min(offsets)
        with locked(self.path, min(offsets), span, needed=False) as fd:
            for offset, run in zip(offsets, data, strict=True):
                write_all(fd, run, offset)


def runs(shape: tuple[int, ...], box: Box) -> tuple[np.ndarray, int]:
    """Where the box's contiguous runs start in a C-ordered array, and their length, in values."""
    size = extent(box)
    split = max((axis for axis in range(len(shape)) if size[axis] < shape[axis]), default=0)
    starts = np.zeros(1, np.int64)
    for axis in range(split):
        starts = (starts[:, None] * shape[axis] + np.arange(box[axis].start, box[axis].stop)).ravel()
    return (starts * shape[split] + box[split].start) * math.prod(shape[split + 1 :]), math.prod(size[split:])


@contextmanager
def locked(path: Path, start: int, length: int, *, needed: bool = True) -> Iterator[int]:
    """Open a file with a range of it to ourselves. The lock excludes threads too, and dies with us."""
    fd = os.open(path, os.O_WRONLY)
    try:
        try:
            lock_request(fd, fcntl.F_OFD_SETLKW, fcntl.F_WRLCK, start, length)
        except OSError as error:
            if needed or error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL):
                raise
        yield fd
    finally:
        os.close(fd)


@functools.lru_cache(maxsize=64)
def on_one_host(folder: Path) -> bool:
    """Whether all writers share one page cache. Only then may they write through memory maps."""
    real = folder.resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((kinds[place] for place in (real, *real.parents) if place in kinds), "") in _ONE_HOST


def reserve(path: Path, size: int = 0) -> None:
    """Allocate all of a file, extended to `size`. A full disk is an error here and a SIGBUS in a map."""
    with open(path, "r+b") as file:
        os.posix_fallocate(file.fileno(), 0, max(size, os.fstat(file.fileno()).st_size))
