"""Loaders and batches on their way between processes: a small pickle, with the arrays in shared memory."""

import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.scheduler.pickling import ResultPickler
from gpujobs.scheduler.shared_memory import Segment

ALIGNMENT = 256  # as CUDA aligns its allocations


@dataclass(frozen=True)
class Parcel:
    """A value without the bytes of its arrays, which lie at `spans` in a segment."""

    data: bytes
    spans: list[tuple[int, int]]

    @property
    def nbytes(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    def open(self, memory: np.ndarray) -> Any:
        """The value. Its arrays are views of `memory`, a byte array, and keep that object alive."""
        return pickle.loads(self.data, buffers=[memory[start:stop] for start, stop in self.spans])


def pack(value: Any, segment: Segment | None, pickler: Any = ResultPickler) -> tuple[Parcel, Segment]:
    """Write a value's arrays to `segment` or, if that has no room, to a new one."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    spans, end = [], 0
    for buffer in buffers:
        start = end + -end % ALIGNMENT
        spans.append((start, end := start + buffer.raw().nbytes))
    if segment is None or segment.size < end:
        # Pages that are never written cost nothing, and batches of changing size soon stop outgrowing it.
        segment = Segment(end + end // 4 + ALIGNMENT)
    memory = segment.array(segment.size, np.uint8)
    for (start, stop), buffer in zip(spans, buffers, strict=True):
        memory[start:stop] = np.frombuffer(buffer.raw(), np.uint8)
    return Parcel(file.getvalue(), spans), segment


class LoaderPickler(ResultPickler):
    """Leaves on the disk what lies there: the worker opens the same file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and value.size and isinstance(raw := array_source(value), RawArray):
            return raw.map, ("c",)
        if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Dataset):
            value.file.flush()
            return _hdf5_dataset, (value.file.filename, value.name)
        if type(value) is np.ndarray and value.flags.forc:  # spares a read-only array a passing copy
            return value.__reduce_ex__(5)
        return super().reducer_override(value)


def _hdf5_dataset(path: str, name: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)[name]
