"""The voxels where any channel is not zero, with the holes filled, found a slab at a time."""

import math
from typing import Any

import numpy as np

from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes.boxes import Box, whole, within
from gpujobs.loaders.volumes.resampling import pieces
from gpujobs.loaders.volumes.volume import Volume

_SLAB_VOXELS = 1 << 22
_BYTES_FOR_A_VOXEL = 16


def body_bytes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The size of the mask, and the memory that making it takes besides."""
    slab = min(math.prod(shape), max(_SLAB_VOXELS, math.prod(shape[1:])))
    return math.prod(shape[:-1]) * ceil_div(shape[-1], 8), _BYTES_FOR_A_VOXEL * slab


def body_of(volume: Volume, time: int) -> np.ndarray:
    """What SciPy's `binary_fill_holes` gives in 3-D, with the last axis packed into bits."""
    shape = volume.shape
    bits = np.empty((*shape[:-1], ceil_div(shape[-1], 8)), np.uint8)
    rows = max(1, _SLAB_VOXELS // math.prod(shape[1:]))
    slabs = [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]
    for slab in slabs:
        box = (slab, *whole(shape[1:]))
        nonzero = np.empty((slab.stop - slab.start, *shape[1:]), bool)
        for piece in pieces(box, 8 * volume.channels):
            nonzero[within(piece, box)] = (volume.read(piece, time) != 0).any(axis=0)
        bits[slab] = np.packbits(nonzero, axis=-1)
    if len(shape) == 3:
        _fill_holes(bits, slabs, shape[-1])
    return bits


def _fill_holes(bits: np.ndarray, slabs: list[slice], width: int) -> None:
    """Number the gaps of each slab, link those that meet, and fill all that have no link to the outside."""
    from scipy import ndimage, sparse

    def gaps(slab: slice) -> tuple[np.ndarray, int]:
        return ndimage.label(np.unpackbits(bits[slab], axis=-1, count=width) == 0)

    links, firsts, last = [], [0], None  # the outside has the number 0
    for slab in slabs:
        labels, count = gaps(slab)
        faces = [labels[:, [0, -1]], labels[:, :, [0, -1]]]
        faces += [labels[end] for end in (0, -1) if slab is slabs[end]]
        outer = np.setdiff1d(np.concatenate([face.ravel() for face in faces]), [0]).astype(np.int64)
        links.append(np.stack([np.zeros_like(outer), outer + firsts[-1]]))
        if last is not None:
            meet = (last > 0) & (labels[0] > 0)
            pairs = np.unique(last[meet].astype(np.int64) * (count + 1) + labels[0][meet])
            links.append(np.stack(np.divmod(pairs, count + 1)) + np.array(firsts[-2:])[:, None])
        last = labels[-1].copy()
        firsts.append(firsts[-1] + count)
    numbers, ends = np.unique(np.concatenate([[[0], [0]], *links], axis=1), return_inverse=True)
    graph = sparse.coo_matrix((np.ones(ends.size // 2, bool), ends.reshape(2, -1)), (len(numbers),) * 2)
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    outside = numbers[groups == groups[0]]
    for slab, first in zip(slabs, firsts, strict=False):
        labels, count = gaps(slab)
        filled = np.ones(count + 1, bool)
        filled[outside[(outside > first) & (outside <= first + count)] - first] = False
        bits[slab] = np.packbits(filled[labels], axis=-1)


def unpacked(bits: Any, box: Box) -> np.ndarray:
    """The mask in a box."""
    start, stop = box[-1].start, box[-1].stop
    rows = np.unpackbits(bits[*box[:-1], start // 8 : ceil_div(stop, 8)], axis=-1)
    return rows[..., start % 8 : start % 8 + stop - start].view(bool)
