"""h5py's datasets in a file that is open for writing or has no path, and those inside a Dask graph."""

from dataclasses import replace
from typing import Any

import h5py

from gpujobs.loaders.volumes.hdf5 import header_of, path_of
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import Header, Source


def adopt(array: Any) -> tuple[Source, Header]:
    source, header = OnDemand.sliced(array, array.chunks), header_of(array)
    # The name is for a result that repeats its input's file.
    return source, replace(header, style={key: value for key, value in header.style.items() if key != "hdf5"})


def reduce(value: Any) -> Any:
    if not isinstance(value, h5py.Dataset):
        return NotImplemented
    # HDF5 reads zeros where it can't open a virtual dataset's part.
    if not (value.name and (path := path_of(value))) or value.is_virtual or value.external:
        raise ValueError("its HDF5 dataset doesn't lie in one file that they could open")
    value.file.flush()
    return _opened, (str(path), value.name)


def _opened(path: str, name: str) -> Any:
    """Through a stream, for which HDF5 heeds neither the file's lock nor its mark of being written to."""
    return h5py.File(open(path, "rb"), "r")[name]
