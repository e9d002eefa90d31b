"""TIFF: plain stacks, ImageJ hyperstacks and OME-TIFF. Results are contiguous, to be filled in place."""

import json
import logging
import math
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, blocks
from gpujobs.loaders.volumes.geotiff import moved_tags
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.raw import RawArray, reserve
from gpujobs.loaders.volumes.source import OWN_KEY, OWN_VERSION, Header, Source
from gpujobs.loaders.volumes.tiff_geometry import (
    Calibration,
    imagej_metadata,
    ome_metadata,
    own_record,
    position_tags,
    read_geometry,
)
from gpujobs.loaders.volumes.tiff_pages import TiffPages
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import Directionless, FileWriter, ResultSpec

_IMAGEJ_TYPES = {"uint8", "uint16", "float32"}
_OME_TYPES = _IMAGEJ_TYPES | {"int8", "int16", "int32", "uint32", "float64"}
_PAGE_HEADER_BYTES = 512
_SIGNS_OF_DAMAGE = ("page offset", "corrupted", "missing", "failed to re", "first page")
_NO_DATA = 42113
"""GDAL's tag for the value that marks a missing one."""


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with _faults_raised(), _open(path, dataset) as file:
        index = _choose_series(path.name, file.series, dataset)
        series = file.series[index]
        shape, axes = tuple(series.shape), series.axes
        check_array(path.name, shape, np.dtype(series.dtype))
        source: Source
        if series.dataoffset is not None and not series.is_multifile:
            dtype = series.dtype.newbyteorder(file.byteorder)
            holder = Path(series.keyframe.parent.filehandle.path)
            source = RawArray.checked(holder, series.dataoffset, shape, dtype)
        else:
            source = TiffPages(path, series, index)
        header = read_geometry(file, index, _letters(axes, shape))
        marks = {"_FillValue": series.keyframe.tags.valueof(_NO_DATA)}
        return source, with_attributes(header, marks, source.dtype)


def _open(path: Path, dataset: str | None) -> Any:
    """A stack that was saved with one call for each page has as many series, and is one volume."""
    file = tifffile.TiffFile(path)
    try:
        if dataset is not None or not file.is_shaped or len(file.series) == 1:
            return file
        if len({(s.shape, s.dtype) for s in file.series}) > 1 or len(file.series[0]) > 1:
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return tifffile.TiffFile(path, is_shaped=False)


