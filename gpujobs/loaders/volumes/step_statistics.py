"""Gathering the statistics of a normalisation's steps, in jobs that any process may run."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gpujobs.loaders.volumes.boxes import Box, extent, moved, whole
from gpujobs.loaders.volumes.intensity import ByPercentiles, Over, Step, ZScore
from gpujobs.loaders.volumes.moments import Moments, box_groups
from gpujobs.loaders.volumes.percentiles import Search, percentiles_of
from gpujobs.loaders.volumes.read_ahead import read_each
from gpujobs.loaders.volumes.resampling import pieces
from gpujobs.loaders.volumes.step_scaling import StepScaling

if TYPE_CHECKING:
    from gpujobs.loaders.volumes.normalize import NormalizedVolume

InOrder = Callable[[Callable[..., Any], Iterable[tuple[Any, ...]]], Iterable[Any]]
"""Runs jobs and gives their results, as `itertools.starmap` does."""
AT_ONCE = 1 << 22
"""The most values of whole slices that a job holds. A larger slice is gone through as a volume is."""


@dataclass(frozen=True)
class _Group:
    """A step, and the channels that share its statistics."""

    step: Step
    channels: tuple[int, ...]


@dataclass(frozen=True)
class _Values:
    """A volume as the earlier steps leave it."""

    volume: "NormalizedVolume"
    scaling: StepScaling
    resampled: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.volume.shape if self.resampled else self.volume.volume.shape

    @property
    def per_voxel(self) -> float:
        """The values that are read for a voxel."""
        return self.volume.volume.channels * (self.volume.finer if self.resampled else 1)

    def masked(self, box: Box, groups: list[_Group]) -> Iterator[list[tuple[np.ndarray, Any]]]:
        """For each group, its channels' values with the mask of those that count, or None for all."""
        volume, scaling = self.volume, self.scaling
        if self.resampled:
            read = replace(volume, scaling=scaling).values(box)
        else:
            read = volume.volume.read(box, volume.time)
        for group in groups:
            pairs = []
            for channel in group.channels:
                values = read[channel]
                if not (self.resampled or (group.step.measured or Over()).stored):
                    values = scaling.changed(np, values, channel, box)
                mask = scaling.counted(np, group.step, values, box, resampled=self.resampled)
                if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
                    mask = finite if mask is None else finite & mask
                pairs.append((values, mask))
            yield pairs


def _flat(pairs: list[tuple[np.ndarray, Any]], where: Any = ...) -> np.ndarray:
    parts = [values[where].ravel() if mask is None else values[where][mask[where]] for values, mask in pairs]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def fitted(
    volume: "NormalizedVolume",
    scaling: StepScaling,
    in_order: InOrder = itertools.starmap,
    keep: Callable[[np.ndarray], Any] = np.asarray,
) -> StepScaling:
    """`scaling` with its tables, as `keep` gives them back. Steps in the same place share their passes."""
    tables: dict[tuple[int, int], Any] = {}
    for earlier, steps, resampled in _rounds(scaling):
        source = _Values(volume, replace(earlier, tables=dict(tables), padding="zeros"), resampled)
        groups = _groups(steps)
        for axis in dict.fromkeys(scaling.axis_of(group.step) for group in groups):
            chosen = [group for group in groups if scaling.axis_of(group.step) == axis]
            if axis is None:
                rows = [_of_region(source, chosen, whole(source.shape), in_order)]
            else:
                jobs = ((source, chosen, axis, slab) for slab in _slabs(source, axis))
                rows = [row for part in in_order(_of_slices, jobs) for row in part]
            for group, table in zip(chosen, np.array(rows, float).swapaxes(0, 1), strict=True):
                kept = keep(table)
                tables |= {(n, len(earlier.before[n]) + len(earlier.after[n])): kept for n in group.channels}
    return replace(scaling, tables=tables)


