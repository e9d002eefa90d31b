"""Windows or tiles: from a block's voxels to its shards, and from a join's sums to the results."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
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
from gpujobs.inference.worker.object_ids import ASK_FOR_INSTANCES, NUMBERED_ANEW, look_like_ids
from gpujobs.inference.worker.probing import agree, spread_of
from gpujobs.inference.worker.seams import SeamError, pieces_to_check
from gpujobs.kernels.batch_runner import BatchRunner, ItemSource, call, check_finite, has_missing
from gpujobs.kernels.blending import Sums, window_weights
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, extent, overlap, whole, within
from gpujobs.loaders.volumes.normalize import NormalizedVolume

Window = tuple[Cut, ...]


@dataclass(frozen=True)
class GridContext(JobContext):
    layout: GridLayout
    mask: Volume | None
    """Turned like the volume."""
    region: Box
    """The result's, in the volume's own indices."""

    @property
    def turned_region(self) -> Box:
        return overlap(self.grid.turn.turned_box(self.region), whole(self.volume.shape))

    def load(self, volumes: list[NormalizedVolume], unit: Block, arrays: HostArrays) -> "BlockWork":
        return BlockWork(self, volumes[0], unit, arrays)

    def joined(self, xp: Any, join: Join, totals: dict[int, list[Any]]) -> dict[int, list[Any]]:
        return {part: each if part == FINISHED else self.finished(xp, *each) for part, each in totals.items()}

    def write(self, join: Join, parts: dict[int, list[np.ndarray]]) -> None:
        place = cast(Box, join.place)
        if parts and all(extent(self.turned_region)):
            heads = (assembled(np, place, join, parts, head) for head in range(len(self.writers)))
            self._store(place, heads, join.time)

    def _store(self, box: Box, heads: Iterable[np.ndarray], time: int) -> None:
        allowed, turn = self.allowed(box, time), self.grid.turn
        for writer, values in zip(self.writers, heads, strict=True):
            values = values if allowed is None else np.where(allowed, values, values.dtype.type(0))
            if values.dtype != writer.dtype and (values.astype(writer.dtype) != values).any():
                raise InputError(f"{writer.out.name} can't hold the model's large numbers; write .npy, say")
            writer.write(within(turn.own_box(box), self.region), turn.undo(values), time)

    def allowed(self, box: Box, time: int) -> np.ndarray | None:
        """Where the mask is set in a box of the turned volume. None without a mask."""
        if self.mask is None:
            return None
        if not all(extent(box)):
            return np.zeros(extent(box), bool)
        values = self.mask.read(box, time if (self.mask.times or 1) > 1 else 0)
        inside = values != 0
        if values.dtype.kind == "f":  # resampling tools fill with NaN
            inside &= ~np.isnan(values)
        return inside.any(axis=0)

    def finished(self, xp: Any, sums: Any) -> list[Any]:
        """Each output's values, from sums to which no other block adds."""
        heads = self._heads(sums)
        return [self.postprocess.for_output(dtype)(xp, scores, weight) for scores, weight, dtype in heads]

    def _heads(self, sums: Any) -> Iterator[tuple[Any, Any, str | None]]:
        """Each output's sums, their weight if they are blended, and its dtype if it has whole numbers."""
        first = 0
        for (_, (channels,)), dtype in zip(self.layout.heads, self.layout.whole_dtypes, strict=True):
            yield sums[first : first + channels], sums[-1] if self.layout.blend and not dtype else None, dtype
            first += channels