@contextmanager
def _faults_raised() -> Iterator[None]:
    """Of a file that is cut short, tifffile logs a line and returns the pages that are left."""
    faults, thread = [], threading.get_ident()

    def catch(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        text = record.getMessage().rpartition("> ")[2]
        if any(sign in text for sign in _SIGNS_OF_DAMAGE):
            faults.append(text)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(catch)
    try:
        yield
    finally:
        logger.removeFilter(catch)
        if faults:
            raise ValueError(faults[0])


def _choose_series(name: str, series: list[Any], dataset: str | None) -> int:
    """The first, if the others are smaller, as thumbnails and labels are."""
    if dataset is None and all(other.size < series[0].size for other in series[1:]):
        return 0
    for index, one in enumerate(series):
        if dataset is not None and str(dataset) in (str(index), one.name):
            return index
    listed = ", ".join(f"{index} {one.shape}" for index, one in enumerate(series[:8]))
    problem = f"holds {len(series)} images" if dataset is None else f"has no image {dataset!r}"
    raise InputError(f"{name} {problem}: choose with --dataset from {listed}")


def _letters(axes: str, shape: tuple[int, ...]) -> str:
    """S is channels. I and Q, which tifffile gives to axes without a name, are depth and then channels."""
    letters = list(axes)
    for unnamed, meaning in (("S", "C"), ("IQ", "Z"), ("IQ", "C")):
        places = [i for i, letter in enumerate(letters) if letter in unnamed]
        if places and meaning not in letters:
            letters[max(places, key=lambda i: (shape[i] > 1, i))] = meaning
    return "".join(letters)


class TiffWriter(Directionless, FileWriter):
    """An ImageJ input gives an ImageJ result, any other OME-TIFF. What they can't hold is a plain stack."""

    holds_tables = False

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        named_ome = ".ome." in out.name.lower()
        if self.dtype.kind == "b" or (named_ome and self.dtype.name not in _OME_TYPES):
            raise InputError(f"{out.name} can't hold {self.dtype}: choose another dtype, or write .npy")
        # TIFF always calls its last two axes Y and X, so a scan that is named X, Y, Z is stored transposed.
        space = self.ordered("ZYX")
        self.letters = dict(zip(space, "ZYX"[-len(space) :], strict=True))
        self.stored_axes = self.axes[: -len(space)] + space
        self.transposed = space != self.space
        pages = math.prod(self.stored_shape[:-2])
        self.big = self.nbytes + pages * _PAGE_HEADER_BYTES > 2**32 - 2**25
        self.big |= out.suffix.lower() == ".btf"
        suits_imagej = self.dtype.name in _IMAGEJ_TYPES and not self.big
        style, named = like.header.style, dict(zip(like.header.axes or "", like.axes, strict=False))
        same_plane = (named.get("Y"), named.get("X")) == tuple(space[-2:])
        self.resolution = like.header.resolution if same_plane else None
        corner = [self.corner[self.space.index(letter)] for letter in space[-2:]]
        self.map_tags = moved_tags(style.get("geotiff", {}), *corner) if same_plane else []
        # Readers of the other two kinds drop axes of length 1, and those of maps read one page.
        if not named_ome and (1 in self.shape or self.dtype.name not in _OME_TYPES or self.map_tags):
            self.kind = "plain"
        elif like.header.style.get("tiff") == "imagej" and suits_imagej and not named_ome:
            self.kind = "imagej"
            order = ("T", *space[:-2], "C", *space[-2:])
            self.stored_axes = "".join(letter for letter in order if letter in self.axes)
        else:
            self.kind = "ome"

    def lost_geometry(self) -> str | None:
        return None if self.map_tags else super().lost_geometry()

    def _lay_out(self, path: Path) -> None:
        axes = "".join(self.letters.get(a, a) for a in self.stored_axes)
        sizes, origin = (
            {name: v[self.space.index(a)] for a, name in self.letters.items() if v}
            for v in (self.spacing, self.offset)
        )
        calibration, resolution, unit = Calibration(sizes, origin, self.unit, self.timing), None, "none"
        if self.kind == "ome":
            if self.resolution:  # whose tags say nothing of depth
                calibration = replace(calibration, sizes={a: n for a, n in sizes.items() if a != "Z"})
            metadata = ome_metadata(calibration, axes, self.stored_shape)
            # tifffile would draw a random one, and equal results should be equal files.
            metadata["UUID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, repr((self.shape, self.dtype.name, sizes))))
        else:
            in_tags = self.resolution or self.map_tags
            metadata, resolution = imagej_metadata(
                Calibration(timing=self.timing) if in_tags else calibration
            )
        if self.resolution:
            resolution, unit = self.resolution[:2], self.resolution[2]
        tags = self.map_tags or (position_tags(origin, unit) if self.resolution else [])
        bands = self.map_tags and self.kind == "plain" and axes.endswith("CYX") and self.stored_shape[-3] > 1
        kind = {"bigtiff": self.big, "imagej": self.kind == "imagej", "ome": self.kind == "ome"}
        with tifffile.TiffWriter(path, **kind) as writer:
            writer.write(
                shape=self.stored_shape,
                dtype=self.dtype,
                photometric="minisblack",
                planarconfig="separate" if bands else None,
                metadata={"axes": axes, **metadata},
                extratags=tags,
                resolution=resolution,
                resolutionunit=unit,
                software=self._own_record(),
            )

    def _own_record(self) -> str | None:
        """For the tag Software, which a program that edits the image replaces: it can't go stale."""
        if not (self.affine or self.transposed):
            return None
        affine = self.affine and self.world_frame("".join(self.letters)).ravel().tolist()
        return f"{OWN_KEY} {json.dumps({'version': OWN_VERSION, 'affine': affine})}"

    def _locate(self, path: Path) -> RawArray:
        # Reading the first page alone, and not the series, keeps this quick for a deep stack.
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            raw = RawArray(path, page.dataoffsets[0], self.stored_shape, page.dtype)
            if self.transposed and not own_record(page.tags):
                order = tuple(map(self.axes.index, self.stored_axes))
                return _Untransposed(**vars(raw), order=order)
            return raw

    def finish(self) -> None:
        self.packed = self.path.exists() and isinstance(self._raw, _Untransposed)
        super().finish()
        self.packed = False

    def _pack(self, destination: Path) -> None:
        self._lay_out(destination)
        reserve(destination)
        final = self._locate(destination)
        for box in blocks(final.shape, self.dtype.itemsize):
            final.write(box, self._raw.map()[box])


@dataclass(frozen=True)
class _Untransposed(RawArray):
    """A result that the first release began, in the input's axis order, seen in the order of today's."""

    order: tuple[int, ...] = ()
    """The file's axis for each of ours."""

    def _in_file(self) -> RawArray:
        shape = tuple(self.shape[axis] for axis in np.argsort(self.order))
        return RawArray(self.path, self.offset, shape, self.dtype)

    def map(self, mode: Any = "r") -> np.ndarray:
        return self._in_file().map(mode).transpose(self.order)

    def write(self, box: Box, values: np.ndarray) -> None:
        back = np.argsort(self.order)
        self._in_file().write(tuple(box[axis] for axis in back), values.transpose(back))
