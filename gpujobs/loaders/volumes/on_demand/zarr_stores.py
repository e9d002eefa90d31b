"""Zarr arrays on a store that is no folder and no URL: in a zip file, in memory, or the user's own."""

import io
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, StorePath, ZipStore

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.urls import Url
from gpujobs.loaders.volumes.zarr import header_of
from gpujobs.scheduler.pickling import JobPickler


class _Place(StorePath):
    @property
    def parents(self) -> list["_Place"]:
        return [_Place(self.store, "/".join(each.parts)) for each in PurePosixPath(self.path).parents]


def adopt(array: Any) -> tuple[Source, Header]:
    place: Any = _Place(array.store, array.path)
    return OnDemand.sliced(array, array.chunks), header_of(place, array)


def reduce(value: Any) -> Any:
    if isinstance(value, ZipStore) and value._zmode != "r":  # unpickling it would empty the file
        raise ValueError(f"{value.path} is open for writing")
    if isinstance(value, zarr.AsyncArray):
        if not _exists(value):
            raise InputError(f"the Zarr array at {value.store_path} was removed after it was opened")
        return (*value.__reduce_ex__(5)[:3], None, None, _restore)
    return NotImplemented


def _exists(array: Any) -> bool:
    return sync((array.store_path / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")).exists())


def _restore(array: Any, state: dict[str, Any]) -> None:
    """In a store that this process can't see, every chunk would read as the fill value."""
    vars(array).update(state)
    if not _exists(array):
        raise FileNotFoundError(f"the worker finds no Zarr array at {array.store_path}")


def urls_in(array: Any) -> set[str]:
    """Those of the stores that a lazy array reads, as far as its pickle leads to them."""
    found: set[str] = set()

    class Finder(JobPickler):
        def persistent_id(self, value: Any) -> Any:
            store, key = (value.store, value.path) if isinstance(value, StorePath) else (value, "")
            if isinstance(store, FsspecStore) and (url := Url.of_folder(store.fs, store.path)):
                found.add(str(url / key))
            return 0 if isinstance(store, FsspecStore | np.ndarray) else None

    with suppress(Exception):
        Finder(io.BytesIO(), None, None).dump(array)
    return found
