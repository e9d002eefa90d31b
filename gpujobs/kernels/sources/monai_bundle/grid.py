"""The grid that MONAI's readers, `Orientation`, `Spacing` and `CropForeground` make of a scan."""

import itertools
import math
import weakref
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.sources.monai_bundle.frame import as_read, note_disagreement
from gpujobs.loaders.volumes.boxes import Box, extent, whole, within
from gpujobs.loaders.volumes.geometry import Geometry, ModelGrid, spacing_of
from gpujobs.loaders.volumes.intensity import Step
from gpujobs.loaders.volumes.orientation import Turn, orientation_of
from gpujobs.loaders.volumes.resampling import Interpolation, Resampler, pieces
from gpujobs.loaders.volumes.volume import Volume

_AS_READ = "XYZ"
"""MONAI's readers give this order, whatever the file's."""
_SAME = 1e-3
"""MONAI leaves voxel sizes alone that differ by less."""
_MOST_SHEAR = 0.05
"""In voxels, over the whole scan. Less is taken for the header's rounding."""
_SLAB_BYTES = 128 << 20
"""A compressed scan is inflated from its start for each slab."""
_FOUND: "weakref.WeakKeyDictionary[Volume, dict[BundleGeometry, Box]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class GridSample(Interpolation):
    """As PyTorch's `grid_sample`. `step` and `shift` hold for the grids before mirroring and cropping."""

    full: tuple[int, int] = (0, 0)
    """`length` and `count` before cropping."""
    skipped: tuple[int, int] = (0, 0)
    """What cropping took from the start of each."""
    mirrored: bool = False
    """The axis was flipped after it was resampled."""
    zeros: bool = False
    """Beyond the scan lie zeros, and not its first and last voxels."""

    @property
    def is_identity(self) -> bool:
        return super().is_identity and self.full == (self.length, self.count)

    def positions(self, indices: Any) -> Any:
        (length, count), indices = self.full, indices + self.skipped[1]
        indices = count - 1 - indices if self.mirrored else indices
        positions = self.step * indices + (self.shift + self.step / 2)
        if (length, self.step) != (count, 1):
            positions = _as_rounded(positions, indices, length, count, self.step)
        positions = positions if self.order else np.rint(positions)
        positions = positions if self.zeros else np.clip(positions, 0, length - 1)
        return (length - 1 - positions if self.mirrored else positions) - self.skipped[0]

    def __call__(self, xp: Any, values: Any, axis: int, have: slice, part: slice) -> Any:
        result = super().__call__(xp, values, axis, have, part)
        positions = self.positions(np.arange(part.start, part.stop))
        inside = np.clip(np.minimum(positions + 1, self.length - positions), 0, 1)
        if inside.min() < 1:
            result *= xp.asarray(inside.reshape(-1, *[1] * (values.ndim - axis - 1)), xp.result_type(result))
        return result

    def cropped(self, source: slice, target: slice) -> Self:
        length, count = extent((source, target))
        return replace(self, length=length, count=count, skipped=(source.start, target.start))


