"""The stage in which the workers gather the whole volume's statistics, for normalising it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.loaders.volumes import normalize
from gpujobs.log.stored import read_record


@dataclass
class GatherStatistics(Stage):
    scalings: list[normalize.Scaling] | None = None
    """One for each time point."""

    @classmethod
    def read(cls, records: Mapping[str, Any]) -> Self:
        return cls([read_record(normalize.Scaling, each) for each in records.get("scalings") or ()] or None)

    def is_done(self) -> bool:
        return self.scalings is not None

    def run(self, run: VolumeRun) -> None:
        volume, method, scalings = run.context.volume, run.pool.model.options.normalize, []
        for time in range(volume.times or 1):
            totals = [normalize.Moments()] * volume.channels
            groups = normalize.box_groups(volume.shape) if isinstance(method, str) else ()
            for done in run.pool.in_order(normalize.measure, ((volume, time, boxes) for boxes in groups)):
                totals = [total + part for total, part in zip(totals, done.value, strict=True)]
                run.reporter.credit(done, 0, {"read": done.end - done.start})
            scalings.append(normalize.scaling_for(method, totals))
        self.scalings = scalings
