"""NumPy's .npy files. Only the header is parsed, so nothing is ever unpickled."""

from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from gpujobs.loaders.volumes.raw import RawArray, reserve
from gpujobs.loaders.volumes.source import Header, Source


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with open(path, "rb") as file:
        return RawArray.checked(path, *parse_header(file)), Header()


def parse_header(file: IO[bytes]) -> tuple[int, tuple[int, ...], np.dtype, bool]:
    """The offset, shape, dtype and Fortran order of the values that follow."""
    major, _ = npy_format.read_magic(file)
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = parse(file)
    return file.tell(), shape, dtype, fortran


def create(path: Path, shape: tuple[int, ...], dtype: np.dtype, fortran: bool = False) -> RawArray:
    """A file of zeros, with its space reserved."""
    with open(path, "wb") as file:
        header = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
        npy_format.write_array_header_1_0(file, header)
        raw = RawArray(path, file.tell(), shape, dtype, fortran)
    reserve(path, raw.end)
    return raw
