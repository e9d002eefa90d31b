"""Reading Zarr formats 2 and 3: plain arrays, groups, and the full-size level of an OME-Zarr image."""

import functools
import hashlib
import math
import os
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.axes import letters_of
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.coordinates import with_coordinates, with_voxel_size
from gpujobs.loaders.volumes.limits import DIRECT_CHUNK_BYTES, check_array, check_chunk
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.source import (
    OWN_KEY,
    Header,
    Source,
    choose_dataset,
    lengths,
    own_header,
    reading,
)
from gpujobs.loaders.volumes.units import METRES, Timing
from gpujobs.loaders.volumes.urls import WEB, Place, Url, fetching
from gpujobs.loaders.volumes.zarr_remote import RemoteZarrArray, store_at
from gpujobs.log.files import is_transient
from gpujobs.log.stored import Stamp, check_unchanged, stamp_of, version_of


@dataclass(frozen=True)
class ZarrArray(Source):
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] = field()
    metadata: str
    stamp: Stamp

    @property
    def direct(self) -> bool:
        return math.prod(self.chunks) * self.dtype.itemsize <= DIRECT_CHUNK_BYTES

    def read(self, box: Box) -> np.ndarray:
        with reading(self.path):
            return _opened(self, check_unchanged(self.path / self.metadata, self.stamp))[box]

    def fingerprint(self) -> str:
        """Every chunk's size and times of change, without reading any."""
        digest = hashlib.sha256()
        for folder, folders, names in os.walk(self.path, followlinks=True):
            folders.sort()
            for name in sorted(filterfalse(is_transient, names)):
                digest.update(repr((name, version_of(os.stat(os.path.join(folder, name))))).encode())
        return digest.hexdigest()


@functools.lru_cache(maxsize=32)
def _opened(source: ZarrArray, inode: int) -> Any:
    return zarr.open_array(source.path, mode="r")


def _store(folder: Place) -> Any:
    return folder if isinstance(folder, Path) else store_at(folder)


def read_url(url: Url, dataset: str | None) -> tuple[Source, Header]:
    with fetching(url):
        try:
            return read_header(url, dataset)
        except FileNotFoundError:
            raise InputError(
                f"there is no Zarr store at {url}; other formats are read only from a disk"
            ) from None


def read_header(path: Place, dataset: str | None) -> tuple[Source, Header]:
    node = zarr.open(_store(path), mode="r")
    if isinstance(node, zarr.Array):
        if dataset is not None:
            choose_dataset(path.name, {path.name: node.shape}, dataset)
        return _describe(path, node)
    key = (dataset or "").strip("/")
    chosen = node.get(key) if key else node
    if isinstance(chosen, zarr.Group) and (image := multiscale_of(chosen.attrs)):
        key = f"{key}/{image['datasets'][0]['path']}".strip("/")
    elif not isinstance(chosen, zarr.Array):
        if isinstance(path, Url) and path.protocol in WEB and not node.metadata.consolidated_metadata:
            raise InputError(f"{path} is a group that can't be listed: name an array in it with --dataset")
        arrays = {name: one for name, one in node.members(max_depth=None) if isinstance(one, zarr.Array)}
        key = choose_dataset(path.name, {name: arrays[name].shape for name in sorted(arrays)}, dataset)
    return _describe(path / key, zarr.open_array(_store(path / key), mode="r"))


def adopt(array: Any) -> tuple[Source, Header] | None:
    if isinstance(array, zarr.Array) and isinstance(array.store, zarr.storage.LocalStore):
        return _describe(array.store.root.absolute() / array.path, array)
    remote = isinstance(array, zarr.Array) and isinstance(array.store, zarr.storage.FsspecStore)
    if remote and (url := Url.of_folder(array.store.fs, array.store.path)):
        with fetching(url):
            return _describe(url / array.path, array)
    return None


def multiscale_of(attributes: Any) -> Any:
    """OME-Zarr's description of an image. From version 0.5 on, it is under the key "ome"."""
    return (attributes.get("ome", attributes).get("multiscales") or [None])[0]


