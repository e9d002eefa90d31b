"""TorchScript from a package whose code the caller may not trust."""

import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.pytorch.predictor import read_program

_FILE_OPERATION = re.compile(rb"(?<!\bself)\.\s*(save|from_file|load_tensor)\b")
_ADVICE = "if you trust it, give --trust-code (trust_code=True)"


def read_script(path: Path, file: BinaryIO, trust_code: bool) -> Any:
    """`path` only names it. Its source is read first, since loading already runs each `__setstate__`."""
    if trust_code:
        return read_program(path, file)
    with file:
        records = torch._C.PyTorchFileReader(file) if _is_archive(file) else None
        names = records.get_all_records() if records else []
        if not (records and "constants.pkl" in names):
            raise InputError(
                f"{path} is no TorchScript. Other files, such as torch.export's, can run code when they "
                f"are opened; {_ADVICE}"
            )
        for name in names:
            if name.lower().endswith(".py") and (found := _FILE_OPERATION.search(records.get_record(name))):
                raise InputError(f"{path} calls {found[1].decode()}, which reads or writes files; {_ADVICE}")
        file.seek(0)
        return torch.jit.load(file, map_location="cpu")


def _is_archive(file: BinaryIO) -> bool:
    """PyTorch goes by the first bytes, and takes PTMF for bytecode, whose source can't be read."""
    found = zipfile.is_zipfile(file)
    file.seek(0)
    start = file.read(8)
    file.seek(0)
    return found and start.startswith(b"PK") and start[4:] != b"PTMF"
