"""What a search adds to its run's report: a picture with outlines, and the objects' count and sizes."""

from pathlib import Path

import numpy as np

from gpujobs.inference.objects.fragments import Search, load
from gpujobs.inference.objects.merge import Merged
from gpujobs.inference.objects.runs import labels_at
from gpujobs.inference.objects.table import Frame
from gpujobs.inference.preview import write_outlines_preview, write_positions_preview
from gpujobs.loaders.volumes.boxes import Box, cells, extent, share
from gpujobs.log.tracker import Tracker
from gpujobs.text import note


def draw_preview(
    folder: Path, search: Search, merged: Merged, frame: Frame, peaks: np.ndarray | None
) -> None:
    path, scan = folder / "preview.png", search.intensity or search.finder.volume
    try:
        if peaks is None:
            write_outlines_preview(path, scan, lambda box: _labels_in(search, merged, box))
        else:
            write_positions_preview(path, scan, np.stack([peaks[a] for a in frame.letters], 1) - frame.origin)
    except Exception as error:  # a picture is no reason to fail
        note(f"no preview could be made: {error}")


def _labels_in(search: Search, merged: Merged, box: Box) -> np.ndarray:
    """The ids in a box with steps. No labels may have been written, so they come from the fragments."""
    grid, labels = search.grid, np.zeros(extent(box), merged.ids.dtype)
    for place, cell in cells(box, grid.block):
        index = int(np.ravel_multi_index(place, grid.counts))
        if (places := share(box, cell)) and (ids := merged.of_block(index)).any():
            flat = np.ravel_multi_index(tuple(np.ogrid[places[0]]), extent(grid.box(index)))
            labels[places[1]] = ids[labels_at(load(search.folder, index, "runs")[0], flat)]
    return labels


def report_sizes(tracker: Tracker, table: np.ndarray, *, is_peaks: bool) -> None:
    """`doublings` counts the objects of 1 voxel, of 2 to 3, of 4 to 7 and so on."""
    voxels = np.array(table["voxels"][: 0 if is_peaks else None])
    doublings = np.bincount(np.frexp(voxels)[1] - 1).tolist()
    sizes = (
        [int(voxels.min()), float(np.median(voxels, overwrite_input=True)), int(voxels.max())]
        if len(voxels)
        else []
    )
    tracker.event(
        "objects", what="peaks" if is_peaks else "objects", count=len(table), sizes=sizes, doublings=doublings
    )
