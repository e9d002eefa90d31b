"""Labels as runs along the last axis, in C order. There are far fewer runs than voxels."""

import numpy as np

RUN = np.dtype([("start", "<u4"), ("length", "<u4"), ("label", "<u4")])
MOST_VOXELS = 2**31 - 1


def runs_of(labels: np.ndarray, *, labelled: bool = True) -> np.ndarray:
    """Those that aren't background. Unless `labelled`, the values may be any, and aren't kept."""
    rows = np.ascontiguousarray(labels).reshape(-1, labels.shape[-1])
    flat, changes = rows.ravel(), np.empty(rows.shape, bool)
    np.not_equal(flat[1:], flat[:-1], out=changes.ravel()[1:])
    changes[:, 0] = True
    starts = np.flatnonzero(changes)
    found = flat[starts] != 0
    runs = np.empty(np.count_nonzero(found), RUN)
    runs["start"], runs["length"] = starts[found], np.diff(starts, append=flat.size)[found]
    runs["label"] = flat[runs["start"]] if labelled else 0
    return runs


def painted(runs: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each run's voxels have its entry of `values`."""
    edges, levels = np.zeros(2 * len(runs) + 2, np.int64), np.zeros(2 * len(runs) + 1, values.dtype)
    edges[1:-1:2], edges[2::2], edges[-1] = runs["start"], runs["start"] + runs["length"], np.prod(shape)
    levels[1::2] = values
    return np.repeat(levels, np.diff(edges)).reshape(shape)


def connected(runs: np.ndarray, values: np.ndarray, structure: np.ndarray) -> tuple[int, np.ndarray]:
    """How many pieces the runs of `values` form, and each run's, from 0. A piece has one value throughout.

    Of two runs that touch, the one that starts later has the other beside its first voxel. So only those
    voxels are looked at, and the time doesn't depend on the number of values.
    """
    from scipy.sparse import coo_array, csgraph

    numbers = np.pad(painted(runs, np.arange(1, len(runs) + 1, dtype=np.int32), values.shape), 1)
    strides, own = np.array(numbers.strides) // numbers.itemsize, values.ravel()[runs["start"]]
    starts = (np.stack(np.unravel_index(runs["start"], values.shape), 1) + 1) @ strides
    edges = []
    for step in np.argwhere(structure) - 1:
        if step[:-1].any() and step[-1] <= 0:
            beside = numbers.ravel()[starts + step @ strides] - 1
            joined = np.flatnonzero((beside >= 0) & (own[beside] == own))
            edges.append(np.array([joined, beside[joined]], np.int32))
    pairs = np.hstack(edges)
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(runs),) * 2)
    return csgraph.connected_components(graph, directed=False)


def labels_at(runs: np.ndarray, places: np.ndarray) -> np.ndarray:
    if not len(runs):
        return np.zeros(places.shape, np.uint32)
    before = runs[np.searchsorted(runs["start"], places, "right") - 1]
    inside = (before["start"] <= places) & (places < before["start"] + before["length"])
    return before["label"] * inside


def overlaps(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For two labellings of one box: the pairs of labels that meet, with 0, and on how many voxels."""
    both = np.concatenate([one, other])
    edges = np.unique(np.concatenate([both["start"], both["start"] + both["length"]]))
    keys = labels_at(one, edges[:-1]).astype(np.uint64) << np.uint64(32) | labels_at(other, edges[:-1])
    pairs, inverse = np.unique(keys, return_inverse=True)
    voxels = np.bincount(inverse, np.diff(edges), len(pairs))
    return (pairs >> np.uint64(32)).astype(np.intp), (pairs & np.uint64(0xFFFFFFFF)).astype(np.intp), voxels
