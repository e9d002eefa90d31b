"""Values inside a compressed stream, which can only be read from its start."""

import bz2
import gzip
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpujobs.devices.limits import usable_cores
from gpujobs.loaders.volumes.boxes import Box, blocks, extent, share, whole
from gpujobs.loaders.volumes.limits import DEFLATE_RATIO, check_array, check_expansion
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Source, reading
from gpujobs.log.stored import Stamp, check_unchanged, file_fingerprint, stamp_of

# Without a name or a time, so that equal results are equal files.
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\xff"
_ZLIB_HEADER = b"\x78\x01"
_GZIP_PIECE_BYTES, _GZIP_THREADS = 2 << 20, 16


@dataclass(frozen=True)
class CompressedArray(Source):
    path: Path
    member: str | None
    """The entry of a zip file, or None for a single stream."""
    offset: int
    """Where the values start in the unpacked stream."""
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = field()
    stamp: Stamp
    codec: str = "gzip"
    start: int = 0
    """Where the stream starts in the file."""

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
            with open(self.path, "rb") as packed:
                packed.seek(self.start)
                with _CODECS[self.codec](packed) as file:
                    yield file
        else:
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                yield member


class _ZlibFile(io.BufferedIOBase):
    """A zlib stream as a file that only goes forwards. The standard library has none."""

    def __init__(self, packed: IO[bytes]) -> None:
        # With 32 added, zlib takes gzip's wrapping too, as MetaImage's own reader does.
        self._packed, self._inflater, self._place = packed, zlib.decompressobj(zlib.MAX_WBITS + 32), 0

    def read(self, size: Any = -1) -> bytes:
        data = bytearray()
        while len(data) < size and not self._inflater.eof:
            if not (piece := self._inflater.unconsumed_tail or self._packed.read(1 << 18)):
                raise EOFError("its compressed values end too soon")
            data += self._inflater.decompress(piece, size - len(data))
        self._place += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        while self.read(min(offset - self._place, _GZIP_PIECE_BYTES)):
            pass
        return self._place


_CODECS: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "zlib": _ZlibFile}


def values_in(
    path: Path, codec: str | None, offset: int, shape: Any, dtype: Any, fortran: bool, start: int = 0
) -> RawArray | CompressedArray:
    """An input whose values lie `offset` bytes into what follows `start`, once that is unpacked."""
    if codec is None:
        return RawArray.checked(path, start + offset, shape, dtype, fortran)
    shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
    check_array(path.name, shape, dtype)
    stream = CompressedArray(path, None, offset, shape, dtype, fortran, stamp_of(path), codec, start)
    if codec != "bzip2":  # which packs an empty volume into a few bytes
        check_expansion(path.name, offset + stream.nbytes, stream.stamp[0] - start, DEFLATE_RATIO)
    return stream


def gzip_or_none(path: Path) -> str | None:
    """The codec by the file's first bytes: browsers unpack downloads and keep their names."""
    with open(path, "rb") as file:
        return "gzip" if file.read(2) == _GZIP_HEADER[:2] else None


def read_bytes(path: Path, codec: str | None, start: int, size: int) -> bytes:
    with gzip.open(path) if codec else open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def unpacked_bytes(path: Path, codec: str | None, start: int) -> int:
    """The length of what follows `start`. A compressed stream has to be read to tell."""
    if codec is None:
        return path.stat().st_size - start
    with open(path, "rb") as packed:
        packed.seek(start)
        with _CODECS[codec](packed) as file:
            return file.seek(0, io.SEEK_END)


def write_gzip(source: Path, destination: Path) -> None:
    with open(destination, "wb") as packed:
        write_stream(source, packed, "gzip")


def write_stream(source: Path, packed: IO[bytes], codec: str) -> None:
    """One ordinary gzip or zlib stream, made on all cores: the workers are idle now, and the user waits."""
    threads = min(usable_cores(), _GZIP_THREADS)
    header, summed = (_GZIP_HEADER, zlib.crc32) if codec == "gzip" else (_ZLIB_HEADER, zlib.adler32)
    checksum = summed(b"")
    with open(source, "rb") as file, ThreadPoolExecutor(threads) as pool:
        packed.write(header)
        while pieces := [piece for _ in range(2 * threads) if (piece := file.read(_GZIP_PIECE_BYTES))]:
            for piece, deflated in zip(pieces, pool.map(_deflate, pieces), strict=True):
                checksum = summed(piece, checksum)
                packed.write(deflated)
        packed.write(zlib.compressobj(wbits=-zlib.MAX_WBITS).flush())
        size = file.tell() % 2**32
        packed.write(struct.pack("<II", checksum, size) if codec == "gzip" else struct.pack(">I", checksum))


def _deflate(piece: bytes) -> bytes:
    """Labels are runs, and the low bits of floats are noise: searching for longer matches gains little."""
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(piece) + compressor.flush(zlib.Z_SYNC_FLUSH)
