"""Windows or tiles: from a block's voxels to its shards, and from a join's sums to the results."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.planning.axis_grid import Cut, TileAxis, WindowAxis, round_up
from gpujobs.inference.planning.layout import GridLayout
from gpujobs.inference.planning.plan import FINISHED, Block, Join, Shard
from gpujobs.inference.worker.inspect_grid import ASK_FOR_WINDOWS
from gpujobs.inference.worker.jobs import Computed, JobContext
from gpujobs.inference.worker.probing import agree, spread_of
from gpujobs.inference.worker.seams import SeamError, pieces_to_check
from gpujobs.kernels.batch_runner import BatchRunner, ItemSource, call, check_finite, has_missing
from gpujobs.kernels.blending import Sums, window_weights
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, extent, overlap, within
from gpujobs.loaders.volumes.normalize import NormalizedVolume

Window = tuple[Cut, ...]


@dataclass(frozen=True)
class GridContext(JobContext):
    layout: GridLayout
    mask: Volume | None
    region: Box

    def load(self, volumes: list[NormalizedVolume], unit: Block, arrays: HostArrays) -> "BlockWork":
        return BlockWork(self, volumes[0], unit, arrays)

    def write(self, join: Join, parts: dict[int, list[np.ndarray]]) -> None:
        place = cast(Box, join.place)
        boxes = join.seams | {shard.part: shard.box for shard in join.shards if shard.part == FINISHED}
        allowed = self.allowed(place, join.time) if parts else None
        for head, writer in enumerate(self.writers if parts else ()):
            values = _assembled(place, [(boxes[part], heads[head]) for part, heads in parts.items()])
            values = values if allowed is None else np.where(allowed, values, values.dtype.type(0))
            if values.dtype != writer.dtype and (values.astype(writer.dtype) != values).any():
                raise InputError(f"{writer.out.name} can't hold the model's large numbers; write .npy, say")
            writer.write(within(place, self.region), values, join.time)

    def allowed(self, box: Box, time: int) -> np.ndarray | None:
        """Where the mask is set. None without a mask."""
        if self.mask is None:
            return None
        values = self.mask.read(box, time if (self.mask.times or 1) > 1 else 0)
        inside = values != 0
        if values.dtype.kind == "f":  # resampling tools fill with NaN
            inside &= ~np.isnan(values)
        return inside.any(axis=0)

    def finished(self, xp: Any, sums: Any) -> list[Any]:
        weight = sums[-1] if self.layout.blend else None
        values, first = [], 0
        for (_, (channels,)), whole in zip(self.layout.heads, self.layout.whole_dtypes, strict=True):
            postprocess = self.postprocess.for_output(whole)
            values.append(postprocess(xp, sums[first : first + channels], None if whole else weight))
            first += channels
        return values


class BlockWork:
    def __init__(
        self, context: GridContext, volume: NormalizedVolume, unit: Block, arrays: HostArrays
    ) -> None:
        self._context, self._volume, self._unit, self._arrays = context, volume, unit, arrays
        self._allowed = context.allowed(unit.reach, unit.times[0])
        every = itertools.product(*unit.cuts)
        self._windows = [window for window in every if self._wanted(self._used(window))]
        if self._windows:
            columns = zip(*map(self._input, self._windows), strict=True)
            self._box = tuple(
                slice(min(p.start for p in parts), max(p.stop for p in parts)) for parts in columns
            )
            self._stored = arrays.upload(volume.read(self._box))

    def compute(self, runner: BatchRunner, shards: Sequence[Shard]) -> Computed:
        if not self._windows:
            return Computed([[] for _ in shards], list)
        xp, layout, shape = self._arrays.xp, self._context.layout, self._volume.volume.shape
        values = self._volume.prepare(xp, self._stored, self._box)
        sums = self._sums(runner, values, shards)
        tiles = self._windows if layout.checked else ()
        pieces = [piece for tile in tiles for piece in pieces_to_check(layout, shape, tile)]
        alone = [self._alone(runner, piece, values) for piece in pieces]

        def arrays(shard: Shard) -> list[Any]:
            part = sums[:, *within(shard.box, self._unit.reach)]
            return self._context.finished(xp, part) if shard.part == FINISHED else [part]

        def check() -> list[str]:
            check_finite(runner.ensemble, sums, values, self._name_voxel)
            is_whole = len(shards) == len(self._unit.shards)  # or else it has been looked at before
            notes = [self._context.missing_note] if is_whole and self._spreads_missing(values, sums) else []
            for piece, output in zip(pieces, alone, strict=True):
                if output is not None and not has_missing(xp, values[:, *self._input_within(piece)]):
                    notes += self._check_seam(
                        runner, sums[:, *within(self._used(piece), self._unit.reach)], output
                    )
            return notes

        return Computed([arrays(shard) if self._wanted(shard.box) else [] for shard in shards], check)

    def _gather(self, values: Any, windows: Sequence[Window]) -> Any:
        return self._arrays.xp.stack([values[:, *self._input_within(window)] for window in windows])

    def _sums(self, runner: BatchRunner, values: Any, shards: Sequence[Shard]) -> Any:
        xp, layout, reach = self._arrays.xp, self._context.layout, self._unit.reach
        weights = window_weights(xp, layout.size, layout.blend) if layout.blend else None
        sums = Sums(xp, layout.channels, extent(reach), weights, layout.sum_dtype, layout.threads)
        whole = [bool(dtype) for dtype in layout.whole_dtypes]

        def needed(window: Window) -> bool:
            return any(all(extent(overlap(self._used(window), shard.box))) for shard in shards)

        source = ItemSource(partial(self._gather, values), self._name, self._halves, needed)
        for size, alike in itertools.groupby(sorted(self._windows, key=self._size), self._size):
            for windows, outputs in runner.run(layout.batch_spec(), source, list(alike), math.prod(size)):
                for row, window in enumerate(windows):
                    if all(extent(used := self._used(window))):
                        output = tuple(slice(cut.start, cut.stop) for cut in window)
                        parts = within(used, output), within(used, reach), self._own(window, used)
                        sums.add([head[row] for head in outputs], whole, *parts)
                del outputs  # before the next batch needs the memory
        return sums.array

    def _own(self, window: Window, used: Box) -> Box:
        """Within `used`, the voxels that take their whole numbers from this window."""
        layout = self._context.layout
        if not (layout.whole and layout.blend):
            return ()
        axes = cast(list[WindowAxis], layout.axes(self._volume.volume.shape))
        nearest = overlap(tuple(axis.nearest(cut) for axis, cut in zip(axes, window, strict=True)), used)
        return within(nearest, used) if all(extent(nearest)) else (slice(0),)

    def _spreads_missing(self, values: Any, sums: Any) -> bool:
        """Missing values are harmless only where the result has NaN at just their voxels."""
        xp, reach = self._arrays.xp, self._unit.reach
        if self._volume.volume.dtype.kind != "f" or not has_missing(xp, values):
            return False
        if self._context.postprocess.dtype(2).kind != "f" or overlap(reach, self._box) != reach:
            return True
        missing = ~xp.isfinite(values[:, *within(reach, self._box)]).all(axis=0)
        return bool((missing != ~xp.isfinite(sums).all(axis=0)).any())

    def _alone(self, runner: BatchRunner, piece: Window, values: Any) -> Any:
        """The model's outputs for a piece of a tile, where they are used."""
        if not all(extent(used := self._used(piece))):
            return None
        try:
            outputs = call(runner.ensemble, self._gather(values, [piece]), self._context.layout.sliced)
        except Exception:  # a model may refuse so small an input
            return None
        taken = within(used, tuple(slice(cut.start, cut.stop) for cut in piece))
        return self._arrays.xp.concatenate([value[0, :, *taken] for value in outputs.values()])

    def _check_seam(self, runner: BatchRunner, tiled: Any, alone: Any) -> list[str]:
        layout, (tiled, alone) = self._context.layout, map(self._arrays.download, (tiled, alone))
        if agree(tiled, alone, 5 * runner.ensemble.tolerance * max(layout.spread or 0, spread_of(tiled))):
            return []
        halo = max(map(sum, zip(layout.halo, layout.crop, strict=True)))
        problem = f"tiles with the halo {halo} disagree at a seam of {self._volume.volume.name}"
        if layout.spread is not None:
            raise SeamError(
                f"{problem}: the model looks further than probing showed. Give a larger --halo, or a "
                f"--tile as large as the volume, or {ASK_FOR_WINDOWS}"
            )
        return [f"{problem}, so the result differs from one pass; leave out the halo to have it found"]

    def _wanted(self, box: Box) -> bool:
        return self._allowed is None or bool(self._allowed[within(box, self._unit.reach)].any())

    def _used(self, window: Window) -> Box:
        return overlap(tuple(slice(cut.low, cut.high) for cut in window), self._unit.reach)

    def _input(self, window: Window) -> Box:
        pairs = zip(window, self._context.layout.crop, strict=True)
        return tuple(slice(cut.start - crop, cut.stop + crop) for cut, crop in pairs)

    def _input_within(self, window: Window) -> Box:
        return within(self._input(window), self._box)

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


def _assembled(place: Box, parts: list[tuple[Box, np.ndarray]]) -> np.ndarray:
    """One write rather than one for each seam, since a chunked format rewrites every chunk it touches."""
    box, first = parts[0]
    if box == place:
        return first
    values = np.zeros((len(first), *extent(place)), first.dtype)
    for box, part in parts:
        values[:, *within(box, place)] = part
    return values
