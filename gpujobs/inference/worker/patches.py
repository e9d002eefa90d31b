"""The patches of one unit of positions, from their voxels to their rows of the result."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpujobs.inference.planning.plan import Join, Patches
from gpujobs.inference.worker.jobs import JobContext
from gpujobs.kernels.batch_runner import BatchRunner, ItemSource, check_finite, has_missing
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes.boxes import Box, extent
from gpujobs.loaders.volumes.normalize import NormalizedVolume

_DENSE = 2
"""Patches are cut from one box while it has at most this many times their voxels, and else read singly."""


class PointContext(JobContext):
    def load(self, volumes: list[NormalizedVolume], unit: Patches, arrays: HostArrays) -> Any:
        works = (PatchWork(self, volume, unit, arrays) for volume in volumes)
        return PatchSeries(works, arrays) if self.volume.times else next(works)

    def join(self, join: Join) -> None:
        for writer, rows in zip(self.writers, self.shards.load(join.shards[0]), strict=True):
            writer.write(join.place, rows)


class PatchWork:
    def __init__(
        self, context: JobContext, volume: NormalizedVolume, unit: Patches, arrays: HostArrays
    ) -> None:
        self._context, self._volume, self._unit, self._arrays = context, volume, unit, arrays
        self._size = size = context.layout.size
        self._box = _box(unit.corners.min(axis=0), np.ptp(unit.corners, axis=0) + size)
        self._dense = math.prod(extent(self._box)) <= _DENSE * len(unit.corners) * math.prod(size)
        self._stored = arrays.upload(volume.read(self._box) if self._dense else self._read_singly())

    def _read_singly(self) -> np.ndarray:
        patches = np.zeros((len(self._unit.corners), self._volume.volume.channels, *self._size), np.float32)
        for patch, corner in zip(patches, self._unit.corners, strict=True):
            box = _box(corner, self._size)
            self._volume.prepare(np, self._volume.read(box), box, patch)
        return patches

    def compute(self, runner: BatchRunner) -> list[tuple[str, Any]]:
        xp, layout, count = self._arrays.xp, self._context.layout, len(self._unit.corners)
        values, source = self._source()
        tables = [xp.empty((count, *shape), layout.sum_dtype) for _, shape in layout.heads]
        for rows, outputs in runner.run(layout.batch_spec(), source, range(count), math.prod(self._size)):
            for table, output in zip(tables, outputs, strict=True):
                table[rows[0] : rows[-1] + 1] = output
        for table in tables:
            check_finite(runner.ensemble, table, values, lambda index: self._name(index[0]))
        suspect = self._volume.volume.dtype.kind == "f" and has_missing(xp, values)
        if suspect and any(has_missing(xp, source.gather([row])) for row in range(count)):
            runner.notes.append(self._context.missing_note)
        names = self._context.shards.names(self._unit.shards)
        return list(zip(names, map(self._finished, tables, layout.whole_dtypes), strict=True))

    def _source(self) -> tuple[Any, ItemSource[int]]:
        xp = self._arrays.xp
        if not self._dense:
            return self._stored, ItemSource(
                lambda rows: self._stored[rows[0] : rows[-1] + 1].copy(), self._name
            )
        values = self._volume.prepare(xp, self._stored, self._box)
        # Every patch of the box as a view, so that one indexing gathers a batch.
        places = [length - size + 1 for length, size in zip(values.shape[1:], self._size, strict=True)]
        shape, strides = (*places, len(values), *self._size), values.strides[1:] + values.strides
        every = xp.lib.stride_tricks.as_strided(values, shape, strides)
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

    def __init__(self, works: Iterator[PatchWork], arrays: HostArrays) -> None:
        self._works, self._arrays = works, arrays  # each is read only when its turn comes

    def compute(self, runner: BatchRunner) -> list[tuple[str, Any]]:
        series: dict[str, list[Any]] = {}
        for work in self._works:
            for name, table in work.compute(runner):
                series.setdefault(name, []).append(table)
            self._arrays.wait()  # before the next upload can get this one's memory
        return [(name, self._arrays.xp.stack(tables, axis=1)) for name, tables in series.items()]


def _box(corner: np.ndarray, size: Any) -> Box:
    return tuple(slice(int(start), int(start + length)) for start, length in zip(corner, size, strict=True))