def _rounds(scaling: StepScaling) -> Iterator[tuple[StepScaling, dict[int, Step], bool]]:
    """The steps so far, each channel's next, and whether that is measured on the model's grid."""
    for place in range(max(map(len, scaling.before))):
        before = tuple(steps[:place] for steps in scaling.before)
        earlier = replace(scaling, before=before, after=((),) * len(before))
        yield earlier, {n: steps[place] for n, steps in enumerate(scaling.before) if steps[place:]}, False
    for place in range(max(map(len, scaling.after))):
        earlier = replace(scaling, after=tuple(steps[:place] for steps in scaling.after))
        yield earlier, {n: steps[place] for n, steps in enumerate(scaling.after) if steps[place:]}, place > 0


def _groups(steps: dict[int, Step]) -> list[_Group]:
    groups = (
        _Group(step, tuple(n for n in steps if steps[n] == step) if step.measured.joint else (channel,))
        for channel, step in steps.items()
        if step.measured
    )
    return list(dict.fromkeys(groups))


def _of_region(source: _Values, groups: list[_Group], region: Box, in_order: InOrder) -> list[Any]:
    """Each group's two statistics. Moments take one pass, and percentiles one for every 16 bits."""
    found: dict[_Group, Any] = {}
    waiting = {
        group: Search((step.lower, step.upper), stepwise=step.STEPWISE)
        if isinstance(step := group.step, ByPercentiles)
        else None
        for group in groups
    }
    while waiting:
        jobs = (
            (source, waiting, [moved(box, region) for box in each]) for each in box_groups(extent(region))
        )
        totals, unfinished = _summed(in_order(_summaries, jobs)), {}
        for (group, search), total in zip(waiting.items(), totals, strict=True):
            if search is None:
                found[group] = _of_moments(group.step, total)
            elif (search := search.narrowed(total)).found:
                found[group] = search.found
            else:
                unfinished[group] = search
        waiting = dict(unfinished)
    return [found[group] for group in groups]


def _summaries(source: _Values, searches: dict[_Group, Search | None], boxes: list[Box]) -> list[Any]:
    summarise = [search.count if search else Moments.of for search in searches.values()]

    def of_piece(piece: Box) -> list[Any]:
        masked = source.masked(piece, list(searches))
        return [each(_flat(pairs)) for each, pairs in zip(summarise, masked, strict=True)]

    parts = (piece for box in boxes for piece in pieces(box, 8 * source.per_voxel))
    return _summed(read_each(source.volume.volume, of_piece, parts))


def _summed(rows: Iterable[list[Any]]) -> list[Any]:
    totals: list[Any] = []
    for row in rows:
        totals = [total + part for total, part in zip(totals, row, strict=True)] if totals else row
    return totals


def _slabs(source: _Values, axis: int) -> Iterator[Box]:
    shape = source.shape
    count = max(1, int(AT_ONCE / (math.prod(shape) / shape[axis] * source.per_voxel)))
    for start in range(0, shape[axis], count):
        yield (*whole(shape[:axis]), slice(start, min(start + count, shape[axis])), *whole(shape[axis + 1 :]))


def _of_slices(source: _Values, groups: list[_Group], axis: int, slab: Box) -> list[Any]:
    """For each slice, each group's two statistics."""
    if extent(slab)[axis] == 1 and math.prod(extent(slab)) * source.per_voxel > AT_ONCE:
        return [_of_region(source, groups, slab, itertools.starmap)]
    places = [(*[slice(None)] * axis, index) for index in range(extent(slab)[axis])]
    columns = [
        [_of_values(group.step, _flat(pairs, place)) for place in places]
        for group, pairs in zip(groups, source.masked(slab, groups), strict=True)
    ]
    return list(zip(*columns, strict=True))


def _of_values(step: Step, values: np.ndarray) -> tuple[float, ...]:
    if isinstance(step, ByPercentiles):
        return percentiles_of(values, (step.lower, step.upper), step.STEPWISE)
    return _of_moments(step, Moments.of(values))


def _of_moments(step: Step, moments: Moments) -> tuple[float, float]:
    if not moments.count:
        return np.nan, np.nan
    if not isinstance(step, ZScore):
        return moments.low, moments.high
    return (moments.low, 0.0) if moments.low == moments.high else moments.shift_and_scale("zscore")
