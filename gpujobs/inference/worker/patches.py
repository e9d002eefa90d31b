"""The patches of one unit of positions, from their voxels to their rows of the result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.inference.batching import Batcher, Feed, check_finite
from gpujobs.inference.planning.plan import Patches
from gpujobs.inference.worker.context import Task
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes.boxes import Box, extent
from gpujobs.loaders.volumes.normalize import NormalizedVolume

_DENSE = 2
"""Patches are cut from one box while it has at most this many times their voxels, and else read singly."""


class PatchWork:
    """Making one reads the voxels and sends them to the device; `compute` may run in another thread."""

    def __init__(self, task: Task, scan: NormalizedVolume, unit: Patches, backend: HostArrays) -> None:
        self._task, self._scan, self._unit, self._backend = task, scan, unit, backend
        self._size = size = task.layout.size
        self._box = _box(unit.corners.min(axis=0), np.ptp(unit.corners, axis=0) + size)
        self._dense = math.prod(extent(self._box)) <= _DENSE * len(unit.corners) * math.prod(size)
        self._stored = backend.upload(scan.read(self._box) if self._dense else self._read_singly())

    def _read_singly(self) -> np.ndarray:
        patches = np.zeros((len(self._unit.corners), self._scan.volume.channels, *self._size), np.float32)
        for patch, corner in zip(patches, self._unit.corners, strict=True):
            box = _box(corner, self._size)
            self._scan.prepare(np, self._scan.read(box), box, patch)
        return patches

    def compute(self, batcher: Batcher) -> list[tuple[str, Any]]:
        """The name and the values of each shard."""
        xp, layout, count = self._backend.xp, self._task.layout, len(self._unit.corners)
        values, feed = self._feed()
        tables = [xp.empty((count, *shape), np.float32) for _, shape in layout.heads]
        for rows, outputs in batcher.run(layout, feed, range(count), math.prod(self._size)):
            for table, output in zip(tables, outputs, strict=True):
                table[rows[0] : rows[-1] + 1] = output
        for table in tables:
            check_finite(batcher.network, table, values, lambda index: self._name(index[0]))
        names = self._task.shards.names(self._unit.shards)
        return [(name, self._finished(table)) for name, table in zip(names, tables, strict=True)]

    def _feed(self) -> tuple[Any, Feed[int]]:
        xp = self._backend.xp
        if not self._dense:
            return self._stored, Feed(lambda rows: self._stored[rows[0] : rows[-1] + 1].copy(), self._name)
        values = self._scan.prepare(xp, self._stored, self._box)
        # Every patch of the box as a view, so that one indexing gathers a batch.
        places = [length - size + 1 for length, size in zip(values.shape[1:], self._size, strict=True)]
        shape, strides = (*places, len(values), *self._size), values.strides[1:] + values.strides
        every = xp.lib.stride_tricks.as_strided(values, shape, strides)
        corners = xp.asarray((self._unit.corners - [part.start for part in self._box]).T)

        def gather(rows: Sequence[int]) -> Any:
            return xp.ascontiguousarray(every[tuple(corners[:, rows[0] : rows[-1] + 1])])

        return values, Feed(gather, self._name)

    def _finished(self, table: Any) -> Any:
        finish, xp = self._task.finish, self._backend.xp
        if table.ndim == 1:
            return finish(xp, table[None])[0]
        values = finish(xp, table.swapaxes(0, 1))
        return values[0] if finish.activation == "argmax" else values.swapaxes(0, 1)

    def _name(self, row: int) -> str:
        centre = self._unit.corners[row] + np.array(self._size) // 2
        return f"the position {tuple(centre.tolist())}{self._scan.when}"


class PatchSeries:
    """The same patches at one time point after another. Each row gets an axis of time."""

    def __init__(
        self, task: Task, scans: Sequence[NormalizedVolume], unit: Patches, backend: HostArrays
    ) -> None:
        self._works, self._backend = (PatchWork(task, scan, unit, backend) for scan in scans), backend

    def compute(self, batcher: Batcher) -> list[tuple[str, Any]]:
        series: dict[str, list[Any]] = {}
        for work in self._works:
            for name, table in work.compute(batcher):
                series.setdefault(name, []).append(table)
            self._backend.wait()  # before the next upload can get this one's memory
        return [(name, self._backend.xp.stack(tables, axis=1)) for name, tables in series.items()]


def _box(corner: np.ndarray, size: Any) -> Box:
    return tuple(slice(int(start), int(start + length)) for start, length in zip(corner, size, strict=True))
