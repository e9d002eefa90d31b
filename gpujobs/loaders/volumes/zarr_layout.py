"""What a Zarr result looks like, wherever it is written: its chunks, its metadata and its levels."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from gpujobs.loaders.volumes import pyramid
from gpujobs.loaders.volumes.boxes import Box, cut_up, whole
from gpujobs.loaders.volumes.source import OWN_KEY
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import ResultSpec, Writer

_CHUNK_BYTES = 1 << 20
_BLOSC = {"cname": "lz4", "clevel": 5}


class ZarrLayout(Writer):
    """A Zarr input passes on its format and sharding. An OME-Zarr input, or name, gives OME-Zarr."""

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        style = like.header.style
        self.version = style.get("zarr", 3)
        self.ome = not self.table and (style.get("ome", False) or out.name.lower().endswith(".ome.zarr"))
        self.is_whole = spec.whole or self.dtype.kind == "b"
        self.is_labels = spec.whole and self.dtype.kind in "ui" and not spec.channels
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

    def _create_first_level(self, store: Any) -> None:
        if self.ome:
            zarr.create_group(store, zarr_format=self.version, attributes=self._ome_attributes())
        self._create_array(self._array_path(store), self.stored_shape, self._options())

    def _create_other_levels(self, store: Any) -> None:
        options = self._options()
        options["attributes"] = {k: v for k, v in options["attributes"].items() if k == "_ARRAY_DIMENSIONS"}
        for level, shape in enumerate(self._level_shapes()[1:] if self.ome else (), 1):
            self._create_array(store / str(level), shape, options)

    def _create_array(self, path: Any, shape: tuple[int, ...], options: dict[str, Any]) -> None:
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
        size = self.shards or (*self.chunks[:-2], *(2 * side for side in self.chunks[-2:]))
        return [cut_up(whole(shape), size) for shape in self._level_shapes()[1:]] if self.ome else []

    def downsample(self, level: int, box: Box) -> None:
        finer, coarser = self._level(level - 1), self._level(level)
        coarser[box] = pyramid.downsampled(finer, coarser.shape, box, nearest=self.is_whole)

    @abstractmethod
    def _level(self, level: int) -> Any:
        """An array of the unfinished result, open for writing."""

    def _array_path(self, store: Any) -> Any:
        return store / "0" if self.ome else store
