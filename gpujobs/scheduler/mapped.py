"""Large views of a `numpy.memmap` among a job's arguments: workers map the file, and nothing is copied."""

import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

_inodes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def reduce_mapped(array: Any) -> tuple[Any, ...] | None:
    """A pickle reduction, or None unless a named file holds what the array shows."""
    root = array
    while hasattr(root.base, "base"):
        root = root.base
    if not (isinstance(root.base, mmap.mmap) and getattr(root, "filename", None)) or root.mode == "c":
        return None
    if root.base not in _inodes:
        _inodes[root.base] = _inode_at(root.ctypes.data)
    path, inode = os.fspath(root.filename), _inodes[root.base]
    with suppress(OSError):
        if os.stat(path).st_ino == inode:  # not deleted or replaced since it was mapped
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _open, (path, inode, array.shape, array.dtype, offset, array.strides)
    return None


def _inode_at(address: int) -> int:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, _, _, _, inode, *_ = line.split()
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return int(inode)
    return 0


def _open(path: str, inode: int, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> Any:
    import numpy as np

    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{path} was replaced after the job was submitted")
        return np.ndarray(shape, dtype, np.memmap(file, "u1", "r"), offset, strides)
