"""A finder for a model that numbers the objects of each tile, as Cellpose and StarDist do."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.objects.block_grid import BlockGrid
from gpujobs.inference.objects.finders import Finder, Found
from gpujobs.inference.objects.runs import painted, runs_of
from gpujobs.loaders.volumes.boxes import Box, box_at, extent, within
from gpujobs.loaders.volumes.normalize import AnyScaling, NormalizedVolume
from gpujobs.text import counted

TILE, HALO = {2: 1024, 3: 192}, {2: 64, 3: 32}
_SAMPLE_VOXELS, _SAMPLES = 1 << 18, {2: 9, 3: 5}
TOO_LARGE = (
    "some objects reach beyond the halo, so the model never saw them whole, and they may be cut or "
    "merged at the seams; give a larger --halo (Tiles(halo=))"
)


def disputed_note(ids: np.ndarray) -> str:
    return (
        f"neighbouring tiles disagree about {counted(len(ids), 'objects')}, which may be cut at a seam "
        f"(id {', '.join(map(str, ids[:5]))}{', ...' * (len(ids) > 5)}); a larger --halo or --tile may help"
    )


@dataclass(frozen=True)
class Instances(Finder):
    """Each voxel has the id from its own tile. An id that the tile's edge cuts off is marked."""

    scaling: AnyScaling
    halo: tuple[int, ...]
    threads: int

    @property
    def seam(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The inner half of the halo, where the model still has its context."""
        half = tuple(ceil_div(width, 2) for width in self.halo)
        return half, half

    def find(self, grid: BlockGrid, core: Box, box: Box, state: Any) -> Found:
        tile = grid.widened(core, self.halo, self.halo)
        labels, count = self.numbered(tile, state)
        edges = [
            labels.take(end, axis).ravel()
            for axis, (part, length) in enumerate(zip(tile, grid.shape, strict=True))
            for end, is_inner in ((0, part.start > 0), (-1, part.stop < length))
            if is_inner
        ]
        cut = np.intersect1d(np.concatenate([[0], *edges]), labels[within(core, tile)])
        return Found(labels[within(box, tile)], count, marked=cut[cut != 0])

    def numbered(self, tile: Box, state: Any) -> tuple[np.ndarray, int]:
        ensemble, volume = state.runner(self.threads).ensemble, NormalizedVolume(self.volume, 0, self.scaling)
        batch = ensemble.arrays.upload(volume.prepare(np, volume.read(tile), tile)[None])
        output, *others = ensemble(batch).values()
        if others:
            raise InputError("the model has several outputs; choose that of the ids with --output-key")
        ids = np.asarray(ensemble.arrays.download(output))
        ensemble.doubts.clear()
        if ids.shape[1:] not in (extent(tile), (1, *extent(tile))):
            raise InputError(
                f"with instances, the model must give one id a voxel: {batch.shape} gave {ids.shape}"
            )
        ids = np.ascontiguousarray(ids).reshape(extent(tile))
        runs = runs_of(ids, labelled=False)
        distinct, numbers = np.unique(ids.ravel()[runs["start"]], return_inverse=True)
        inexact = ids.dtype.kind == "f" and ((distinct != distinct.round()) | (distinct > 2**24)).any()
        if inexact or ids.dtype == bool or (distinct < 0).any():
            raise InputError("with instances, the model must give whole ids from 1, and 0 for the background")
        return painted(runs, numbers.astype(np.int32) + 1, ids.shape), len(distinct)

    def are_one(self, lower: np.ndarray, upper: np.ndarray, voxels: np.ndarray, marks: Any) -> np.ndarray:
        """Two ids that mostly cover each other. One that is cut off may be just an arm of the other."""
        sizes = [np.bincount(labels, voxels)[labels] for labels in (lower, upper)]
        arms = [
            (2 * voxels > size) & mark[labels]
            for size, mark, labels in zip(sizes, marks, (lower, upper), strict=True)
        ]
        mutual = (2 * voxels > sizes[0]) & (2 * voxels > sizes[1])
        return (lower != 0) & (upper != 0) & (mutual | arms[0] | arms[1])


def sample_digest(finder: Instances, largest: tuple[int, ...], state: Any) -> str:
    """The model's objects on one tile, by which a later attempt knows whether it is the same model.

    Of tiles all over the volume it is that with the most contrast, since all models agree on an empty one.
    """
    volume, rank = finder.volume, len(largest)
    sides = np.minimum(np.minimum(largest, volume.shape), round(_SAMPLE_VOXELS ** (1 / rank)))
    lows = [np.unique(np.linspace(0, room, _SAMPLES[rank], dtype=int)) for room in volume.shape - sides]
    tiles = (box_at(low, sides) for low in itertools.product(*lows))
    tile = max(tiles, key=lambda box: np.nan_to_num(volume.read(box)).std(dtype=float))
    return hashlib.sha256(runs_of(finder.numbered(tile, state)[0]).tobytes()).hexdigest()
