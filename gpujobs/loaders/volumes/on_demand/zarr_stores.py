"""Zarr arrays on a store that is no folder and no URL: in a zip file, in memory, or the user's own."""

from pathlib import PurePosixPath
from typing import Any

import zarr
from zarr.core.sync import sync
from zarr.storage import StorePath, ZipStore

from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.zarr import header_of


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
        return (*value.__reduce_ex__(5)[:3], None, None, _restore)
    return NotImplemented


def _restore(array: Any, state: dict[str, Any]) -> None:
    """In a store that this process can't see, every chunk would read as the fill value."""
    vars(array).update(state)
    if not sync(
        (array.store_path / ("zarr.json" if array.metadata.zarr_format == 3 else ".zarray")).exists()
    ):
        raise FileNotFoundError(f"the worker finds no Zarr array at {array.store_path}")
