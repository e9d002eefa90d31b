"""What a checkpoint says of its training. The caller reads this, so it takes no PyTorch and no weights."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.source import reading


@dataclass(frozen=True)
class Training:
    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]


class _Skipped(dict):
    """Stands for every class and function that the file names, and takes whatever is put into one."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = append = extend = __init__


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Skipped,), {})

    def persistent_load(self, storage: Any) -> None:
        return None


def read_training(path: Path) -> Training:
    with reading(path), zipfile.ZipFile(path) as archive:
        (entry,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        saved = _PlainValues(archive.open(entry)).load()
    try:
        axes = tuple(sorted(map(int, saved.get("inference_allowed_mirroring_axes") or ())))
        return Training(str(saved["trainer_name"]), str(saved["init_args"]["configuration"]), axes)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{path} doesn't name its trainer and configuration, as a checkpoint of nnU-Net v2 does"
        ) from None
