"""The patches of one unit of positions, from their voxels to their rows of the result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpujobs.inference.planning.plan import FINISHED, Join, Patches, Shard
from gpujobs.inference.worker.jobs import Computed, JobContext, Work
from gpujobs.kernels.batch_runner import BatchRunner, ItemSource, check_finite, has_missing
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes.boxes import box_at, extent
from gpujobs.loaders.volumes.normalize import NormalizedVolume
from gpujobs.loaders.volumes.read_ahead import read_each

_DENSE = 2
"""Patches are cut from one box while it has at most this many times their voxels, and else read singly."""


class PointContext(JobContext):
    def load(self, volumes: list[NormalizedVolume], unit: Patches, arrays: HostArrays) -> Work:
        load = partial(PatchWork, self, unit, arrays)
        return PatchSeries(load, volumes) if self.volume.times else load(volumes[0])

    def write(self, join: Join, parts: dict[int, list[np.ndarray]]) -> None:
        for writer, rows in zip(self.writers, parts[FINISHED], strict=True):
            writer.write(join.place, rows)


class PatchWork:
    def __init__(
        self, context: JobContext, unit: Patches, arrays: HostArrays, volume: NormalizedVolume
    ) -> None:
        self._context, self._volume, self._unit, self._arrays = context, volume, unit, arrays
        self._size = size = context.layout.size
        self._box = box_at(unit.corners.min(axis=0), np.ptp(unit.corners, axis=0) + size)
        self._dense = math.prod(extent(self._box)) <= _DENSE * len(unit.corners) * math.prod(size)
        self._stored = arrays.upload(volume.read(self._box) if self._dense else self._read_singly())

    def _read_singly(self) -> np.ndarray:
        patches = np.zeros((len(self._unit.corners), self._volume.volume.channels, *self._size), np.float32)
        boxes = [box_at(corner, self._size) for corner in self._unit.corners]
        stored = read_each(self._volume.volume, self._volume.read, boxes)
        for patch, box, values in zip(patches, boxes, stored, strict=True):
            self._volume.prepare(np, values, box, patch)
        return patches

    def compute(self, runner: BatchRunner, shards: Sequence[Shard]) -> Computed:
        xp, layout, count = self._arrays.xp, self._context.layout, len(self._unit.corners)
        values, source = self._source()
        tables = [xp.empty((count, *shape), layout.sum_dtype) for _, shape in layout.heads]
        for rows, outputs in runner.run(layout.batch_spec(), source, range(count), math.prod(self._size)):
            for table, output in zip(tables, outputs, strict=True):
                table[rows[0] : rows[-1] + 1] = output

        def check() -> list[str]:
            for table in tables:
                check_finite(runner.ensemble, table, values, lambda index: self._name(index[0]))
            suspect = self._volume.volume.dtype.kind == "f" and has_missing(xp, values)
            spreads = suspect and any(has_missing(xp, source.gather([row])) for row in range(count))
            return [self._context.missing_note] if spreads else []

        return Computed([list(map(self._finished, tables, layout.whole_dtypes))], check)

    def _source(self) -> tuple[Any, ItemSource[int]]:
        xp = self._arrays.xp
        if not self._dense:
            return self._stored, ItemSource(
                lambda rows: xp.copy(self._stored[rows[0] : rows[-1] + 1], "C"), self._name
            )
        values = self._volume.prepare(xp, self._stored, self._box)
        every = self._arrays.patches(values, self._size)  # so that one indexing gathers a batch
        corners = xp.asarray((self._unit.corners - [part.start for part in self._box]).T)

        def gather(rows: Sequence[int]) -> Any:
            return xp.ascontiguousarray(every[tuple(corners[:, rows[0] : rows[-1] + 1])])

        return values, ItemSource(gather, self._name)

    def _finished(self, table: Any, whole: str | None) -> Any:
        postprocess, xp = self._context.postprocess.for_output(whole), self._arrays.xp
        if table.ndim == 1:
            return postprocess(xp, table[None])[0]
        values = postprocess(xp, table.swapaxes(0, 1))
        return values[0] if postprocess.activation == "argmax" else values.swapaxes(0, 1)

    def _name(self, row: int) -> str:
        centre = self._unit.corners[row] + np.array(self._size) // 2
        return f"the position {tuple(centre.tolist())}{self._volume.when}"


class PatchSeries:
    """The same patches at one time point after another. Each row gets an axis of time."""

    def __init__(
        self, load: Callable[[NormalizedVolume], PatchWork], volumes: list[NormalizedVolume]
    ) -> None:
        self._load, self._volumes = load, volumes  # each is read only when its turn comes

    def compute(self, runner: BatchRunner, shards: Sequence[Shard]) -> Computed:
        series, notes = [], []
        for volume in self._volumes:
            (tables,), check = self._load(volume).compute(runner, shards)
            series.append(tables)
            notes += check()  # which also waits, before the next upload can get this one's memory
        stack = runner.ensemble.arrays.xp.stack
        return Computed([[stack(tables, axis=1) for tables in zip(*series, strict=True)]], lambda: notes)
