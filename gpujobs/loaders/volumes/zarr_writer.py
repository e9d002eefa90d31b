"""Writing Zarr in place. Writers take turns on each chunk, or shard, that their boxes share.

The partial result's folder holds the `store`, and a file `lock` with one byte range for each chunk. The lock
file also names the store's inode, which tells the new store from the old one that it is swapped with.
"""

import ctypes
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes import pyramid
from gpujobs.loaders.volumes.boxes import Box, cells, overlap, share
from gpujobs.loaders.volumes.raw import locked
from gpujobs.loaders.volumes.source import OWN_KEY
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer
from gpujobs.log.files import PARTIAL_SUFFIX, atomic, sync

_CHUNK_BYTES = 1 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_BLOSC = {"cname": "lz4", "clevel": 5}


class ZarrWriter(Writer):
    """A Zarr input passes on its format and sharding. An OME-Zarr input, or name, gives OME-Zarr."""

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        style = like.header.style
        self.version = style.get("zarr", 3)
        self.ome = not self.table and (style.get("ome", False) or out.name.lower().endswith(".ome.zarr"))
        self.is_whole = spec.whole or self.dtype.kind == "b"
        self.is_labels = spec.whole and self.dtype.kind in "ui" and not spec.channels
        self.store, self.lock = self.path / "store", self.path / "lock"
        self.chunks = self._chunks()
        self.shards = None
        if style.get("sharded") and not self.table:
            sizes = zip(self.axes, self.chunks, self.shape, strict=True)
            self.shards = tuple(size * (2 if a in self.space and size < n else 1) for a, size, n in sizes)

    def _chunks(self) -> tuple[int, ...]:
        if self.table:
            rows = _CHUNK_BYTES // max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
            return tuple(max(1, n) for n in (min(rows, self.shape[0]), *self.shape[1:]))
        side = 64 if len(self.space) == 3 else 512
        lengths = zip(self.stored_axes, self.stored_shape, strict=True)
        return tuple(min(length, side) if letter in self.space else 1 for letter, length in lengths)

    def disk_needs(self) -> list[tuple[Path, int]]:
        """As if nothing could be compressed. Space can't be reserved, but a full disk is a plain error."""
        written = sum(path.stat().st_size for path in self._files()) if self.exists() else 0
        return [(self.path.parent, max(0, self.nbytes - written))]

    def exists(self) -> bool:
        try:
            return self.lock.read_text() == str(self.store.stat().st_ino)
        except FileNotFoundError:
            return False

    def create(self) -> None:
        self.discard()
        self.path.mkdir()
        if self.ome:
            zarr.create_group(self.store, zarr_format=self.version, attributes=self._ome_attributes())
        self._create_array(self._array_path(self.store), self.stored_shape, self._options())
        with atomic(self.lock) as partial:
            partial.write_text(str(self.store.stat().st_ino))

    def _create_array(self, path: Path, shape: tuple[int, ...], options: dict[str, Any]) -> None:
        layout = {"chunks": self.chunks, "shards": self.shards, "zarr_format": self.version}
        zarr.create_array(
            path, shape=shape, dtype=self.dtype, fill_value=0, overwrite=True, **layout, **options
        )

    def _options(self) -> dict[str, Any]:
        names = list(self.stored_axes.lower()) or None
        attributes = {OWN_KEY: self.own_attribute()} if self.spacing or self.affine or self.timing else {}
        attributes = attributes | self.repeated if self.stored_axes == self.axes else {}
        if self.version == 3:
            codec = zarr.codecs.BloscCodec(**_BLOSC, shuffle="shuffle", typesize=self.dtype.itemsize)
            return {"compressors": codec, "dimension_names": names, "attributes": attributes}
        return {
            "compressors": {"id": "blosc", **_BLOSC, "shuffle": 1},
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
            "attributes": attributes | ({"_ARRAY_DIMENSIONS": names} if names else {}),
        }

    def _ome_attributes(self) -> dict[str, Any]:
        version = {} if self.version == 3 else {"version": "0.4"}
        attributes: dict[str, Any] = {"multiscales": [version | self._multiscale_attribute()]}
        if self.is_labels:
            attributes["image-label"] = version | self._label_attribute()
        return {"ome": {"version": "0.5", **attributes}} if self.version == 3 else attributes

    def _label_attribute(self) -> dict[str, Any]:
        return {}

    def _multiscale_attribute(self) -> dict[str, Any]:
        space = {"type": "space"} | ({"unit": self.unit} if self.unit else {})
        time = {"type": "time"} | ({"unit": self.timing.unit} if self.timing and self.timing.unit else {})
        kinds, (scale, translation) = (
            {"T": time, "C": {"type": "channel"}},
            map(np.array, self.for_all_axes()),
        )
        levels, shapes = [], self._level_shapes()
        for number, shape in enumerate(shapes):
            factors = 1 + np.less(shape, shapes[max(0, number - 1)])
            # A mean lies between its voxels, and a label is that of the first of them.
            translation = translation + (0 if self.is_whole else scale * (factors - 1) / 2)
            steps = [{"type": "scale", "scale": (scale := scale * factors).tolist()}]
            steps += [{"type": "translation", "translation": translation.tolist()}] * bool(translation.any())
            levels.append({"path": str(number), "coordinateTransformations": steps})
        axes = [{"name": letter.lower(), **kinds.get(letter, space)} for letter in self.axes]
        return {"axes": axes, "datasets": levels}

    def _level_shapes(self) -> list[tuple[int, ...]]:
        leading = self.shape[: -len(self.space)]
        return [
            (*leading, *shape) for shape in pyramid.level_shapes(self.shape[len(leading) :], self.spacing)
        ]

    def create_levels(self) -> list[Iterable[Box]]:
        if not self.ome:
            return []
        # A result that the first release began has the attributes of one level.
        zarr.open_group(self.store, mode="r+").attrs.put(self._ome_attributes())
        options, shapes = self._options(), self._level_shapes()[1:]
        options["attributes"] = {k: v for k, v in options["attributes"].items() if k == "_ARRAY_DIMENSIONS"}
        for level, shape in enumerate(shapes, 1):
            self._create_array(self.store / str(level), shape, options)
        size = self.shards or (*self.chunks[:-2], *(2 * side for side in self.chunks[-2:]))
        return [pyramid.boxes_of(shape, size) for shape in shapes]

    def downsample(self, level: int, box: Box) -> None:
        finer, coarser = (zarr.open_array(self.store / str(n), mode="r+") for n in (level - 1, level))
        coarser[box] = pyramid.downsampled(finer, coarser.shape, box, nearest=self.is_whole)

    def _array_path(self, store: Path) -> Path:
        return store / "0" if self.ome else store

    @cached_property
    def _array(self) -> Any:
        return zarr.open_array(self._array_path(self.store), mode="r+")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    def _locking(self, place: tuple[int, ...], count: int = 1) -> AbstractContextManager[int]:
        """zarr replaces a chunk's file in one step, so a writer that is killed leaves the old one."""
        grid = [
            ceil_div(n, size) for n, size in zip(self.stored_shape, self.shards or self.chunks, strict=True)
        ]
        return locked(self.lock, int(np.ravel_multi_index(place, grid)), count)

    def _write_box(self, box: Box, values: np.ndarray) -> None:
        # A row of chunks is one range of the lock file, and one call, whose chunks zarr handles together.
        *size, width = self.shards or self.chunks
        first, last = box[-1].start // width, (box[-1].stop - 1) // width
        for place, cell in cells(box, (*size, self.stored_shape[-1])):
            if places := share(box, cell):
                with self._locking((*place[:-1], first), last - first + 1):
                    self._array[overlap(box, cell)] = values[places[1]]

    def _write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        numbers = rows // self.chunks[0]
        for number in np.unique(numbers):
            chosen = numbers == number
            with self._locking((number, *[0] * (len(self.shape) - 1))):
                self._array.oindex[rows[chosen]] = values[chosen]

    def _files(self) -> Iterator[Path]:
        return (Path(folder, name) for folder, _, names in os.walk(self.store) for name in names)

    def sync(self) -> None:
        """Only what changed since the last call, whose start is the time of the file `synced`."""
        mark, now = self.path / "synced", self.path / "syncing"
        since = mark.stat().st_mtime_ns if mark.exists() else 0
        now.touch()
        for folder, _, names in os.walk(self.path):
            for path in [Path(folder), *(Path(folder, n) for n in names if not n.endswith(PARTIAL_SUFFIX))]:
                if path.stat().st_ctime_ns >= since:
                    sync(path)
        now.replace(mark)

    def peek(self) -> Any:
        return zarr.open_array(self._array_path(self.store), mode="r")

    def finish(self) -> None:
        if self.exists():
            for path in self._files():
                if path.suffix == PARTIAL_SUFFIX:  # zarr's own temporary file, from a writer that was killed
                    path.unlink()
            if not (self.out.exists() and _exchange(self.store, self.out)):
                if self.out.exists():
                    self.out.rename(self.path / "old")
                self.store.rename(self.out)
        self.discard()

    def open_finished(self) -> Any:
        return zarr.open_array(self._array_path(self.out), mode="r")

    def discard(self) -> None:
        self.lock.unlink(missing_ok=True)
        if self.path.exists():
            shutil.rmtree(self.path)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the file system can. NFS can't."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE) == 0)
