"""Which files are DICOM, whatever they are called. It needs no pydicom, so any folder can be looked at."""

import re
from pathlib import Path

from gpujobs.loaders.volumes.listing import entries

SUFFIXES = ".dcm .dicom .ima"
_MAGIC_AT = 128
_STANDARD_UID = b"1.2.840.10008."


def is_dicom(path: Path) -> bool:
    """Old files lack the magic word, and begin with an attribute of group 2 or 8."""
    if not path.is_file():
        return False
    if path.suffix.lower() in SUFFIXES.split():
        return True
    try:
        with open(path, "rb") as file:
            head = file.read(1024)
    except PermissionError:
        return False
    bare = head[:2] in (b"\x02\x00", b"\x08\x00", b"\x00\x08") and _STANDARD_UID in head
    return bare or head[_MAGIC_AT : _MAGIC_AT + 4] == b"DICM"


def files_of(folder: Path) -> list[Path]:
    """A file that is named like the slices counts too, so that an empty one isn't overlooked."""
    files = {path: re.sub(r"\d+", "0", path.name) for path in entries(folder) if not path.is_dir()}
    patterns = {pattern for path, pattern in files.items() if is_dicom(path)}
    return [path for path, pattern in files.items() if pattern in patterns]
