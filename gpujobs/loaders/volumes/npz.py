"""NumPy's .npz archives. An entry that is stored without compression is mapped like a .npy file."""

import shutil
import struct
import zipfile
from pathlib import Path
from typing import Any

from gpujobs.loaders.volumes import npy
from gpujobs.loaders.volumes.boxes import BLOCK_BYTES
from gpujobs.loaders.volumes.compressed import CompressedArray
from gpujobs.loaders.volumes.limits import DEFLATE_RATIO, check_array, check_expansion, check_length
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Header, Source, choose_dataset
from gpujobs.loaders.volumes.writer import FileWriter
from gpujobs.log.stored import stamp_of

_ENTRY_HEADER = struct.Struct("<26xHH")
_RESULT = "arr_0.npy"


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with zipfile.ZipFile(path) as archive:
        headers = {name[:-4]: _header(archive, name) for name in archive.namelist() if name.endswith(".npy")}
        key = choose_dataset(path.name, {key: header[1] for key, header in headers.items()}, dataset)
        entry = archive.getinfo(key + ".npy")
    offset, shape, dtype, fortran = headers[key]
    check_array(path.name, shape, dtype)
    stream = CompressedArray(path, entry.filename, offset, shape, dtype, fortran, stamp_of(path))
    check_length(path.name, offset + stream.nbytes, entry.file_size)
    check_expansion(path.name, stream.nbytes, min(entry.compress_size, stream.stamp[0]), DEFLATE_RATIO)
    if entry.compress_type != zipfile.ZIP_STORED:
        return stream, Header()
    return RawArray.checked(path, _start(path, entry) + offset, shape, dtype, fortran), Header()


def _header(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        return npy.parse_header(member)


def _start(path: Path, entry: zipfile.ZipInfo) -> int:
    with open(path, "rb") as file:
        file.seek(entry.header_offset)
        return sum(_ENTRY_HEADER.unpack(file.read(_ENTRY_HEADER.size))) + file.tell()


class NpzWriter(FileWriter):
    packed = True

    def _pack(self, destination: Path) -> None:
        # A bare ZipInfo has a fixed date, so equal results are equal files.
        with (
            zipfile.ZipFile(destination, "w") as archive,
            archive.open(zipfile.ZipInfo(_RESULT), "w", force_zip64=True) as member,
            open(self.path, "rb") as file,
        ):
            shutil.copyfileobj(file, member, BLOCK_BYTES)

    def open_finished(self) -> Any:
        with zipfile.ZipFile(self.out) as archive:
            offset, *layout = _header(archive, _RESULT)
            return RawArray(self.out, _start(self.out, archive.getinfo(_RESULT)) + offset, *layout).map()
