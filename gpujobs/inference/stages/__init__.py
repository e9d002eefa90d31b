"""The steps of a volume's run, in order. A continued run begins after the last one that is done."""

from gpujobs.inference.stages.base import Stage
from gpujobs.inference.stages.check_seam import CheckSeam
from gpujobs.inference.stages.compute_blocks import ComputeBlocks
from gpujobs.inference.stages.create_results import CreateResults
from gpujobs.inference.stages.finish import DrawPreview, RenameResults, SyncResults
from gpujobs.inference.stages.statistics import GatherStatistics

STAGES: tuple[type[Stage], ...] = (
    CreateResults,
    GatherStatistics,
    CheckSeam,
    ComputeBlocks,
    DrawPreview,
    SyncResults,
    RenameResults,
)
