"""The stage that holds a probed halo against the volume's real values."""

from dataclasses import dataclass

from gpujobs.inference.model_pool import outcome
from gpujobs.inference.reporter import Reporter
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.inference.stages.statistics import GatherStatistics
from gpujobs.inference.worker.seam_check import check_seam
from gpujobs.loaders.volumes.normalize import NormalizedVolume


@dataclass
class CheckSeam(Stage):
    seam_checked: bool = False

    def is_done(self) -> bool:
        return self.seam_checked

    def run(self, run: VolumeRun, reporter: Reporter) -> None:
        if run.manifest.spread is not None and (scalings := run.stage(GatherStatistics).scalings):
            volume = NormalizedVolume(run.context.volume, 0, scalings[0])
            outcome(run.pool.submit(check_seam, volume, run.manifest.layout, run.manifest.spread))
            self.seam_checked = True
