"""How a loader is pickled for its processes."""

import sys
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.arrays import array_source
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.scheduler.pickling import ResultPickler


class LoaderPickler(ResultPickler):
    """Sends an array that lies in a file as that file's name, for the worker to open."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and value.size and isinstance(raw := array_source(value), RawArray):
            return raw.map, ("c",)
        if (h5py := sys.modules.get("h5py")) and isinstance(value, h5py.Dataset):
            value.file.flush()
            return _hdf5_dataset, (value.file.filename, value.name)
        if type(value) is np.ndarray and value.flags.forc:  # or a read-only array would be copied twice
            return value.__reduce_ex__(5)
        return super().reducer_override(value)


def _hdf5_dataset(path: str, name: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)[name]
