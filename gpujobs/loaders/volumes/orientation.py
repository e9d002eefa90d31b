"""A volume with its axes in another order, flipped and cropped. No value changes, and none is copied."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.axes import SPACE
from gpujobs.loaders.volumes.boxes import Box, extent, whole
from gpujobs.loaders.volumes.source import Source
from gpujobs.loaders.volumes.volume import Volume

_TOWARDS = ("LR", "PA", "IS")
"""For each of the world's axes, its falling and its rising end."""


def checked_orientation(given: Any) -> str:
    """From "lia", or from nibabel's `("L", "I", "A")`."""
    letters = "".join(map(str, given)).upper() if isinstance(given, str | tuple | list) else ""
    if len(letters) != 3 or not all(set(ends) & set(letters) for ends in _TOWARDS):
        raise InputError(
            f"orientation must be one letter each of R or L, A or P, and S or I, such as RAS, not {given!r}"
        )
    return letters


def orientation_of(volume: Volume) -> str | None:
    """The direction that is nearest to each axis's. None unless the volume is 3-D and lies in a world."""
    if (affine := volume.affine) is None or len(volume.shape) != 3:
        return None
    if not (np.isfinite(affine).all() and abs(np.linalg.det(affine[:3, :3])) > 0):
        return None
    left, _, right = np.linalg.svd(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
    rotation, letters = left @ right, [""] * 3
    for _ in range(3):  # the clearest axis first, so that the file's order doesn't decide
        world, axis = np.unravel_index(abs(rotation).argmax(), rotation.shape)
        letters[axis] = _TOWARDS[world][int(rotation[world, axis] > 0)]
        rotation[world], rotation[:, axis] = 0, 0
    return "".join(letters)


def _world_axis(letter: str) -> int:
    return next(axis for axis, ends in enumerate(_TOWARDS) if letter in ends)


@dataclass(frozen=True)
class Turn:
    order: tuple[int, ...]
    """For each turned axis, the volume's own."""
    flipped: tuple[bool, ...]
    letters: str
    """The turned axes' names. A 2-D model goes along Z."""
    bounds: Box
    """The part that is kept, in the volume's own indices."""

    @classmethod
    def none(cls, volume: Volume) -> Self:
        rank = len(volume.shape)
        return cls(tuple(range(rank)), (False,) * rank, volume.spatial_axes, whole(volume.shape))

    @classmethod
    def by_names(cls, volume: Volume, order: str) -> Self:
        """Its axes in this `order` of X, Y and Z. An array that names none stays as it is."""
        turn = cls.none(volume)
        if not (volume.header.axes and volume.keeps_space):
            return turn
        letters = "".join(sorted(turn.letters, key=order.index))
        return replace(turn, order=tuple(map(turn.letters.index, letters)), letters=letters)

    @classmethod
    def between(cls, volume: Volume, have: str, want: str) -> Self:
        worlds = list(map(_world_axis, want))
        order = tuple(map(list(map(_world_axis, have)).index, worlds))
        flipped = tuple(have[axis] != letter for axis, letter in zip(order, want, strict=True))
        return cls(order, flipped, "".join("XYZ"[world] for world in worlds), whole(volume.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(tuple(self.bounds[axis] for axis in self.order))

    def own_box(self, box: Box) -> Box:
        """Where the voxels of a turned box lie in the volume."""
        own = list(self.bounds)
        for part, axis, flipped in zip(box, self.order, self.flipped, strict=True):
            way = slice(None, None, -1 if flipped else 1)
            indices = range(own[axis].start, own[axis].stop)[way][part][way]
            own[axis] = slice(indices[0], indices[-1] + 1, part.step) if indices else slice(0, 0)
        return tuple(own)

    def turned_box(self, own: Box) -> Box:
        """The reverse. It reaches as far past the turned volume as `own` does past `bounds`."""
        parts = (
            (own[axis], self.bounds[axis], flipped)
            for axis, flipped in zip(self.order, self.flipped, strict=True)
        )
        return tuple(
            slice(kept.stop - part.stop, kept.stop - part.start)
            if flipped
            else slice(part.start - kept.start, part.stop - kept.start)
            for part, kept, flipped in parts
        )

    def matrix(self) -> np.ndarray:
        """From turned indices to the volume's own, both with a last coordinate of 1."""
        matrix = np.diag([0] * len(self.order) + [1])
        for place, (axis, flipped) in enumerate(zip(self.order, self.flipped, strict=True)):
            kept = self.bounds[axis]
            matrix[axis, [place, -1]] = (-1, kept.stop - 1) if flipped else (1, kept.start)
        return matrix

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Turned `(K, *box)` values in the volume's own order."""
        unflipped = np.flip(values, tuple(1 + np.flatnonzero(self.flipped)))
        return unflipped.transpose(0, *1 + np.argsort(self.order))

    def view(self, volume: Volume) -> Volume:
        """The turned volume, with its geometry."""
        if self == self.none(volume):
            return volume
        source, header = _Turned(volume.source, volume.axes, self), volume.header
        letters = iter(self.letters)
        axes = "".join(next(letters) if letter in SPACE else letter for letter in volume.axes)
        placed = volume.affine is not None and len(self.order) == 3
        header = replace(
            header,
            axes=axes,
            spacing=header.spacing and tuple(header.spacing[axis] for axis in source.order),
            offset=None,
            affine=tuple((volume.affine @ self.matrix()).ravel().tolist()) if placed else None,
            style={},
        )
        return replace(volume, source=source, axes=axes, header=header, copy_of=None)


class _Turned(Source):
    def __init__(self, source: Source, axes: str, turn: Turn) -> None:
        self._source, self._turn = source, turn
        self._space = [axis for axis, letter in enumerate(axes) if letter in SPACE]
        self.order = self._in_space(range(len(axes)), [self._space[axis] for axis in turn.order])
        self.shape, self.dtype = self._in_space(source.shape, turn.shape), source.dtype

    @property
    def direct(self) -> bool:
        return self._source.direct

    def read(self, box: Box) -> np.ndarray:
        own = self._turn.own_box(tuple(box[axis] for axis in self._space))
        flipped = tuple(axis for axis, flips in zip(self._space, self._turn.flipped, strict=True) if flips)
        return np.flip(self._source.read(self._in_space(box, own)).transpose(self.order), flipped)

    def fingerprint(self) -> str:
        return f"{self._source.fingerprint()} {self._turn}"

    def _in_space(self, stored: Any, spatial: Any) -> tuple[Any, ...]:
        """One entry for each stored axis, with those in space replaced."""
        replaced = dict(zip(self._space, spatial, strict=True))
        return tuple(replaced.get(axis, entry) for axis, entry in enumerate(stored))
