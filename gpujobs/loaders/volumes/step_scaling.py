"""A normalisation's steps with the statistics of one time point, ready to be applied to any box of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gpujobs.loaders.volumes.body import unpacked
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.intensity import Normalization, Resample, Step
from gpujobs.loaders.volumes.resampling import Resampler
from gpujobs.loaders.volumes.volume import Volume

Steps = tuple[tuple[Step, ...], ...]
"""Those of each channel."""


@dataclass(frozen=True, eq=False)
class StepScaling:
    before: Steps
    after: Steps
    """Those on the model's grid, beginning with a `Resample`."""
    resampler: Resampler
    depth_axis: int | None
    padding: str = "zeros"
    tables: Mapping[tuple[int, int], Any] = field(default_factory=dict)
    """By channel and number of the step: a row of two statistics, or one for each slice."""
    body: Any = None
    """The packed mask. It and the tables are arrays, or stand for arrays that can be sliced."""

    @classmethod
    def of(cls, normalization: Normalization, volume: Volume, resampler: Resampler | None) -> Self:
        """As yet without statistics."""
        resampler = resampler or Resampler.none(volume.shape)
        overshoots = any(axis.order > 1 and not axis.is_identity for axis in resampler.axes)
        before, after = [], []
        for steps in normalization.for_channels(volume.channels, volume.name):
            place = next((n for n, step in enumerate(steps) if isinstance(step, Resample)), len(steps))
            before.append(steps[:place])
            after.append((steps[place] if overshoots and steps[place:] else Resample(), *steps[place + 1 :]))
        depth_axis = volume.depth_axis if len(volume.shape) == 3 else None
        return cls(tuple(before), tuple(after), resampler, depth_axis, normalization.padding)

    def axis_of(self, step: Step) -> int | None:
        """The axis along which a step has statistics for each slice."""
        if not (step.measured and step.measured.slices) or self.depth_axis is None:
            return None
        if not isinstance(step, Resample):
            return self.depth_axis
        orders = [axis.order for axis in self.resampler.axes]
        return orders.index(min(orders)) if orders.count(min(orders)) == 1 else None

    def apply(self, xp: Any, values: Any, out: Any, box: Box) -> None:
        """Fill the float32 `out` from the scan's `values` in `box`; both are (C, ...)."""
        for channel, source in enumerate(values):
            out[channel] = self.changed(xp, source, channel, box)

    def changed(self, xp: Any, stored: Any, channel: int, box: Box) -> Any:
        """One channel after its steps on the scan's grid."""
        if not self.before[channel]:
            return stored
        # Rounding wide values to float32 first would lose what a large shift is about to uncover.
        wide = stored.dtype.itemsize > 2 and xp.result_type(stored) != np.float32
        values = xp.empty(stored.shape, np.float64 if wide else np.float32)
        values[...] = stored
        for number, step in enumerate(self.before[channel]):
            values = self._applied(xp, step, values, self.tables.get((channel, number)), box, resampled=False)
        return values

    def finish(self, xp: Any, values: Any, box: Box) -> None:
        """Take the steps on the model's grid, in place."""
        for channel, steps in enumerate(self.after):
            for number, step in enumerate(steps, len(self.before[channel])):
                if step != Resample():
                    table = self.tables.get((channel, number))
                    values[channel] = self._applied(xp, step, values[channel], table, box, resampled=True)

    def counted(self, xp: Any, step: Step, values: Any, box: Box, *, resampled: bool) -> Any:
        """The mask of the voxels that a step counts and changes. None for all."""
        if step.measured is None or step.measured.voxels == "all":
            return None
        if step.measured.voxels == "nonzero":
            return values != 0
        if not resampled:
            return xp.asarray(unpacked(self.body, box))
        nearest = self.resampler.nearest()
        needed = nearest.needs(box)
        return xp.asarray(nearest(np, unpacked(self.body, needed)[None], needed, box)[0])

    def _applied(self, xp: Any, step: Step, values: Any, table: Any, box: Box, *, resampled: bool) -> Any:
        statistics = (None, None) if table is None else self._statistics(step, table, box)
        mask = self.counted(xp, step, values, box, resampled=resampled)
        if mask is None:
            return step.apply(xp, values, *statistics)
        return xp.where(mask, step.apply(xp, xp.copy(values, "C"), *statistics), values)

    def _statistics(self, step: Step, table: Any, box: Box) -> Any:
        """The two, in a shape that broadcasts over the box."""
        if (axis := self.axis_of(step)) is None:
            return table[0]
        if isinstance(step, Resample):  # whose rows are the scan's slices
            below, above = self.resampler.axes[axis].neighbours(np.arange(box[axis].start, box[axis].stop))
            columns = np.fmin(table[below, 0], table[above, 0]), np.fmax(table[below, 1], table[above, 1])
        else:
            columns = table[box[axis]].T
        return [column.reshape(-1, *[1] * (len(box) - 1 - axis)) for column in columns]
