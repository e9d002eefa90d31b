"""A TIFF series whose values lie in separate strips or tiles, which are decoded one at a time."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.boxes import Box, cells, extent, share
from gpujobs.loaders.volumes.limits import ANY_RATIO, check_chunk, check_expansion, check_length
from gpujobs.loaders.volumes.source import Source, reading
from gpujobs.log.stored import check_unchanged, file_fingerprint, stamp_of


@dataclass(frozen=True)
class _Page:
    path: Path
    offsets: tuple[int, ...]
    lengths: tuple[int, ...]
    decode: Any
    tables: dict[str, Any]


class TiffPages(Source):
    """tifffile gives every page five axes: separate samples, depth, height, width and interleaved samples."""

    def __init__(self, path: Path, series: Any, index: int) -> None:
        key = series.keyframe
        self.name, self.index = path.name, index
        self.shape, self.dtype = tuple(map(int, series.shape)), np.dtype(series.dtype)
        self.page_shape, self.fill = tuple(key.shaped), key.nodata
        tile = (key.tiledepth, key.tilelength, key.tilewidth)
        strip = (1, min(key.rowsperstrip, key.imagelength), key.imagewidth)
        self.segment = (1, *(tile if key.is_tiled else strip), self.page_shape[-1])
        self.grid = [ceil_div(n, size) for n, size in zip(self.page_shape, self.segment, strict=True)]
        check_chunk(self.name, self.segment, self.dtype)

        # The series' last axes that are longer than 1 are those of a page, and the others count pages.
        inner = [axis for axis, length in enumerate(self.page_shape) if length > 1]
        longer = [axis for axis, length in enumerate(self.shape) if length > 1]
        split = len(longer) - len(inner)
        self.outer, self.inner = longer[:split], dict(zip(inner, longer[split:], strict=True))
        if any(self.page_shape[own] != self.shape[axis] for own, axis in self.inner.items()):
            raise ValueError(f"its pages of {key.shape} don't make up the shape {self.shape}")
        sizes = {axis: self.segment[own] for own, axis in self.inner.items()}
        self.chunks = tuple(sizes.get(axis, 1) for axis in range(len(self.shape)))

        self.pages = [self._describe(page) for page in series]
        self.stamps = {page.path: stamp_of(page.path) for page in self.pages}
        self._check()

    def _describe(self, page: Any) -> _Page:
        if page is None:
            raise InputError(f"{self.name} lacks some of its planes: copy it again, with all its files")
        key = page.keyframe
        tables = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
        path = Path(page.parent.filehandle.path)
        return _Page(path, page.dataoffsets, page.databytecounts, key.decode, tables)

    def _check(self) -> None:
        check_expansion(self.name, self.nbytes, sum(size for size, _ in self.stamps.values()), ANY_RATIO)
        if len(self.pages) != math.prod(self.shape[axis] for axis in self.outer):
            raise ValueError(f"its {len(self.pages)} pages don't make up the shape {self.shape}")
        for page in self.pages:
            if min(len(page.offsets), len(page.lengths)) < math.prod(self.grid):
                raise ValueError("a page lacks some of its strips")
            end = max(map(sum, zip(page.offsets, page.lengths, strict=False)))
            check_length(page.path.name, end, self.stamps[page.path][0])
        # An unknown compression should be refused now, and not in the middle of a run.
        self.read(tuple(slice(0, 1) for _ in self.shape))

    def fingerprint(self) -> str:
        return " ".join([str(self.index), *map(file_fingerprint, self.stamps)])

    def read(self, box: Box) -> np.ndarray:
        inside = tuple(box[self.inner[own]] if own in self.inner else slice(0, 1) for own in range(5))
        counts = [self.shape[axis] for axis in self.outer]
        numbers = np.arange(len(self.pages)).reshape(counts)[tuple(box[axis] for axis in self.outer)]
        values = np.full((numbers.size, *extent(inside)), self.fill, self.dtype)  # a tile may be left out
        with reading(self.name):
            for number, plane in zip(numbers.ravel(), values, strict=True):
                self._read_page(self.pages[number], inside, plane)
        return values.reshape(extent(box))

    def _read_page(self, page: _Page, box: Box, values: np.ndarray) -> None:
        check_unchanged(page.path, self.stamps[page.path])
        with open(page.path, "rb", buffering=0) as file:
            for place, cell in cells(box, self.segment):
                index = int(np.ravel_multi_index(place, self.grid))
                if (places := share(box, cell)) and page.lengths[index]:
                    data = os.pread(file.fileno(), page.lengths[index], page.offsets[index])
                    values[places[1]] = page.decode(data, index, **page.tables)[0][None][places[0]]
