"""Weights from a file or a training folder, by name. No foreign code runs while they are read."""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.log import checkpoint

_HDF5 = b"\x89HDF\r\n\x1a\n"


def weights_file(path: Path) -> Path:
    """The file that `read_weights` would read."""
    if not path.exists():
        raise InputError(f"the weights {path} don't exist")
    return checkpoint.weights_file(path) if path.is_dir() else path


def read_weights(path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        return checkpoint.read_weights(path)
    with open(path, "rb") as file:
        if file.read(len(_HDF5)) == _HDF5:
            return _read_hdf5(path)
    if path.suffix.lower() == ".safetensors" or not _is_npz(path):
        return PYTORCH.module("checkpoints", f"reading {path.name}").read_weights(path)
    if (partial := checkpoint.read_partial_weights(path)) is not None:
        return partial
    weights = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            with suppress(ValueError):  # a pickled entry; if the model needs it, it is reported as missing
                weights[name] = archive[name]
    return weights


def _read_hdf5(path: Path) -> dict[str, Any]:
    """As Chainer's `save_hdf5` writes it."""
    h5py, names = require("h5py", "hdf5", f"reading {path.name}"), list[str]()
    with h5py.File(path, "r") as file:
        file.visit(names.append)
        arrays = [name for name in names if getattr(file[name], "shape", None) is not None]
        return {name: np.asarray(file[name]) for name in arrays}


def _is_npz(path: Path) -> bool:
    """This goes by content, since Chainer saves under any name, such as `snapshot_iter_100`."""
    if not zipfile.is_zipfile(path):
        return path.suffix.lower() == ".npz"
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
