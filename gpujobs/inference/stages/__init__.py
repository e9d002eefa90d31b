"""The steps of a volume's run, in order. A continued run begins after the last one that is done."""

from gpujobs.inference.stages.compute_blocks import ComputeBlocks
from gpujobs.inference.stages.result_files import CreateResults, DrawPreview, RenameResults, SyncResults
from gpujobs.inference.stages.survey import CheckSeam, GatherStatistics

STAGES = (CreateResults, GatherStatistics, CheckSeam, ComputeBlocks, DrawPreview, SyncResults, RenameResults)
