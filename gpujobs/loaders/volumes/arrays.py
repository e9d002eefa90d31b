"""Arrays that the caller holds: in memory, mapped, or lazy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Source
from gpujobs.scheduler.shared_memory import Segment, mapping_at


class HeldArray(Source):
    """Anything with a shape, a dtype and slicing."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape, self.dtype = tuple(map(int, array.shape)), np.dtype(array.dtype)
        if getattr(array, "is_proxy", False):  # nibabel's states the stored type, and reads scaled values
            self.dtype = array[(slice(0),) * len(self.shape)].dtype
        self.chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
        if self.chunks and not all(isinstance(length, int) for length in self.chunks):
            self.chunks = None

    def read(self, box: Box) -> np.ndarray:
        values = self.array[box]
        if hasattr(values, "dask"):  # whose conversion to NumPy would drop a mask
            values = values.compute()
        return unmasked(values, self.dtype)

    def shared(self) -> "SharedArray":
        copy = SharedArray(Segment(self.nbytes), self.shape, self.dtype)
        copy.segment.array(self.shape, self.dtype)[...] = self.array
        return copy


class MaskedArray(HeldArray):
    """An array whose slices have a mask. Its values are floats, so that the masked ones can be NaN."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        unpacks = hasattr(array, "scale_factor") or hasattr(array, "add_offset")  # as netCDF4 does on reading
        self.dtype = np.result_type(self.dtype, np.float64 if unpacks else np.float32)

    def read(self, box: Box) -> np.ndarray:
        return super().read(box).astype(self.dtype, copy=False)


@dataclass(frozen=True)
class SharedArray(Source):
    segment: Segment
    shape: tuple[int, ...]
    dtype: np.dtype
    direct = True

    def read(self, box: Box) -> np.ndarray:
        view = self.segment.array(self.shape, self.dtype)[box]
        view.flags.writeable = False
        return view


def unmasked(values: Any, dtype: np.dtype) -> np.ndarray:
    """With NaN for masked values. `dtype` is that of the array that they come from."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    if dtype.kind != "f":
        raise InputError("the array has masked values: give it as floats, or as a NumPy masked array")
    return values.astype(dtype).filled(np.nan)


def array_source(array: Any) -> Source:
    if isinstance(array, np.memmap) and array.filename:
        return _file_behind(array) or HeldArray(array)
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        # NumPy has no bfloat16.
        array = (array.float() if array.is_floating_point() and array.element_size() < 4 else array).numpy()
    elif hasattr(array, "__cuda_array_interface__"):
        array = array.get()
    if isinstance(array, np.ndarray | list | tuple):
        parts = [array] if isinstance(array, np.ndarray) else array
        try:
            array = (np.ma.asarray if any(map(np.ma.is_masked, parts)) else np.asarray)(array)
        except ValueError:
            raise InputError("the volume is a list of unequal parts: give one array") from None
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise InputError(f"a volume is an array or a file's path, not a {type(array).__name__}")
    return held_array(array)


def held_array(array: Any) -> HeldArray:
    # Dask keeps the type of its blocks in `_meta`, and netCDF4's variables mask as they are read.
    masked = np.ma.isMaskedArray(getattr(array, "_meta", array)) or hasattr(array, "set_auto_mask")
    return MaskedArray(array) if masked and np.dtype(array.dtype).kind in "buif" else HeldArray(array)


def _file_behind(array: np.memmap) -> RawArray | None:
    """The part of a file that a contiguous map shows, unless the file has since been replaced or removed."""
    if array.mode == "c" or not array.flags.forc or not array.size:
        return None
    path, (inode, offset) = Path(str(array.filename)), mapping_at(array.ctypes.data)
    if not path.exists() or path.stat().st_ino != inode:
        return None
    array.flush()
    return RawArray.checked(path, offset, array.shape, array.dtype, not array.flags.c_contiguous)
