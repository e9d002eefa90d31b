"""The stages that look at the volume's values first: for normalising it, and to check a probed halo."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gpujobs.inference.model_pool import outcome
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.inference.worker.seam_check import check_seam
from gpujobs.loaders.volumes.normalize import (
    Moments,
    NormalizedVolume,
    Scaling,
    box_groups,
    measure,
    scaling_for,
)
from gpujobs.log.stored import read_record


@dataclass
class GatherStatistics(Stage):
    scalings: list[Scaling] | None = None
    """One for each time point."""

    @classmethod
    def read(cls, records: Mapping[str, Any]) -> Self:
        return cls([read_record(Scaling, each) for each in records.get("scalings") or ()] or None)

    def is_done(self) -> bool:
        return self.scalings is not None

    def run(self, run: VolumeRun) -> None:
        volume, normalize, scalings = run.context.volume, run.pool.model.options.normalize, []
        for time in range(volume.times or 1):
            totals = [Moments()] * volume.channels
            groups = box_groups(volume.shape) if isinstance(normalize, str) else ()
            for done in run.pool.in_order(measure, ((volume, time, boxes) for boxes in groups)):
                totals = [total + part for total, part in zip(totals, done.value, strict=True)]
                run.reporter.credit(done, 0, {"read": done.end - done.start})
            scalings.append(scaling_for(normalize, totals))
        self.scalings = scalings


@dataclass
class CheckSeam(Stage):
    seam_checked: bool = False

    def is_done(self) -> bool:
        return self.seam_checked

    def run(self, run: VolumeRun) -> None:
        if run.manifest.spread is not None and (scalings := run.stage(GatherStatistics).scalings):
            volume = NormalizedVolume(run.context.volume, 0, scalings[0])
            outcome(run.pool.submit(check_seam, volume, run.manifest.layout, run.manifest.spread))
            self.seam_checked = True
