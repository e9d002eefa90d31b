"""Which fragments are one object, and which id that gets."""

from dataclasses import dataclass

import numpy as np

from gpujobs.inference.objects.fragments import NOWHERE, Search, load
from gpujobs.inference.objects.runs import overlaps


@dataclass(frozen=True)
class Merged:
    ids: np.ndarray
    """Of every block's records, one block after another. Zero for those that are dropped."""
    starts: list[int]
    count: int
    any_marked: bool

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
    return Merged(ids[objects], starts, len(kept), bool(marked[kept].any()))


def _read(search: Search) -> tuple[list[int], dict[str, np.ndarray], np.ndarray]:
    """Where each block's records begin, what ids depend on, and the pairs of records that are one object."""
    grid, starts, edges = search.grid, [0], [np.empty((2, 0), np.intp)]
    columns: dict[str, list[np.ndarray]] = {"first": [], "voxels": [], "marked": []}
    upper_seams: dict[tuple[int, int], np.ndarray] = {}
    for index in range(grid.count):
        box = grid.box(index)
        lower = [axis for axis, part in enumerate(box) if part.start]
        upper = [axis for axis, part in enumerate(box) if part.stop < grid.shape[axis]]
        names = [f"lower{axis}" for axis in lower] + [f"upper{axis}" for axis in upper]
        records, *seams = load(search.folder, index, "records", *names)
        for name, column in columns.items():
            column.append(records[name].copy())
        for axis, seam in zip(lower, seams, strict=False):
            other = grid.before(index, axis)
            theirs, ours, voxels = overlaps(upper_seams.pop((other, axis)), seam)
            same = search.finder.are_one(theirs, ours, voxels, (columns["marked"][other], records["marked"]))
            edges.append(np.array([starts[other] + theirs[same], starts[index] + ours[same]]))
        upper_seams |= {(index, axis): seam for axis, seam in zip(upper, seams[len(lower) :], strict=True)}
        starts.append(starts[-1] + len(records))
    return starts, {name: np.concatenate(columns.pop(name)) for name in list(columns)}, np.hstack(edges)