def _as_rounded(positions: Any, indices: Any, length: int, count: int, step: float) -> Any:
    """The positions after their way through coordinates from -1 to 1.

    Where voxel sizes are 1 to 2, every other voxel lies midway between two, and only this rounding chooses.
    """
    start, gain, offset = positions - step * indices, 2 / length * step, 1 / length - 1
    unit, spacing = 1 / (2 / count), np.longdouble(2 / max(count - 1, 1))
    line = np.where(indices < count // 2, spacing * indices - 1, 1 - spacing * (count - 1 - indices))
    centre = np.longdouble(gain * ((1 - 1 / count) * unit)) + (2 / length * start + offset)
    coordinates = line.astype(float) * (count - 1) / count * (gain * unit) + centre.astype(float)
    return ((coordinates + 1) * length - 1) / 2


@dataclass(frozen=True)
class Foreground:
    """The box around the voxels that are above `level` in any of `channels`."""

    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] | None = None
    """The steps that lead to it, before and after resampling. None if it is cut out before that."""
    level: float = 0.0
    channels: tuple[int, ...] | None = None
    margin: int = 0

    def box(self, volume: Volume, turn: Turn, resampler: Resampler) -> Box:
        """On the grid of `resampler`."""
        if not set(self.channels or ()) <= set(range(-volume.channels, volume.channels)):
            raise InputError(f"the model crops by the channels {self.channels}, which {volume.name} lacks")
        turned, everything = turn.view(volume), whole(resampler.shape)
        seen = [np.zeros(length, bool) for length in resampler.shape]
        axis, finer = turn.order.index(volume.depth_axis), math.prod(max(1, a.step) for a in resampler.axes)
        scan_bytes = math.prod(volume.shape) * volume.channels * volume.dtype.itemsize
        depth = max(1, len(seen[axis]) * _SLAB_BYTES // scan_bytes)
        for time, start in itertools.product(range(volume.times or 1), range(0, len(seen[axis]), depth)):
            part = slice(start, min(start + depth, len(seen[axis])))
            slab = (*everything[:axis], part, *everything[axis + 1 :])
            stored = turned.read(have := resampler.needs(slab), time)[
                list(self.channels or ()) or slice(None)
            ]
            for piece in pieces(slab, 4 * len(stored) * finer):
                needed = resampler.needs(piece)
                values = _stepped(self.before, stored[:, *within(needed, have)].astype(np.float32))
                chosen = _stepped(self.after or (), resampler(np, values, needed, piece)) > self.level
                for each, (line, place) in enumerate(zip(seen, piece, strict=True), 1):
                    line[place] |= chosen.any(axis=tuple(set(range(chosen.ndim)) - {each}))
        if not seen[0].any():
            raise InputError(f"{volume.name} has no foreground for the model's CropForegroundd to keep")
        ends = ((np.flatnonzero(line)[[0, -1]].tolist(), len(line)) for line in seen)
        return tuple(slice(max(0, a - self.margin), min(n, b + 1 + self.margin)) for (a, b), n in ends)


def _stepped(steps: tuple[Step, ...], values: np.ndarray) -> np.ndarray:
    for step in steps:
        values = step.apply(np, values, None, None)
    return values


@dataclass(frozen=True)
class BundleGeometry(Geometry):
    """Resampling keeps the first voxel's centre, and gives exactly the voxel size that is wanted."""

    limits: tuple[tuple[float, ...], tuple[float, ...]] = ((), ())
    """For each axis, the least and the most of the voxel sizes that are left as they are."""
    orders: tuple[int, int] = (1, 1)
    """Forward and back."""
    zeros: bool = False
    turned_last: bool = False
    """`Spacing` comes before `Orientation`, and so counts the file's own axes."""
    foreground: Foreground | None = None

    def fitted(self, volume: Volume) -> Self:
        if self.orientation or self.spacing:
            note_disagreement(volume)
        return super().fitted(volume)

    def turn(self, volume: Volume) -> Turn:
        turn = (
            super().turn(as_read(volume))
            if self.orientation and orientation_of(volume)
            else Turn.by_names(volume, _AS_READ)
        )
        if (depth := self.depth_axis) is None or len(volume.shape) < 3:
            return turn
        return replace(turn, letters=f"{'YX'[:depth]}Z{'YX'[depth:]}")

    def bounds(self, volume: Volume) -> Box:
        if not self.foreground or self.foreground.after is not None:
            return whole(volume.shape)
        return self.foreground.box(volume, Turn.none(volume), Resampler.none(volume.shape))

    def grid(self, volume: Volume, bounds: Box | None = None, sliced: int | None = None) -> ModelGrid:
        bounds = bounds or whole(volume.shape)
        turn = replace(self.turn(volume), bounds=bounds)
        first = replace(Turn.by_names(volume, _AS_READ), bounds=bounds) if self.turned_last else turn
        axes = self._axes(first.view(as_read(volume)))
        places = [first.order.index(axis) for axis in turn.order]
        forward, back = (
            [
                replace(axes[place][way], mirrored=flipped != first.flipped[place])
                for place, flipped in zip(places, turn.flipped, strict=True)
            ]
            for way in (0, 1)
        )
        if self.foreground and self.foreground.after is not None:
            if self not in (found := _FOUND.setdefault(volume, {})):
                found[self] = self.foreground.box(volume, turn, Resampler(tuple(forward)))
            for axis, (own, kept) in enumerate(zip(whole(turn.shape), found[self], strict=True)):
                forward[axis], back[axis] = forward[axis].cropped(own, kept), back[axis].cropped(kept, own)
        return ModelGrid(turn, Resampler(tuple(forward)), Resampler(tuple(back)))

    def _axes(self, volume: Volume) -> list[tuple[GridSample, GridSample]]:
        """Forward and back, for each axis."""
        rank, axes = len(volume.shape), []
        counts, steps, starts = volume.shape, np.ones(rank), np.zeros(rank)
        if self.spacing and (own := spacing_of(volume)):
            counts, steps, starts = self._resampled(volume, own)
        for length, count, step, start in zip(volume.shape, counts, steps, starts, strict=True):
            ways = (length, count, step, start), (count, length, 1 / step, -start / step)
            forward, back = (
                GridSample(n, m, float(by), float(at - by / 2), order, (n, m), zeros=self.zeros)
                for (n, m, by, at), order in zip(ways, self.orders, strict=True)
            )
            axes.append((forward, back))
        return axes

    def _resampled(self, volume: Volume, own: tuple[float, ...]) -> tuple[tuple[int, ...], Any, Any]:
        """The new shape, and the distance between its voxels and the place of the first, in the scan's.

        The arithmetic keeps MONAI's order, since its last bit decides a length that ends in a half.
        """
        rank, lengths = len(own), np.array(volume.shape)
        axes = np.asarray(volume.affine)[:3, :3] if orientation_of(volume) else np.diag(own)
        sizes = np.sqrt((axes * axes).sum(axis=0))
        upright = np.linalg.cholesky(axes.T @ axes).T
        new_axes = axes @ np.linalg.inv(upright) @ np.diag(self._wanted(volume, sizes))
        to_new = np.linalg.solve(new_axes, axes)
        reach = to_new * (lengths - 1)
        if abs(reach - np.diag(np.diag(reach))).max() > _MOST_SHEAR:
            raise InputError(
                f"the axes of {volume.name} aren't at right angles, as from a tilted gantry, and the model's "
                "Spacingd would straighten them, which isn't supported; resample it to a straight grid first"
            )
        counts = np.rint(abs(reach).sum(axis=1) + 1).astype(int)
        steps = np.diag(np.linalg.solve(axes, new_axes))
        # Rounding in an oblique header can leave no corner that is the lowest along every axis.
        # MONAI then lines up the grids' middles instead.
        has_corner = np.minimum(reach, 0).sum(axis=1).min() >= -1e-8
        starts = np.zeros(rank) if has_corner else (lengths - steps * counts) / 2
        if (counts == lengths).all() and abs(steps - 1).max() <= _SAME:
            return volume.shape, np.ones(rank), np.zeros(rank)
        return tuple(counts.tolist()), steps, starts

    def _wanted(self, volume: Volume, sizes: np.ndarray) -> list[float]:
        wanted, given = [], self.spacing or ()
        for axis, size in enumerate(sizes.tolist()):
            target = given[min(axis, len(given) - 1)]
            least, most = (limit[axis] if axis < len(limit) else target for limit in self.limits)
            kept = target <= 0 or min(least, target) - _SAME <= size <= max(most, target) + _SAME
            wanted.append(size if kept else target)
        return Geometry(spacing=tuple(wanted)).wanted_spacing(volume, tuple(sizes), None)
