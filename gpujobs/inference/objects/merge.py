"""Which fragments are one object, and which id that gets."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpujobs.inference.objects.fragments import NOWHERE, Search, load
from gpujobs.inference.objects.seams import Match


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


def merge(search: Search, matches: Iterable[Match]) -> Merged:
    """Ids follow the order of each object's first voxel, which is how SciPy numbers them."""
    from scipy.sparse import coo_array, csgraph

    starts, columns = _read(search)
    edges, unmatched = _among_all(matches, starts)
    unmatched &= columns["voxels"] > 0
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
    disputed = np.setdiff1d(ids[objects[unmatched]], 0)
    return Merged(ids[objects], starts, len(kept), bool(marked[kept].any()), disputed)


def _read(search: Search) -> tuple[list[int], dict[str, np.ndarray]]:
    """Where each block's records begin, and what ids depend on."""
    starts = [0]
    columns: dict[str, list[np.ndarray]] = {"first": [], "voxels": [], "marked": []}
    for index in range(search.grid.count):
        (records,) = load(search.folder, index, "records")
        for name, column in columns.items():
            column.append(records[name].copy())
        starts.append(starts[-1] + len(records))
    return starts, {name: np.concatenate(columns.pop(name)) for name in list(columns)}


def _among_all(matches: Iterable[Match], starts: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of records that are one object, and whether each record is unmatched at some seam."""
    edges, unmatched = [np.empty((2, 0), np.intp)], np.zeros(starts[-1], bool)
    for match in matches:
        edges.append(match.joined + np.array([[starts[block]] for block in match.blocks]))
        for block, labels in zip(match.blocks, match.unmatched, strict=False):
            unmatched[starts[block] :][labels] = True
    return np.hstack(edges), unmatched
