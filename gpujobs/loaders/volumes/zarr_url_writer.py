"""Writing Zarr to object storage, which can neither lock an object nor rename one.

    a box is written --> pieces, in a hidden folder --> chunks, under the result's name --> its metadata

A piece is the part of one box that lies in one cell of whole chunks. So no two writers share an object, and
an older result stays whole until all values are in the store. No reader opens the chunks before the metadata.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.storage import FsspecStore, MemoryStore, StorePath

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.boxes import Box, cut_up, extent, whole, within
from gpujobs.loaders.volumes.formats import ZARR
from gpujobs.loaders.volumes.lazy import LazyArray
from gpujobs.loaders.volumes.store_results import UNFINISHED, Claim, clear_result, publish
from gpujobs.loaders.volumes.urls import Url, storing, together
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec
from gpujobs.loaders.volumes.zarr_layout import ZarrLayout
from gpujobs.loaders.volumes.zarr_remote import MOST_LISTED, RemoteZarrArray

_CELL_BYTES = 16 << 20
_BEGUN = "begun"
"""The oldest object among the pieces, and so the first that a rule of expiry removes."""
_CODEC = numcodecs.Blosc("lz4", 5)


class _EmptiedStore(FsspecStore):
    async def delete(self, key: str) -> None:
        """zarr would take a request for each chunk of zeros."""


class UrlWriter(ZarrLayout):
    def __init__(
        self, url: Url, spec: ResultSpec, like: Volume, token: str, claim: Claim, *, dense: bool
    ) -> None:
        super().__init__(Path(url.name), spec, like, token)
        self.url, self._claim, self._pieces = url, claim, claim.folder / token / url.name
        self.paths, self._dense = [], dense
        self._cell, self._metadata = self._cell_shape(), self._documents()

    def _cell_shape(self) -> list[int]:
        """Its sides are doubled in turn. Stored pieces depend on it."""
        cell = list(self.shards or self.chunks)
        while short := [axis for axis, length in enumerate(self.shape) if cell[axis] < length]:
            for axis in reversed(short):
                if 2 * math.prod(cell) * self.dtype.itemsize > _CELL_BYTES:
                    return cell
                cell[axis] *= 2
        return cell

    def _documents(self) -> dict[str, bytes]:
        place = StorePath(MemoryStore(documents := dict[str, Any]()))
        self._create_first_level(place)
        self._create_other_levels(place)
        return {key: document.to_bytes() for key, document in documents.items()}

    def _level(self, level: int, kind: type[FsspecStore] = _EmptiedStore, read_only: bool = False) -> Any:
        key = f"{level}/" * self.ome
        place = StorePath(kind(self.url.file_system(), read_only, self.url.path), key)
        attributes = json.loads(self._metadata.get(f"{key}.zattrs", b"{}"))
        return zarr.Array.from_dict(place, {"attributes": attributes} | json.loads(self._array_metadata(key)))

    def _array_metadata(self, key: str) -> str:
        return self._metadata[key + ("zarr.json" if self.version == 3 else ".zarray")].decode()

    def _count_objects(self) -> int:
        return math.prod(map(ceil_div, self.shape, self.shards or self.chunks))

    def _write_box(self, box: Box, values: np.ndarray) -> None:
        pieces = {}
        for part in cut_up(box, self._cell) if values.size else ():
            name = f"{self._folder(part)}/" + "_".join(f"{each.start}-{each.stop}" for each in part)
            pieces[name] = _CODEC.encode(np.ascontiguousarray(values[within(part, box)], self.dtype))
        with storing(self.url):
            self._pieces.write_each(pieces)

    def _folder(self, part: Box) -> str:
        return ".".join(str(each.start // size) for each, size in zip(part, self._cell, strict=True))

    def _write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        raise NotImplementedError("a table is written to a disk, and uploaded")

    def boxes_to_assemble(self) -> Iterable[Box]:
        return cut_up(whole(self.shape), self._cell)

    def count_pieces(self) -> int:
        with storing(self.url):
            return len(self._pieces.listing())

    def make_room(self, *, begun: bool) -> bool:
        if begun and self.can_finish():
            return True
        with storing(self.url):
            self._check_pieces()
            clear_result(self.url)
        return False

    def can_finish(self) -> bool:
        with storing(self.url):
            return self.exists() and bool(self.url.having([UNFINISHED]))

    def assemble(self, box: Box) -> None:
        folder = self._pieces / self._folder(box)
        with storing(self.url):
            names = sorted(folder.listing())
            values, missing = np.zeros(extent(box), self.dtype), math.prod(extent(box))
            for name, piece in zip(names, folder.read_each(names), strict=True):
                part = tuple(slice(*map(int, ends.split("-"))) for ends in name.split("_"))
                decoded = np.frombuffer(_CODEC.decode(piece), self.dtype)
                values[within(part, box)] = decoded.reshape(extent(part))
                missing -= decoded.size
            self._check_pieces()
            if self._dense and missing > 0:
                raise InputError(
                    f"part of the work in {folder} was removed; start over with --fresh (fresh=True)"
                )
            array = self._level(0).async_array
            objects = cut_up(box, self.shards or self.chunks)
            together(lambda part: array.setitem(part, values[within(part, box)]), objects)

    def _check_pieces(self) -> None:
        """One that is missing would read as zeros."""
        self._claim.check()
        if not self.exists():
            raise InputError(f"the unfinished work in {self._claim.folder} was removed; run again")

    def downsample(self, level: int, box: Box) -> None:
        with storing(self.url):
            self._claim.check()
            super().downsample(level, box)

    def disk_needs(self) -> list[tuple[Path, int]]:
        return []

    def exists(self) -> bool:
        with storing(self.url):
            return (self._pieces / _BEGUN).read() is not None

    def create(self) -> None:
        with storing(self.url):
            (self._pieces / _BEGUN).write(b"")

    def sync(self) -> None:
        """A store answers once it has an object for good."""

    def peek(self) -> Any:
        key = "0/" * self.ome
        metadata, objects = self._array_metadata(key), self._count_objects()
        source = RemoteZarrArray(self.url / key, self.shape, self.dtype, self.chunks, metadata, objects)
        return LazyArray(source, self.stored_axes, self.axes)

    def finish(self) -> None:
        with storing(self.url):
            if self.can_finish():
                self._claim.check()
                publish(self.url, self._metadata)
            elif self.stamp() is None:
                raise InputError(f"{self.url} was removed before it was finished; run again")
            self.discard()

    def stamp(self) -> list[Any] | None:
        with storing(self.url):
            markers = self.url.having(ZARR.markers)
            return (self.url / min(markers)).version() if markers else None

    def contents(self) -> list[str]:
        with storing(self.url):
            return [self.url.stamp()] if self._count_objects() <= MOST_LISTED else []

    def open_finished(self) -> Any:
        return self._level(0, FsspecStore, read_only=True)

    def discard(self) -> None:
        self._pieces.remove_each([_BEGUN])
        self._pieces.clear()
