"""What labels one block: connected components, or the flat tops of local maxima.

SciPy is imported on use, so that the caller starts its workers without waiting for it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.objects.block_grid import BlockGrid
from gpujobs.inference.objects.runs import connected, painted, runs_of
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import Box, within


class Found(NamedTuple):
    labels: np.ndarray
    """From 1 to `length`, with 0 for the background."""
    length: int
    values: np.ndarray | None = None
    """Each voxel's class or height. Without it, every class is 1."""
    marked: np.ndarray | None = None
    """Labels of which the finder has something to say: see `Finder.DROPS_MARKED`."""


@dataclass(frozen=True)
class Finder:
    """Neighbouring blocks both label the voxels around their seam, which shows what belongs together."""

    DROPS_MARKED = False

    volume: Volume

    @property
    def seam(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The voxels below and above a block that it labels too.

        One above is enough: any two voxels that touch lie in the block that has their lowest corner.
        """
        rank = len(self.volume.shape)
        return (0,) * rank, (1,) * rank

    def find(self, grid: BlockGrid, core: Box, box: Box, state: Any) -> Found:
        """The labels of `box`, which is the block `core` with its seams."""
        raise NotImplementedError

    def are_one(self, lower: np.ndarray, upper: np.ndarray, voxels: np.ndarray, marks: Any) -> np.ndarray:
        """Which of a seam's `overlaps` are of one object. `marks` yields both blocks', by label, once."""
        return (lower != 0) & (upper != 0)


@dataclass(frozen=True)
class Components(Finder):
    channel: int
    threshold: Any
    connectivity: int

    def find(self, grid: BlockGrid, core: Box, box: Box, state: Any) -> Found:
        from scipy import ndimage

        values = self.volume.read(box)[self.channel]
        structure = ndimage.generate_binary_structure(values.ndim, self.connectivity)
        if self.threshold is not None:
            return Found(*ndimage.label(np.ascontiguousarray(values > self.threshold), structure))
        values = np.ascontiguousarray(values)
        runs = runs_of(values, labelled=False)
        classes = np.unique(values.ravel()[runs["start"]])
        if classes.dtype.kind == "f" and len(
            odd := classes[~(abs(classes) < 2**53) | (classes != classes.round())]
        ):
            raise InputError(f"{self.volume.name} holds {odd[0]:g}, which is no class; give a threshold")
        if len(classes) <= 1:
            return Found(*ndimage.label(values != 0, structure))._replace(values=values)
        count, pieces = connected(runs, values, structure)
        return Found(painted(runs, pieces + 1, values.shape), count, values)


@dataclass(frozen=True)
class Peaks(Finder):
    """A top that goes on at its height to the neighbours of a higher voxel is a shoulder, and marked."""

    DROPS_MARKED = True

    channel: int
    threshold: Any
    min_distance: tuple[int, ...]

    def find(self, grid: BlockGrid, core: Box, box: Box, state: Any) -> Found:
        from scipy import ndimage

        reach = tuple(distance + 1 for distance in self.min_distance)
        values = self.volume.read(read := grid.widened(box, reach, reach))[self.channel]
        high = values > self.threshold
        heights = values.astype(
            np.promote_types(values.dtype, "f4" if values.dtype.kind == "f" else "u1"), order="C"
        )
        if heights.dtype.kind == "f":
            heights[np.isnan(heights)] = -np.inf
        size = [
            min(2 * distance + 1, 2 * n - 1)
            for distance, n in zip(self.min_distance, heights.shape, strict=True)
        ]
        tops = high & (heights == ndimage.maximum_filter(heights, size, mode="nearest"))
        inner = within(box, read)
        labels, count = ndimage.label(tops[inner], np.ones((3,) * heights.ndim))
        places = np.array(np.nonzero(labels))
        own, places = labels[tuple(places)], places + [[part.start] for part in inner]
        shoulder = np.zeros(len(own), bool)
        for step in np.ndindex((3,) * heights.ndim):
            beside = tuple((places.T + step - 1).clip(0, np.subtract(heights.shape, 1)).T)
            shoulder |= (heights[beside] == heights[tuple(places)]) & ~tops[beside]
        return Found(labels, count, values[inner], own[shoulder])
