"""HDF5. A contiguous dataset is mapped, and a chunked one is read through h5py."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.axes import letters_of
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.coordinates import with_coordinates, with_voxel_size
from gpujobs.loaders.volumes.limits import DIRECT_CHUNK_BYTES, check_array, check_chunk
from gpujobs.loaders.volumes.missing import NETCDF_FILL, with_attributes
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import (
    OWN_KEY,
    Header,
    Source,
    choose_dataset,
    lengths,
    own_header,
    reading,
)
from gpujobs.loaders.volumes.units import METRES
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec
from gpujobs.log.stored import Stamp, check_unchanged, file_fingerprint, stamp_of

# What Fiji's and ilastik's readers take for the spacing of the spatial axes.
_SPACING = "element_size_um"
_SCALE_ATTRIBUTES = ("units", "calendar", "axis", "standard_name", "long_name", "scale_factor", "add_offset")


@dataclass(frozen=True)
class Hdf5Array(Source):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None = field()
    stamp: Stamp
    parts: tuple[Path, ...]
    """The other files of a virtual or external dataset."""

    @property
    def direct(self) -> bool:
        return math.prod(self.chunks or ()) * self.dtype.itemsize <= DIRECT_CHUNK_BYTES

    def read(self, box: Box) -> np.ndarray:
        # A handle that stayed open in a warm worker would lock the file's owner out of it.
        check_unchanged(self.path, self.stamp)
        with reading(self.path.name), h5py.File(self.path, "r") as file:
            return file[self.key][box]

    def fingerprint(self) -> str:
        return " ".join([self.key, *map(file_fingerprint, (self.path, *self.parts))])


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    try:
        file = h5py.File(path, "r")
    except BlockingIOError:
        raise InputError(f"{path.name} is open for writing in another program: close it there") from None
    with file:
        if dataset is not None and isinstance(file.get(dataset), h5py.Dataset):
            return _describe(file[dataset])
        keys: list[str] = []
        file.visit(keys.append)
        shapes = {key: node.shape or () for key in keys if isinstance(node := file[key], h5py.Dataset)}
        return _describe(file[choose_dataset(path.name, shapes, dataset)])


def adopt(array: Any) -> tuple[Source, Header] | None:
    """A file that is open for writing is locked, and its times say nothing about this dataset."""
    if isinstance(array, h5py.Dataset) and array.file.mode == "r" and path_of(array):
        return _describe(array)
    return None


def path_of(array: Any) -> Path | None:
    """None if its file has no path, or that now leads elsewhere, as after a change of directory."""
    file, path = array.file, Path(array.file.filename).absolute()
    with suppress(OSError):
        if file.driver == "sec2" and os.path.samestat(os.fstat(file.id.get_vfd_handle()), path.stat()):
            return path
    return None


def _describe(array: Any) -> tuple[Source, Header]:
    path, shape = Path(array.file.filename).absolute(), array.shape or ()
    dtype = np.dtype(array.dtype.str)
    check_array(path.name, shape, array.dtype)
    check_chunk(path.name, array.chunks or (), dtype)
    source: Source
    offset = array.id.get_offset() if array.id.get_storage_size() else None
    if offset is not None and array.id.get_type() == h5py.h5t.py_create(array.dtype, logical=True):
        source = RawArray.checked(path, offset, shape, dtype)
    else:
        source = Hdf5Array(path, array.name, shape, dtype, array.chunks, stamp_of(path), _parts(array, path))
        _check_filters(array, path)
    return source, header_of(array)


def header_of(array: Any) -> Header:
    shape, dtype = array.shape, np.dtype(array.dtype.str)
    axes = next(filter(None, (letters_of(names, len(shape)) for names in _axis_names(array))), None)
    own = own_header(json.loads(array.attrs.get(OWN_KEY, "{}")))
    header = replace(own, axes=axes, style={"hdf5": array.name})
    if spacing := _spacing(array, axes or "CZYX"[-len(shape) :]):
        header = replace(header, spacing=spacing, unit="micrometer")
    header = with_voxel_size(with_coordinates(header, len(shape), _scales(array)), len(shape), array.attrs)
    has_fill = array.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    unwritten = dtype.kind == "f" and has_fill and float(array.fillvalue) == NETCDF_FILL
    return with_attributes(header, array.attrs, dtype, [NETCDF_FILL] if unwritten else [])


def _axis_names(array: Any) -> Iterator[Any]:
    """HDF5 has no one place for them: a string or a list, ilastik's tags, or the dimensions' labels."""
    with suppress(KeyError, TypeError, ValueError):
        yield np.asarray(array.attrs["axes"]).astype(str).tolist()
    with suppress(KeyError, TypeError, ValueError):
        yield [axis["key"] for axis in json.loads(array.attrs["axistags"])["axes"]]
    yield [axis.label for axis in array.dims]


def _scales(array: Any) -> dict[int, Any]:
    """Each axis' first dimension scale. NetCDF makes an empty one for an axis without coordinates."""
    found = {}
    with suppress(KeyError, OSError, RuntimeError):  # copying a dataset to another file breaks its references
        found = {axis: dim[0] for axis, dim in enumerate(array.dims) if len(dim)}
    return {a: s for a, s in found.items() if s.shape == (array.shape[a],) and s.id.get_storage_size()}


