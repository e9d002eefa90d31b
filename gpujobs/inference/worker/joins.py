"""The joins whose home is this worker, while their shards come in."""

import math
import mmap
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.plan import FINISHED, Join, Shard
from gpujobs.kernels.batch_runner import BatchRunner
from gpujobs.kernels.blending import add_to
from gpujobs.loaders.volumes.boxes import extent, within
from gpujobs.scheduler.shared_memory import HUGE_PAGE


class OpenJoin:
    """Adds each seam's shards in unit order, whichever was computed first. One that is early has to wait."""

    def __init__(self, join: Join, runner: BatchRunner, *, spilled: bool) -> None:
        self.join, self._runner, self._arrays = join, runner, runner.ensemble.arrays
        self._spilled = spilled
        """Its arrays are on the host, where the same additions give the same bits."""
        self._missing = {part: deque[Shard]() for part in (FINISHED, *join.seams)}
        for shard in join.shards:
            self._missing[shard.part].append(shard)
        self._early: dict[tuple[int, int], Any] = {}
        self._totals: dict[int, list[Any]] = {}

    @property
    def is_whole(self) -> bool:
        return not any(self._missing.values())

    def add(self, shard: Shard, arrays: list[Any]) -> None:
        """`arrays` are on the device, and may be views of a block. There are none outside the mask."""
        missing = self._missing[shard.part]
        if shard.part == FINISHED:
            missing.clear()
            self._totals[FINISHED] = arrays if self.is_whole else [self._kept(each) for each in arrays]
        elif shard.source != missing[0].source:
            self._early[shard.part, shard.source] = self._kept(arrays[0]) if arrays else None
        else:
            self._add(missing.popleft(), arrays[0] if arrays else None)
            while missing and (key := (shard.part, missing[0].source)) in self._early:
                self._add(missing.popleft(), self._early.pop(key))

    def totals(self) -> dict[int, list[Any]]:
        """By part, on the device: the finished values, and each seam's sums."""
        return {part: [*map(self._arrays.adopt, arrays)] for part, arrays in self._totals.items() if arrays}

    def spill(self) -> None:
        self._spilled = True
        for part, arrays in self._totals.items():
            self._totals[part] = [*map(self._copy, arrays)]
        for key, values in self._early.items():
            self._early[key] = None if values is None else self._copy(values)

    def _add(self, shard: Shard, values: Any) -> None:
        seam = self.join.seams[shard.part]
        if values is None:
            return
        if shard.part not in self._totals:
            if shard.box == seam:
                self._totals[shard.part] = [self._kept(values)]
                return
            shape, dtype = (len(values), *extent(seam)), self._arrays.xp.result_type(values)
            self._totals[shard.part] = [self._runner.retrying(lambda: self._zeros(shape, dtype))]
        (total,) = self._totals[shard.part]
        values = self._on_host(values) if self._spilled else values
        add_to(total[:, *within(shard.box, seam)], values, threads=self._runner.ensemble.threads)

    def _kept(self, values: Any) -> Any:
        """A copy, since a view would hold on to its whole block."""
        return self._runner.retrying(lambda: self._copy(values))

    def _copy(self, values: Any) -> Any:
        if self._arrays.is_gpu and not self._spilled:
            return self._arrays.xp.copy(values, "C")
        copy = self._zeros(values.shape, self._arrays.xp.result_type(values))
        copy[...] = self._on_host(values)
        return copy

    def _on_host(self, values: Any) -> np.ndarray:
        """Channel by channel, since downloading a view takes a copy's memory on the device."""
        return values if isinstance(values, np.ndarray) else np.stack([*map(self._arrays.download, values)])

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        if self._arrays.is_gpu and not self._spilled:
            return self._arrays.xp.zeros(shape, dtype)
        if (nbytes := math.prod(shape) * dtype.itemsize) < HUGE_PAGE:
            return np.zeros(shape, dtype)
        # On the heap, which a worker never gives back, sums that wait would leave gaps too small for a block.
        memory = mmap.mmap(-1, round_up(nbytes, HUGE_PAGE), mmap.MAP_PRIVATE)
        with suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray(shape, dtype, memory)
