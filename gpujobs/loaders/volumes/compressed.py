"""Values inside a compressed stream, which can only be read from its start."""

import gzip
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.devices.limits import usable_cores
from gpujobs.loaders.volumes.boxes import Box, blocks, extent, share, whole
from gpujobs.loaders.volumes.source import Source, reading
from gpujobs.log.stored import Stamp, check_unchanged, file_fingerprint

# Without a name or a time, so that equal results are equal files.
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_GZIP_PIECE_BYTES, _GZIP_THREADS = 2 << 20, 16


@dataclass(frozen=True)
class CompressedArray(Source):
    path: Path
    member: str | None
    """The entry of a zip file, or None for gzip."""
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = field()
    stamp: Stamp

    def fingerprint(self) -> str:
        return f"{file_fingerprint(self.path)} {self.member}"

    def read(self, box: Box) -> np.ndarray:
        values = np.empty(extent(box), self.dtype, "F" if self.fortran else "C")
        for block, piece in self._read_blocks(box):
            if places := share(box, block):
                values[places[1]] = piece[places[0]]
        return values

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        return self._read_blocks(whole(self.shape))

    def _read_blocks(self, wanted: Box) -> Iterator[tuple[Box, np.ndarray]]:
        check_unchanged(self.path, self.stamp)
        order = -1 if self.fortran else 1
        end = self.offset
        with reading(self.path.name), self._open() as file:
            for stored in blocks(self.shape[::order], self.dtype.itemsize):
                start, size = end, math.prod(extent(stored)) * self.dtype.itemsize
                end += size
                if not share(wanted, stored[::order]):
                    continue
                file.seek(start)
                data = file.read(size)
                if len(data) < size:
                    raise EOFError("it ends before its last voxel")
                # Reaching the end is what makes the library verify the checksum.
                while end == self.offset + self.nbytes and file.read(1 << 16):
                    pass
                piece = np.frombuffer(data, self.dtype).reshape(extent(stored))
                yield stored[::order], piece.T if self.fortran else piece

    @contextmanager
    def _open(self) -> Iterator[Any]:
        if self.member is None:
            with gzip.open(self.path) as file:
                yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member


def write_gzip(source: Path, destination: Path) -> None:
    """One ordinary gzip stream, compressed on all cores: the workers are idle by now, and the user waits."""
    threads = min(usable_cores(), _GZIP_THREADS)
    checksum = 0
    with open(source, "rb") as file, open(destination, "wb") as packed, ThreadPoolExecutor(threads) as pool:
        packed.write(_GZIP_HEADER)
        while pieces := [piece for _ in range(2 * threads) if (piece := file.read(_GZIP_PIECE_BYTES))]:
            for piece, deflated in zip(pieces, pool.map(_deflate, pieces), strict=True):
                checksum = zlib.crc32(piece, checksum)
                packed.write(deflated)
        packed.write(zlib.compressobj(wbits=-zlib.MAX_WBITS).flush())
        packed.write(struct.pack("<II", checksum, file.tell() % 2**32))


def _deflate(piece: bytes) -> bytes:
    """Labels are runs, and the low bits of floats are noise: searching for longer matches gains little."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(piece) + compressor.flush(zlib.Z_SYNC_FLUSH)
