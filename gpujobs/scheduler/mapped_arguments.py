"""Views of a `numpy.memmap` among a job's arguments. Workers map the same file, so writes reach it."""

import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

from gpujobs.scheduler.shared_memory import mapping_at

_inodes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def _whole_map(array: Any) -> Any:
    """The memory map that an array is a view of, if that shows what its file holds."""
    while hasattr(array.base, "base"):
        array = array.base
    return array if isinstance(array.base, mmap.mmap) and getattr(array, "mode", "c") != "c" else None


def writes_to_file(array: Any) -> bool:
    return bool(
        array.base is not None and array.flags.writeable and array.size and _whole_map(array) is not None
    )


def reduce_mapped(array: Any) -> tuple[Any, ...] | None:
    """A pickle reduction, or None unless a named file holds what the array shows."""
    root = _whole_map(array)
    if root is None or not root.filename:
        return None
    if root.base not in _inodes:
        _inodes[root.base] = mapping_at(root.ctypes.data)[0]
    path, inode = os.fspath(root.filename), _inodes[root.base]
    with suppress(OSError):
        if os.stat(path).st_ino == inode:  # not deleted or replaced since it was mapped
            offset = root.offset + array.ctypes.data - root.ctypes.data
            layout = (array.shape, array.dtype, offset, array.strides)
            return _open, (path, inode, type(array), layout, array.flags.writeable)
    return None


def _open(path: str, inode: int, kind: Any, layout: tuple[Any, ...], writable: bool) -> Any:
    import numpy as np

    with open(path, "r+b" if writable else "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise FileNotFoundError(f"{path} was replaced after the job was submitted")
        whole = np.memmap(file, "u1", "r+" if writable else "r")
    shape, dtype, offset, strides = layout
    array = np.ndarray.__new__(kind, shape, dtype, whole, offset, strides)
    if kind is np.memmap:  # so that it has a `flush` that works
        vars(array).update(vars(whole), offset=offset)
    return array
