"""Which fragments are one object, and which id that gets."""

import math
from dataclasses import dataclass

import numpy as np

from gpujobs.inference.objects.fragments import NOWHERE, Search, load
from gpujobs.inference.objects.runs import overlaps
from gpujobs.loaders.volumes.boxes import Box, extent


@dataclass(frozen=True)
class Merged:
    ids: np.ndarray
    """Of every block's records, one block after another. Zero for those that are dropped."""
    starts: list[int]
    count: int
    any_marked: bool
    disputed: np.ndarray
    """The ids that go on beyond a seam for their own block, but not for its neighbour."""

    def of_block(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index + 1]]


def merge(search: Search) -> Merged:
    """Ids follow the order of each object's first voxel, which is how SciPy numbers them."""
    from scipy.sparse import coo_array, csgraph

    starts, columns, edges = _read(search)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (starts[-1],) * 2)
    count, objects = csgraph.connected_components(graph, directed=False)
    del graph, edges
    first, voxels, marked = np.full(count, NOWHERE), np.zeros(count, np.int64), np.zeros(count, bool)
    np.minimum.at(first, objects, columns.pop("first"))
    np.add.at(voxels, objects, columns.pop("voxels"))
    marked[objects[columns.pop("marked")]] = True
    kept = np.flatnonzero((voxels >= max(1, search.min_size)) & ~(marked & search.finder.DROPS_MARKED))
    ids = np.zeros(count, np.int32 if len(kept) < 2**31 else np.int64)
    ids[kept[np.argsort(first[kept])]] = np.arange(1, len(kept) + 1)
    disputed = np.setdiff1d(ids[objects[columns.pop("disputed")]], 0)
    return Merged(ids[objects], starts, len(kept), bool(marked[kept].any()), disputed)


def _read(search: Search) -> tuple[list[int], dict[str, np.ndarray], np.ndarray]:
    """Where each block's records begin, what ids depend on, and the pairs of records that are one object."""
    grid, starts, edges = search.grid, [0], [np.empty((2, 0), np.intp)]
    columns: dict[str, list[np.ndarray]] = {"first": [], "voxels": [], "marked": []}
    disputed: list[np.ndarray] = []
    upper_seams: dict[tuple[int, int], np.ndarray] = {}

    def dispute(block: int, beyond: np.ndarray, matched: np.ndarray) -> None:
        alone = np.setdiff1d(beyond, matched)
        disputed[block][alone] |= columns["voxels"][block][alone] > 0

    for index in range(grid.count):
        box = grid.box(index)
        lower = [axis for axis, part in enumerate(box) if part.start]
        upper = [axis for axis, part in enumerate(box) if part.stop < grid.shape[axis]]
        names = [f"lower{axis}" for axis in lower] + [f"upper{axis}" for axis in upper]
        records, *seams = load(search.folder, index, "records", *names)
        for name, column in columns.items():
            column.append(records[name].copy())
        disputed.append(np.zeros(len(records), bool))
        for axis, seam in zip(lower, seams, strict=False):
            other = grid.before(index, axis)
            theirs, ours, voxels = overlaps(before := upper_seams.pop((other, axis)), seam)
            same = search.finder.are_one(theirs, ours, voxels, (columns["marked"][other], records["marked"]))
            edges.append(np.array([starts[other] + theirs[same], starts[index] + ours[same]]))
            if below := _voxels_below(search, box, axis):
                dispute(other, before["label"][before["start"] >= below], theirs[same])
                dispute(index, seam["label"][seam["start"] < below], ours[same])
        upper_seams |= {(index, axis): seam for axis, seam in zip(upper, seams[len(lower) :], strict=True)}
        starts.append(starts[-1] + len(records))
    columns["disputed"] = disputed
    return starts, {name: np.concatenate(columns.pop(name)) for name in list(columns)}, np.hstack(edges)


def _voxels_below(search: Search, box: Box, axis: int) -> int:
    """How many voxels of a block's lower seam lie in its neighbour. They come first in the seam's runs."""
    seen = search.grid.widened(box, *search.finder.seam)
    return math.prod(extent((*seen[:axis], slice(seen[axis].start, box[axis].start), *seen[axis + 1 :])))
