"""One block of windows or tiles, from its voxels to its shards. The same code runs on a CPU and a GPU."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpujobs.inference.planning.axis_grid import Cut, TileAxis, round_up
from gpujobs.inference.planning.plan import FINISHED, Block
from gpujobs.inference.worker.context import GridContext
from gpujobs.inference.worker.shards import NOTHING
from gpujobs.kernels.batch_runner import BatchRunner, ItemSource, check_finite
from gpujobs.kernels.blending import Sums, window_weights
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes.boxes import Box, extent, overlap, within
from gpujobs.loaders.volumes.normalize import NormalizedVolume

Window = tuple[Cut, ...]


class BlockWork:
    def __init__(
        self, context: GridContext, volumes: Mapping[int, NormalizedVolume], unit: Block, arrays: HostArrays
    ) -> None:
        volume = volumes[unit.time]
        self._context, self._volume, self._unit, self._arrays = context, volume, unit, arrays
        self._allowed = context.allowed(unit.reach, unit.time)
        self._windows = [
            window for window in itertools.product(*unit.cuts) if self._wanted(self._used(window))
        ]
        if self._windows:
            columns = zip(*map(self._input, self._windows), strict=True)
            self._box = tuple(
                slice(min(p.start for p in parts), max(p.stop for p in parts)) for parts in columns
            )
            self._stored = arrays.upload(volume.read(self._box))
            self._mask = None if self._allowed is None else arrays.upload(self._allowed)

    def compute(self, runner: BatchRunner) -> list[tuple[str, Any]]:
        sums = self._sums(runner) if self._windows else None
        shards: list[tuple[str, Any]] = []
        for shard in self._unit.shards:
            names, part = self._context.shards.names([shard]), within(shard.box, self._unit.reach)
            if sums is None or not self._wanted(shard.box):
                values = [NOTHING] * len(names)
            elif shard.part == FINISHED:
                mask = None if self._mask is None else self._mask[part]
                values = self._context.finished(self._arrays.xp, sums[:, *part], mask)
            else:
                values = [sums[:, *part]]
            shards += zip(names, values, strict=True)
        return shards

    def _sums(self, runner: BatchRunner) -> Any:
        xp, layout, reach = self._arrays.xp, self._context.layout, self._unit.reach
        values = self._volume.prepare(xp, self._stored, self._box)
        weights = window_weights(xp, layout.size, layout.blend) if layout.blend else None
        sums = Sums(xp, layout.channels, extent(reach), weights)

        def gather(windows: Sequence[Window]) -> Any:
            return xp.stack([values[:, *within(self._input(window), self._box)] for window in windows])

        source = ItemSource(gather, self._name, self._halves)
        for size, alike in itertools.groupby(sorted(self._windows, key=self._size), self._size):
            for windows, outputs in runner.run(layout.batch_spec(), source, list(alike), math.prod(size)):
                for row, window in enumerate(windows):
                    if all(extent(used := self._used(window))):
                        output = tuple(slice(cut.start, cut.stop) for cut in window)
                        sums.add([head[row] for head in outputs], within(used, output), within(used, reach))
                del outputs  # before the next batch needs the memory
        check_finite(runner.ensemble, sums.array, values, self._name_voxel)
        return sums.array

    def _wanted(self, box: Box) -> bool:
        return self._allowed is None or bool(self._allowed[within(box, self._unit.reach)].any())

    def _used(self, window: Window) -> Box:
        return overlap(tuple(slice(cut.low, cut.high) for cut in window), self._unit.reach)

    def _input(self, window: Window) -> Box:
        pairs = zip(window, self._context.layout.crop, strict=True)
        return tuple(slice(cut.start - crop, cut.stop + crop) for cut, crop in pairs)

    def _size(self, window: Window) -> tuple[int, ...]:
        return extent(self._input(window))

    def _halves(self, window: Window) -> list[Window]:
        """A tile split along its longest axis, as long as that makes it clearly smaller."""
        place = int(np.argmax([cut.high - cut.low for cut in window]))
        axis, cut = self._context.layout.axes(self._volume.volume.shape)[place], window[place]
        if not isinstance(axis, TileAxis) or axis.fixed:
            return []
        middle = cut.low + round_up((cut.high - cut.low) // 2, axis.align)
        if not cut.low < middle < cut.high or cut.high - cut.low < max(axis.halo + axis.crop, 8):
            return []
        halves = axis.around(cut.low, middle), axis.around(middle, cut.high)
        return [(*window[:place], half, *window[place + 1 :]) for half in halves]

    def _name(self, window: Window) -> str:
        ranges = ", ".join(f"{max(part.start, 0)}:{part.stop}" for part in self._input(window))
        return f"the {self._context.layout.method[:-1]} [{ranges}]{self._volume.when}"

    def _name_voxel(self, index: tuple[int, ...]) -> str:
        voxel = tuple(part.start + offset for part, offset in zip(self._unit.reach, index[1:], strict=True))
        window = next(
            w for w in self._windows if all(c.low <= v < c.high for c, v in zip(w, voxel, strict=True))
        )
        return f"the voxel {voxel}, in {self._name(window)},"