def _parts(array: Any, path: Path) -> tuple[Path, ...]:
    """HDF5 reads zeros, and says nothing, where a virtual dataset's file is missing."""
    names = [part.file_name for part in array.virtual_sources()] if array.is_virtual else []
    names += [part[0] for part in array.external or ()]
    parts = tuple(sorted({path.parent / name for name in names if name != "."}))
    for part in parts:
        if not part.exists():
            raise InputError(f"{path.name} takes its values from {part}, which doesn't exist")
    return parts


def _check_filters(array: Any, path: Path) -> None:
    pipeline = array.id.get_create_plist()
    for index in range(pipeline.get_nfilters()):
        if not h5py.h5z.filter_avail(code := pipeline.get_filter(index)[0]):
            raise InputError(
                f"{path.name} is compressed with HDF5 filter {code}, which isn't installed: "
                "set HDF5_PLUGIN_PATH to its folder, or save the file with gzip"
            )


def _spacing(array: Any, axes: str) -> tuple[float, ...] | None:
    sizes = lengths(np.ravel(array.attrs.get(_SPACING, ())))
    space = [letter for letter in "ZYX" if letter in axes]
    if not sizes or len(sizes) < len(space) or len(axes) != array.ndim:
        return None
    by_letter = dict(zip(space, sizes[-len(space) :], strict=True))
    return tuple(by_letter.get(letter, 1.0) for letter in axes)


class Hdf5Writer(FileWriter):
    """One contiguous dataset, whose bytes workers write themselves: the library allows one writer."""

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.key = like.header.style.get("hdf5", "data")
        self.scales_from = (
            like.path if {"hdf5", "coordinates"} <= like.header.style.keys() and not self.table else None
        )
        starts = dict(zip(self.space, spec.origin, strict=False))
        self.input_axes = {
            i: (a, starts.get(a, 0)) for i, a in enumerate(like.axes) if a in self.axes and a != "C"
        }
        if self.spacing and self.unit in METRES:
            factor, self.unit = METRES[self.unit] / METRES["micrometer"], "micrometer"
            self.spacing, self.offset = (tuple(n * factor for n in v) for v in (self.spacing, self.offset))

    def _lay_out(self, path: Path) -> None:
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        with h5py.File(path, "w", locking=False, alignment_threshold=1, alignment_interval=64) as file:
            array = file.create_dataset(self.key, self.shape, self.dtype, dcpl=layout, track_times=False)
            if not self.table:
                array.attrs.update(self.repeated, axes=self.axes)
            if self.spacing and self.unit in METRES:
                sizes = [self.spacing[self.space.index(letter)] for letter in "ZYX" if letter in self.space]
                array.attrs[_SPACING] = sizes
            if (
                any(self.offset or ())
                or self.affine
                or self.timing
                or (self.spacing and self.unit not in METRES)
            ):
                array.attrs[OWN_KEY] = json.dumps(self.own_attribute())
            if self.scales_from:
                with h5py.File(self.scales_from, "r") as source:
                    self._copy_scales(_scales(source[self.key]), array)

    def _copy_scales(self, scales: dict[int, Any], array: Any) -> None:
        for index in sorted(scales.keys() & self.input_axes.keys()):
            scale, (letter, start) = scales[index], self.input_axes[index]
            axis = self.axes.index(letter)
            name = scale.name if scale.name not in array.file else f"{scale.name}_{letter.lower()}"
            copy = array.file.create_dataset(
                name, data=scale[start : start + self.shape[axis]], track_times=False
            )
            copy.attrs.update({key: scale.attrs[key] for key in _SCALE_ATTRIBUTES if key in scale.attrs})
            copy.make_scale(name.rpartition("/")[2])
            array.dims[axis].attach_scale(copy)

    def lost_geometry(self) -> str | None:
        return None if self.scales_from else super().lost_geometry()

    def _locate(self, path: Path) -> RawArray:
        with open(path, "rb") as stream, h5py.File(stream, "r") as file:
            array = file[self.key]
            return RawArray(path, array.id.get_offset() or 0, array.shape, array.dtype)
