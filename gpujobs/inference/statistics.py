"""The whole volume's statistics, gathered by the workers."""

import itertools
from collections.abc import Callable
from typing import Any

from gpujobs.inference.session import Session
from gpujobs.inference.worker.jobs import measure
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import cells, overlap, whole
from gpujobs.loaders.volumes.normalize import Moments, Scaling, scaling_for
from gpujobs.scheduler.jobs.engine import Done

# The same boxes for every format and device list, so that the sums round alike.
_SIDE = {2: 1024, 3: 128}
_BOXES_IN_A_JOB = 8


def find_scalings(session: Session, volume: Volume, report: Callable[[Done], None]) -> list[Scaling]:
    """One for each time point."""
    normalize: Any = session.recipe.options.normalize
    scalings = []
    for time in range(volume.times or 1):
        totals = [Moments()] * volume.channels
        for done in session.in_order(measure, _jobs(volume, time) if isinstance(normalize, str) else ()):
            totals = [total + part for total, part in zip(totals, done.value, strict=True)]
            report(done)
        scalings.append(scaling_for(normalize, totals))
    return scalings


def _jobs(volume: Volume, time: int) -> Any:
    everything = whole(volume.shape)
    boxes = (
        overlap(cell, everything) for _, cell in cells(everything, [_SIDE[len(everything)]] * len(everything))
    )
    while some := list(itertools.islice(boxes, _BOXES_IN_A_JOB)):
        yield volume, time, some
