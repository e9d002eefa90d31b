"""What NRRD and MetaImage share: a header of text, and the values after it or in a file of their own."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.compressed import write_stream
from gpujobs.loaders.volumes.lazy import LazyArray
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec
from gpujobs.log.files import PARTIAL_SUFFIX, sync

DETACHED = (".nhdr", ".mhd")
_MOST_HEADER_BYTES = 16 << 20
_DATA_FILE = re.compile(r"\s*(?:data ?file:(?!=)|ElementDataFile\s*[=:])\s*(.*)", re.IGNORECASE)
_SEVERAL_FILES = re.compile(r"LIST\b.*|.*%\d*d.*(\s+-?\d+){3,4}")
_ALIGNMENT = 64


def header_lines(file: IO[bytes]) -> Iterator[str]:
    """The file stands after each line that is taken. Names of files may be in any encoding."""
    while line := file.readline(_MOST_HEADER_BYTES):
        if file.tell() >= _MOST_HEADER_BYTES or b"\0" in line:
            raise ValueError("its header is not text")
        yield os.fsdecode(line.removeprefix(b"\xef\xbb\xbf")).rstrip()


def data_name(line: str) -> str | None:
    """The name, if this is the line that says where the values are."""
    return match[1] if (match := _DATA_FILE.fullmatch(line)) else None


def data_files(path: Path) -> list[Path]:
    """The file that a detached header names. It needs no library, since folders are listed without any."""
    if path.suffix.lower() in DETACHED:
        with suppress(OSError, ValueError), open(path, "rb") as file:
            name = next(filter(None, map(data_name, header_lines(file))), "LOCAL")
            return [] if name.upper() == "LOCAL" else [path.parent / name]
    return []


def checked_data_file(header: Path, name: str) -> Path:
    if _SEVERAL_FILES.fullmatch(name):
        raise InputError(f"{header.name} has its values in a file for each slice: save it as one file")
    path = header.parent / name
    if not path.is_file():
        raise InputError(f"{header.name} takes its values from {path}, which doesn't exist: copy it too")
    return path


class TextHeaderWriter(FileWriter):
    """Its axes are channels, X, Y, Z and time, as ITK has them. An input's compression is passed on."""

    holds_tables = False
    codec: str
    packed_suffix: str

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str, *, packed: bool) -> None:
        super().__init__(out, spec, like, token)
        if self.dtype.kind == "b" or self.dtype == np.float16:
            raise InputError(f"{out.name} can't hold {self.dtype}: choose uint8 or float32, or write .npy")
        self.packed, space = packed, self.ordered("XYZ")
        self.frame = self.world_frame(space, lps=True)
        self.has_frame = bool(self.affine or self.spacing or self.timing or any(self.corner))
        # Time is the fourth axis, and a slice that is tilted or off the plane z = 0 needs a third.
        space = space.ljust(3, "0") if "T" in self.axes or self.frame[2, [0, 1, 3]].any() else space
        self.rank = len(space)
        self.stored_axes = "C" * ("C" in self.axes) + space + "T" * ("T" in self.axes)
        self.data = None
        if out.suffix.lower() in DETACHED:
            self.data = self._data_file(self.packed_suffix if packed else ".raw")
            self.beside = [self.data]
            self.new_header = self.path.with_suffix(f".header{PARTIAL_SUFFIX}")
            self.paths.append(self.new_header)
        self.start = 0 if packed or self.data else len(self._header())

    def _data_file(self, suffix: str) -> Path:
        """Named as ITK would, unless the other format's header of this name has taken that."""
        data = self.out.with_suffix(suffix)
        if any(data in data_files(other) for other in set(map(self.out.with_suffix, DETACHED)) - {self.out}):
            data = self.out.with_name(self.out.name + suffix)
        if data_name(f"data file: {data.name}") != data.name or re.match(r"LIST|.*%", data.name):
            raise InputError(f"a header can't name the file {data.name!r}: choose a plainer name")
        if data.exists() and not data.is_file():
            raise InputError(f"{data} exists and is not an earlier result: choose another name")
        return data

    def steps_and_origin(self) -> tuple[np.ndarray, np.ndarray]:
        """In LPS millimetres, a row for each axis but channels. Time, in seconds, is a coordinate too."""
        steps, origin = self.frame[: self.rank, : self.rank].T, self.frame[: self.rank, 3]
        if "T" in self.axes:
            steps, origin = np.pad(steps, (0, 1)), np.pad(origin, (0, 1))
            steps[-1, -1], origin[-1] = self.timing.in_seconds() if self.timing else (1, 0)
        return steps, origin

    @abstractmethod
    def _lines(self, padding: str, packed_bytes: int) -> list[str]:
        """The header, which has `padding` in a comment. Its length may not depend on `packed_bytes`."""

    @abstractmethod
    def _read(self) -> Any:
        """The finished result's `Source`."""

    def _header(self, packed_bytes: int = 0) -> bytes:
        """Of a length that leaves the values aligned."""

        def text(padding: int) -> bytes:
            return os.fsencode("".join(f"{line}\n" for line in self._lines(" " * padding, packed_bytes)))

        return text(0 if self.packed or self.data else -len(text(0)) % _ALIGNMENT)

    def _lay_out(self, path: Path) -> None:
        path.write_bytes(self._header() if self.start else b"")
        os.truncate(path, self.start + self.nbytes)

    def _locate(self, path: Path) -> RawArray:
        return RawArray(path, self.start, self.stored_shape, self.dtype, fortran=True)

    def _pack(self, destination: Path) -> None:
        with open(destination, "wb") as file:
            start = file.write(b"" if self.data else self._header())
            write_stream(self.path, file, self.codec)
            if start:
                size = file.tell() - start
                file.seek(0)
                file.write(self._header(size))

    def finish(self) -> None:
        if self.data is None or not self.path.exists():
            return super().finish()
        values = self.temporary if self.packed else self.path
        if self.packed:
            self._pack(values)
            sync(values)
        self.new_header.write_bytes(self._header(values.stat().st_size))
        sync(self.new_header)
        # Two files can't be renamed in one step, and an older header must never describe the new values.
        self.out.unlink(missing_ok=True)
        os.replace(values, self.data)
        os.replace(self.new_header, self.out)
        return self.discard()

    def open_finished(self) -> Any:
        if self.packed:
            return LazyArray(replace(self._read(), shape=self.stored_shape), self.stored_axes, self.axes)
        return self._arranged(self._locate(self.data or self.out))
