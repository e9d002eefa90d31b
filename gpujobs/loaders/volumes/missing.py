"""How files mark missing values and pack real ones, and the values that they mean by it."""

import base64
import math
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.source import Header

NETCDF_FILL = 9.969209968386869e36
"""What NetCDF leaves where no float was written, without any attribute."""


def with_attributes(header: Header, attributes: Any, dtype: np.dtype, fills: Iterable[Any] = ()) -> Header:
    """Add what the attributes of NetCDF's conventions (CF) say. `fills` are marks that stand elsewhere."""
    if not isinstance(attributes, Mapping):
        return header

    def numbers(name: str) -> list[Any]:
        try:
            return _numbers(attributes.get(name))
        except (OSError, TypeError, ValueError):  # a type that h5py can't read, or a ragged list
            return []

    marks = [*fills, *numbers("_FillValue"), *numbers("missing_value")]
    scaling = float((numbers("scale_factor") or [1])[0]), float((numbers("add_offset") or [0])[0])
    packed = scaling != (1, 0) and all(map(math.isfinite, scaling))
    # Image pyramids give the name to a level's shrinkage: a whole number by itself, or one for each axis.
    alone = not (marks or numbers("add_offset"))
    packed &= len(numbers("scale_factor")) < 2 and not (alone and scaling[0].is_integer())
    limits = numbers("valid_range") or [*(numbers("valid_min") or [None]), *(numbers("valid_max") or [None])]
    # Limits count stored values. Floats beside packed integers are real values, which netCDF4 ignores too.
    if len(limits) != 2 or (packed and dtype.kind != "f" and float in map(type, limits)):
        limits = [None, None]
    valid = None if limits == [None, None] else tuple(limits)
    return replace(header, scaling=scaling if packed else None, missing=marks_in(dtype, marks), valid=valid)


def _numbers(attribute: Any) -> list[Any]:
    found = []
    for value in () if attribute is None else np.ravel(attribute).tolist():
        if isinstance(value, int | float):
            found.append(value)
        elif isinstance(value, str | bytes):
            with suppress(ValueError, struct.error):
                # xarray writes a float to Zarr 3 as its eight bytes, in base 64.
                encoded = value[-1:] in ("=", b"=")
                found.append(struct.unpack("<d", base64.b64decode(value))[0] if encoded else float(value))
    return found


def marks_in(dtype: np.dtype, marks: Iterable[Any]) -> tuple[float, ...]:
    """Those that an array of this type can hold, as it would hold them. NaN needs no mark."""
    kept = set()
    for mark in filter(math.isfinite, marks):
        if dtype.kind == "f":
            largest = float(np.finfo(dtype).max)
            if math.isclose(abs(mark), largest, rel_tol=1e-5):  # often written with too few digits
                kept.add(math.copysign(largest, mark))
            if abs(mark) <= largest:
                kept.add(float(dtype.type(mark)))
        elif dtype.kind != "b" and mark == int(mark) and np.iinfo(dtype).min <= mark <= np.iinfo(dtype).max:
            kept.add(int(mark))
    return tuple(sorted(kept))


def real_type(stored: np.dtype, header: Header) -> np.dtype:
    if header.scaling:
        return np.dtype(np.float64)
    return np.result_type(stored, np.float32) if header.marks_missing else stored


def real_values(stored: np.ndarray, header: Header) -> np.ndarray:
    """Scaled, and with NaN for what is marked as missing."""
    if not (header.scaling or header.marks_missing):
        return stored
    values = stored.astype(real_type(stored.dtype, header))
    if header.scaling:
        values *= header.scaling[0]
        values += header.scaling[1]
    for mark in header.missing:
        values[stored == mark] = np.nan
    for limit, beyond in zip(header.valid or (), (np.less, np.greater), strict=False):
        if limit is not None:
            values[beyond(stored, limit)] = np.nan
    return values