class BlockWork:
    def __init__(
        self, context: GridContext, volume: NormalizedVolume, unit: Block, arrays: HostArrays
    ) -> None:
        self._context, self._volume, self._unit, self._arrays = context, volume, unit, arrays
        self._touched = context.grid.back.touching(unit.reach)
        self._allowed = context.allowed(self._touched, unit.times[0])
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
        xp, layout, shape = self._arrays.xp, self._context.layout, self._volume.shape
        values = self._volume.prepare(xp, self._stored, self._box)
        sums, samples = self._sums(runner, values, shards)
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
            if any(look_like_ids(self._arrays.download(sample)) for sample in samples):
                notes.append(NUMBERED_ANEW)
            for piece, output in zip(pieces, alone, strict=True):
                if output is not None and not has_missing(xp, values[:, *self._input_within(piece)]):
                    notes += self._check_seam(
                        runner, sums[:, *within(self._used(piece), self._unit.reach)], output
                    )
            return notes

        return Computed([arrays(shard) if self._wanted(shard.box) else [] for shard in shards], check)

    def _gather(self, values: Any, windows: Sequence[Window]) -> Any:
        return self._arrays.xp.stack([values[:, *self._input_within(window)] for window in windows])

    def _sums(self, runner: BatchRunner, values: Any, shards: Sequence[Shard]) -> tuple[Any, list[Any]]:
        """With one window's outputs of those that may be object ids."""
        xp, layout, reach = self._arrays.xp, self._context.layout, self._unit.reach
        weights = window_weights(xp, layout.size, layout.blend) if layout.blend else None
        sums = Sums(xp, layout.channels, extent(reach), weights, layout.sum_dtype, layout.threads)
        are_whole = [bool(dtype) for dtype in layout.whole_dtypes]
        samples: list[Any] = []

        def needed(window: Window) -> bool:
            return any(all(extent(overlap(self._used(window), shard.box))) for shard in shards)

        source = ItemSource(partial(self._gather, values), self._name, self._halves, needed)
        for size, alike in itertools.groupby(sorted(self._windows, key=self._size), self._size):
            for windows, outputs in runner.run(layout.batch_spec(), source, list(alike), math.prod(size)):
                for row, window in enumerate(windows):
                    if all(extent(used := self._used(window))):
                        output = tuple(slice(cut.start, cut.stop) for cut in window)
                        parts = within(used, output), within(used, reach), self._own(window, used)
                        sums.add([head[row] for head in outputs], are_whole, *parts)
                samples = samples or [xp.copy(outputs[head][0, 0], "C") for head in self._may_be_ids()]
                del outputs  # before the next batch needs the memory
        return sums.array, samples

    def _may_be_ids(self) -> list[int]:
        """The outputs with one channel of whole numbers. Tiles need no such look: their seams are checked."""
        layout = self._context.layout
        if not (layout.blend and np.greater(self._volume.shape, layout.size).any()):
            return []
        return [n for n, dtype in enumerate(layout.whole_dtypes) if dtype and layout.heads[n][1] == (1,)]

    def _own(self, window: Window, used: Box) -> Box:
        """Within `used`, the voxels that take their whole numbers from this window."""
        layout = self._context.layout
        if not (layout.whole and layout.blend):
            return ()
        axes = cast(list[WindowAxis], layout.axes(self._volume.shape))
        nearest = overlap(tuple(axis.nearest(cut) for axis, cut in zip(axes, window, strict=True)), used)
        return within(nearest, used) if all(extent(nearest)) else (slice(0),)

    def _spreads_missing(self, values: Any, sums: Any) -> bool:
        """Missing values are harmless only where the result has NaN at just their voxels."""
        xp, reach = self._arrays.xp, self._unit.reach
        if self._volume.volume.dtype.kind != "f" or not has_missing(xp, values):
            return False
        resampled = not self._context.grid.back.is_identity
        if resampled or self._context.postprocess.dtype(2).kind != "f" or overlap(reach, self._box) != reach:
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
        advice = f", or {ASK_FOR_INSTANCES}" if (tiled == tiled.round()).all() else ""
        if layout.spread is not None:
            raise SeamError(
                f"{problem}: the model looks further than probing showed. Give a larger --halo, or a "
                f"--tile as large as the volume, or {ASK_FOR_WINDOWS}{advice}"
            )
        return [
            f"{problem}, so the result differs from one pass; leave out the halo to have it found{advice}"
        ]

    def _wanted(self, box: Box) -> bool:
        back = self._context.grid.back
        return self._allowed is None or bool(self._allowed[within(back.touching(box), self._touched)].any())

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
        axis, cut = self._context.layout.axes(self._volume.shape)[place], window[place]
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


def assembled(xp: Any, place: Box, join: Join, parts: dict[int, list[Any]], head: int) -> Any:
    """One output over all of `place`. A chunked format rewrites every chunk that a write touches."""
    boxes = join.seams | {shard.part: shard.box for shard in join.shards if shard.part == FINISHED}
    part, first = next((part, heads[head]) for part, heads in parts.items())
    if boxes[part] == place:
        return first
    values = xp.zeros((len(first), *extent(place)), xp.result_type(first))
    for part, heads in parts.items():
        values[:, *within(boxes[part], place)] = heads[head]
    return values
