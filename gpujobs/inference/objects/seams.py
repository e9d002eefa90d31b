"""Which labels of neighbouring blocks are one object. Workers find out, so the caller reads no seam."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpujobs.inference.objects.fragments import Search, load
from gpujobs.inference.objects.runs import overlaps
from gpujobs.loaders.volumes.boxes import extent


class Match(NamedTuple):
    """Each field has the lower block's part first."""

    blocks: tuple[int, int]
    joined: np.ndarray
    """Two rows of labels, with a column for each pair that is one object."""
    unmatched: tuple[np.ndarray, ...]
    """The labels that go on beyond the seam for their own block, but not for the other."""


def match_seams(search: Search, blocks: Iterable[int]) -> list[Match]:
    """Those between each of these blocks and its lower neighbours."""
    matches = []
    for index in blocks:
        axes = [axis for axis, part in enumerate(search.grid.box(index)) if part.start]
        seams = load(search.folder, index, *(f"lower{axis}" for axis in axes))
        matches += [_match(search, index, axis, seam) for axis, seam in zip(axes, seams, strict=True)]
    return matches


def _match(search: Search, index: int, axis: int, ours: np.ndarray) -> Match:
    blocks = search.grid.before(index, axis), index
    (theirs,) = load(search.folder, blocks[0], f"upper{axis}")
    lower, upper, voxels = overlaps(theirs, ours)
    marks = (load(search.folder, block, "records")[0]["marked"] for block in blocks)  # few finders ask
    same = search.finder.are_one(lower, upper, voxels, marks)
    joined = np.array([lower[same], upper[same]], np.uint32)
    if not (below := _voxels_below(search, index, axis)):
        return Match(blocks, joined, ())
    beyond = theirs["label"][theirs["start"] >= below], ours["label"][ours["start"] < below]
    return Match(blocks, joined, tuple(map(np.setdiff1d, beyond, joined)))


def _voxels_below(search: Search, index: int, axis: int) -> int:
    """How many voxels of a block's lower seam lie in its neighbour. They come first in the seam's runs."""
    seen = search.grid.widened(box := search.grid.box(index), *search.finder.seam)
    return math.prod(extent((*seen[:axis], slice(seen[axis].start, box[axis].start), *seen[axis + 1 :])))