def _describe(path: Place, array: Any) -> tuple[Source, Header]:
    shape, dtype, version = tuple(array.shape), np.dtype(array.dtype), array.metadata.zarr_format
    check_array(path.name, shape, dtype)
    check_chunk(path.name, array.chunks, dtype)
    metadata, chunks = "zarr.json" if version == 3 else ".zarray", tuple(array.chunks)
    source: Source
    if isinstance(path, Url):
        text = array.metadata.to_buffer_dict(default_buffer_prototype())[metadata].to_bytes().decode()
        objects = math.prod(map(ceil_div, shape, array.shards or chunks))
        source = RemoteZarrArray(path, shape, dtype, chunks, text, objects)
    else:
        source = ZarrArray(path, shape, dtype, chunks, metadata, stamp_of(path / metadata))
    return source, header_of(path, array)


def header_of(path: Any, array: Any) -> Header:
    shape, dtype, version = tuple(array.shape), np.dtype(array.dtype), array.metadata.zarr_format
    style = {"zarr": version, "sharded": array.shards is not None}
    attributes = array.attrs.asdict()
    header = own_header(attributes.get(OWN_KEY, {}))
    if found := _ome_level(path):
        header = replace(_ome_geometry(*found, len(shape)), affine=header.affine, style=style | {"ome": True})
    else:
        names = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS")
        header = replace(header, axes=letters_of(names or attributes.get("axes"), len(shape)), style=style)
        header = with_coordinates(header, len(shape), _coordinates(path, names or (), shape))
        header = with_voxel_size(header, len(shape), attributes)
    # Zarr's fill value is an ordinary one. Only xarray, in format 2, keeps NetCDF's `_FillValue` there.
    fill = array.metadata.fill_value if version == 2 and "_ARRAY_DIMENSIONS" in attributes else None
    marked = fill is not None and (fill != 0 or "scale_factor" in attributes)
    return with_attributes(header, attributes, dtype, [fill] if marked else [])


def _coordinates(path: Place, names: Any, shape: tuple[int, ...]) -> dict[int, Any]:
    """xarray keeps an axis' coordinates beside the array, under the axis' name."""
    if not (any(names) and path.parents) or (group := _group_at(path.parents[0])) is None:
        return {}
    found = {axis: group.get(name) for axis, name in enumerate(names[: len(shape)]) if name}
    return {axis: one for axis, one in found.items() if getattr(one, "shape", None) == (shape[axis],)}


def _group_at(path: Place) -> Any:
    """None if there is none. A store need not let its reader see what lies above an array."""
    try:
        return zarr.open_group(path if isinstance(path, zarr.storage.StorePath) else _store(path), mode="r")
    except (FileNotFoundError, PermissionError):
        return None
    except Exception as error:
        if getattr(error, "status", None) in (401, 403):
            return None
        raise


def _ome_level(path: Place) -> tuple[Any, Any] | None:
    """The image and level that an array is, according to a group above it."""
    for parent in path.parents[:2]:
        if (group := _group_at(parent)) is None:
            return None
        image = multiscale_of(group.attrs) or {}
        for level in image.get("datasets", ()):
            if parent / level["path"] == path:
                return image, level
    return None


def _ome_geometry(image: Any, level: Any, rank: int) -> Header:
    # Before version 0.4 an axis was only a name, and before 0.3 there were always these five.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in image.get("axes", "tczyx"[-rank:])]
    names = [axis["type"] if axis.get("type") in ("time", "channel") else axis["name"] for axis in axes]
    unit = next((axis.get("unit") for axis in reversed(axes) if axis.get("type") == "space"), None)
    steps = [*level.get("coordinateTransformations", ()), *image.get("coordinateTransformations", ())]
    spacing, offset = np.ones(rank), np.zeros(rank)
    for step in steps:
        scale = step.get("scale", 1)
        spacing, offset = spacing * scale, offset * scale + step.get("translation", 0)
    letters, timing = letters_of(names, rank), None
    for index, (axis, letter) in enumerate(zip(axes, letters or "", strict=False)):
        if letter == "T":
            timing = Timing.checked(spacing[index], offset[index], axis.get("unit"))
        elif unit in METRES and axis.get("unit") in METRES:  # slices are often in another unit than pixels
            spacing[index] *= (factor := METRES[axis["unit"]] / METRES[unit])
            offset[index] *= factor
    return Header(letters, lengths(spacing) if steps else None, tuple(offset.tolist()), unit, timing=timing)
