"""A value in a file: its arrays, which a reader maps, then the pickle of the rest, then where that begins."""

import io
import os
import pickle
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from gpujobs.loaders.volumes.on_demand.libraries import reduce_for_workers
from gpujobs.scheduler.pickling import JobPickler
from gpujobs.scheduler.shared_memory import map_fd

_ALIGNMENT, _PLACE_BYTES = 64, 8


def write_value(file: IO[bytes], value: Any) -> None:
    pickled = io.BytesIO()
    _Pickler(pickled, file).dump(value)
    place = file.tell()
    file.write(pickled.getbuffer())
    file.write(place.to_bytes(_PLACE_BYTES))


def read_value(file: IO[bytes]) -> Any:
    """Its arrays may be written to, which changes nothing in the file."""
    memory = map_fd(file.fileno(), os.fstat(file.fileno()).st_size, private=True)
    pickled = memory[int.from_bytes(memory[-_PLACE_BYTES:]) : -_PLACE_BYTES]
    return _Unpickler(io.BytesIO(pickled), memory).load()


class _Pickler(JobPickler):
    def __init__(self, pickled: io.BytesIO, arrays: IO[bytes]) -> None:
        super().__init__(pickled, None, None)
        self._arrays = arrays
        self._written: dict[int, tuple[Any, Any]] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str | PurePath):
            self._check_path(os.fspath(value))
        elif type(value) in (np.ndarray, np.memmap) and value.nbytes and not value.dtype.hasobject:
            if id(value) not in self._written:
                self._arrays.write(bytes(-self._arrays.tell() % _ALIGNMENT))
                self._written[id(value)] = value, (value.shape, value.dtype, self._arrays.tell())
                for piece in np.nditer(value, ["external_loop", "buffered"], buffersize=1 << 20, order="C"):
                    self._arrays.write(np.ascontiguousarray(piece).view(np.uint8).data)
            return self._written[id(value)][1]
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ma.MaskedArray:  # whose own pickle has its values as bytes
            return _masked, (value.data, value.mask, value.fill_value)
        reduction = reduce_for_workers(value)
        return super().reducer_override(value) if reduction is NotImplemented else reduction

    def _check_path(self, text: str) -> None:
        """An open file is pickled as its path, which may by now be that of another file."""
        if (path := self._replaced.get(text.rpartition("/")[2])) and os.path.realpath(text) == path:
            raise ValueError(f"{text} was replaced or removed after it was opened")

    @cached_property
    def _replaced(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for fd in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                path, removed, _ = os.readlink(f"/proc/self/fd/{fd}").rpartition(" (deleted)")
                paths |= {os.path.basename(path): path} if removed else {}
        return paths


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: io.BytesIO, memory: Any) -> None:
        super().__init__(pickled)
        self._memory = memory

    def persistent_load(self, place: Any) -> np.ndarray:
        shape, dtype, offset = place
        return np.ndarray(shape, dtype, self._memory, offset)


def _masked(values: np.ndarray, mask: Any, fill: Any) -> np.ndarray:
    return np.ma.MaskedArray(values, mask, fill_value=fill)
