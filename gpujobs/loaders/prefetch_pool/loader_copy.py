"""The one copy of a loader that all its processes read."""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.scheduler.batch_slots import Slot
from gpujobs.scheduler.large_arguments import SHARE_FROM, same_bytes
from gpujobs.scheduler.pickling import ResultPickler, dump

OBJECT_BYTES = 8
"""About how many bytes a process needs for Python objects, for each byte of their pickle."""


class LoaderCopy:
    def __init__(self, loader: Any, processes: int, most_bytes: float) -> None:
        self._slot, self._pickler = Slot(), partial(LoaderPickler, most_bytes=most_bytes)
        try:
            self.packed = self._slot.put(loader, self._pickler)
            _check_size(self.packed.nbytes + OBJECT_BYTES * processes * len(self.packed.data), most_bytes)
        except Exception as error:
            raise InputError(
                f"the loader can't be sent to a worker ({error}); open files and locks where they are used"
            ) from error

    def holds(self, loader: Any, edited: bool) -> bool:
        """Whether the loader is as it was. Large arrays are compared only if they may have been `edited`."""
        if edited and _hdf5_dataset.__name__.encode() in self.packed.data:
            return False  # each process has its own cache of the file
        try:
            data, buffers = dump(loader, self._pickler, least=0)
        except Exception:
            return False
        memory = memoryview(self._slot.segment.memory)
        return data == self.packed.data and all(
            same_bytes(np.asarray(buffer), np.asarray(memory[start:stop]))
            for buffer, (start, stop) in zip(buffers, self.packed.spans, strict=True)
            if edited or len(buffer) < SHARE_FROM
        )


class LoaderPickler(ResultPickler):
    """Sends an array that lies in a file as that file's name, for the worker to open."""

    def __init__(self, *args: Any, most_bytes: float = math.inf, **options: Any) -> None:
        super().__init__(*args, **options)
        self._bytes, self._most_bytes = 0, most_bytes

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and value.size and isinstance(raw := array_source(value), RawArray):
            return raw.map, ("c",)
        if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Dataset):
            value.file.flush()
            return _hdf5_dataset, (value.file.filename, value.name)
        if isinstance(value, np.ndarray):
            self._bytes += value.nbytes
            _check_size(self._bytes, self._most_bytes)
        if type(value) is np.ndarray and value.flags.forc:  # or a read-only array would be copied twice
            return value.__reduce_ex__(5)
        return super().reducer_override(value)


def _check_size(size: int, most: float) -> None:
    if size > most:
        raise MemoryError(f"a copy would take over {most / 1e9:.2g} GB")


def _hdf5_dataset(path: str, name: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)[name]
