"""The orientation and voxel size that a model wants, and the grid that this makes of a scan."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.orientation import Turn, checked_orientation, orientation_of
from gpujobs.loaders.volumes.resampling import Interpolation, Resampler
from gpujobs.loaders.volumes.units import LENGTH_NAMES, METRES, millimetres
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.text import note

MOST_FACTOR = 100
"""Resampling by more than this is taken for a mistake of units."""
_LENGTH = re.compile(r"([-+]?[\d.]+(?:e[-+]?\d+)?)\s*([^\W\dx]*)[\s,;x×]*", re.IGNORECASE)


def checked_spacing(given: Any) -> tuple[float, ...]:
    """Millimetres, from numbers or from text such as "0.5um". In "2 0.5 0.5 um" the unit is for all."""
    many = isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) > 0
    text = " ".join(map(str, given if many else [given])).strip(" ()[]")
    found = [] if _LENGTH.sub("", text) else _LENGTH.findall(text)
    units = [unit for _, unit in found]
    if units and not any(units[:-1]):
        units = units[-1:] * len(units)
    try:
        sizes = tuple(
            float(number) * millimetres(LENGTH_NAMES.get(unit) or LENGTH_NAMES[unit.lower() or "mm"])
            for (number, _), unit in zip(found, units, strict=True)
        )
    except (KeyError, ValueError):
        sizes = ()
    if re.fullmatch(r"\d+,\d+\s*\D*", text):
        raise InputError(f"spacing {text!r} may be one number or two; write a point, or a space")
    if not (1 <= len(sizes) <= 3 and all(0 < size < math.inf for size in sizes)):
        raise InputError(
            "spacing must be one voxel size, or one for each axis, in millimetres or with a unit "
            f"as in 0.5um, not {given!r}"
        )
    return sizes


def is_none(value: object) -> bool:
    return isinstance(value, str) and value.lower() == "none"


def spacing_of(volume: Volume) -> tuple[float, ...] | None:
    """In millimetres. None if the file doesn't give it, or not its unit."""
    if volume.spacing and volume.header.unit in METRES and volume.keeps_space:
        return tuple(size * millimetres(volume.header.unit) for size in volume.spacing)
    if (affine := volume.affine) is not None and orientation_of(volume):
        return tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
    return None


@dataclass(frozen=True)
class ModelGrid:
    """A scan is turned, and then resampled `forward`. Scores come `back` to the turned scan."""

    turn: Turn
    forward: Resampler
    back: Resampler

    @property
    def shape(self) -> tuple[int, ...]:
        return self.forward.shape

    @property
    def margin(self) -> tuple[int, ...]:
        """The scores below a box that it takes to bring back the voxels `ending_in` it."""
        return tuple(0 if axis.is_identity else axis.order for axis in self.back.axes)

    def owners(self, turned: Box) -> Box:
        """The model's voxels in which those of a box end. Outside the turned scan, the nearest."""
        pairs = zip(self.back.axes, turned, strict=True)
        ends = (
            axis.neighbours(np.clip([part.start, part.stop - 1], 0, axis.count - 1))[1]
            for axis, part in pairs
        )
        return tuple(slice(int(first), int(last) + 1) for first, last in ends)

    def voxels(self, own: np.ndarray) -> np.ndarray:
        """The model's voxels that are nearest to `(N, rank)` of the scan's."""
        matrix = self.turn.matrix()
        turned = (own - matrix[:-1, -1]) @ matrix[:-1, :-1]
        pairs = zip(self.back.nearest().axes, turned.T, strict=True)
        return np.stack([each if axis.is_identity else axis.neighbours(each)[0] for axis, each in pairs], 1)


@dataclass(frozen=True)
class Geometry:
    """A published model's tool has its own rules, as a subclass."""

    orientation: str | None = None
    spacing: tuple[float, ...] | None = None
    """Millimetres: one size, one for each of the model's axes, or two for those within a slice."""
    depth_axis: int | None = None
    """With `orientation`, the axis along which a 2-D model goes, if not the one towards S or I."""

    @classmethod
    def stated(cls, orientation: Any, spacing: Any) -> Self:
        """From what a user gave, where "none" is as None."""
        orientation, spacing = (None if is_none(value) else value for value in (orientation, spacing))
        return cls(
            None if orientation is None else checked_orientation(orientation),
            None if spacing is None else checked_spacing(spacing),
        )

    def lacking(self, volume: Volume) -> list[str]:
        """What is wanted, and the volume doesn't tell of itself."""
        known = {"orientation": orientation_of, "spacing": spacing_of}
        return [name for name, find in known.items() if getattr(self, name) and not find(volume)]

    def require(self, volume: Volume) -> None:
        if lacking := self.lacking(volume):
            raise InputError(
                f"{_untold(volume, lacking)}, so it can't be brought to another; give the scan in a format "
                f"that does, such as NIfTI, or leave out --{lacking[0]} ({lacking[0]}=)"
            )

    def fitted(self, volume: Volume) -> Self:
        """Without what can't be done with this volume."""
        if lacking := self.lacking(volume):
            own = " and ".join(self._shown(name) for name in lacking)
            note(f"{_untold(volume, lacking)}, so it is taken as it is; the model expects {own}")
        cleared: dict[str, Any] = dict.fromkeys(lacking)
        return replace(self, **cleared)

    def key(self) -> str:
        """For a run's fingerprint: what `fitted` has found that isn't in the volume's own."""
        return ""

    def bounds(self, volume: Volume) -> Box:
        """The part that the model gets. The result is 0 outside it. This may read the whole volume."""
        return whole(volume.shape)

    def turn(self, volume: Volume) -> Turn:
        if not (self.orientation and (own := orientation_of(volume))):
            return Turn.none(volume)
        turn, depth = Turn.between(volume, own, self.orientation), self.depth_axis
        return turn if depth is None else replace(turn, letters=f"{'YX'[:depth]}Z{'YX'[depth:]}")

    def resamplers(self, turned: Volume, sliced: int | None) -> tuple[Resampler, Resampler]:
        """Forward and back. `sliced` is the axis along which a 2-D model goes."""
        if not (self.spacing and (own := spacing_of(turned))):
            return Resampler.none(turned.shape), Resampler.none(turned.shape)
        sizes = zip(turned.shape, own, self.wanted_spacing(turned, own, sliced), strict=True)
        lengths = [(length, max(1, round(length * have / want))) for length, have, want in sizes]
        return (
            Resampler(tuple(Interpolation.resizing(length, count) for length, count in lengths)),
            Resampler(tuple(Interpolation.resizing(count, length) for length, count in lengths)),
        )

    def wanted_spacing(self, turned: Volume, own: tuple[float, ...], sliced: int | None) -> list[float]:
        """One size for each axis. Slices are left as they are for a model that doesn't see across them."""
        wanted, rank = list(self.spacing or own), len(own)
        if len(wanted) > rank:
            raise InputError(f"the spacing has three numbers, and {turned.name} is 2-D: {turned.shape}")
        if len(wanted) == 1:
            wanted = [size if axis == sliced else wanted[0] for axis, size in enumerate(own)]
        elif len(wanted) < rank:
            wanted.insert(turned.depth_axis, own[turned.depth_axis])
        if any(
            not 1 / MOST_FACTOR <= have / want <= MOST_FACTOR for have, want in zip(own, wanted, strict=True)
        ):
            raise InputError(
                f"{turned.name} has voxels of {shown_spacing(own)} and the model wants "
                f"{shown_spacing(wanted)}, which differ more than {MOST_FACTOR} times; check the units"
            )
        return wanted

    def grid(self, volume: Volume, bounds: Box | None = None, sliced: int | None = None) -> ModelGrid:
        turn = replace(self.turn(volume), bounds=bounds or whole(volume.shape))
        return ModelGrid(turn, *self.resamplers(turn.view(volume), sliced))

    def _shown(self, name: str) -> str:
        if name == "orientation":
            return f"the orientation {self.orientation}"
        return f"voxels of {shown_spacing(self.spacing or ())}"


def shown_spacing(millimetres: Iterable[float]) -> str:
    return "×".join(f"{size:.4g}" for size in millimetres) + " mm"


def _untold(volume: Volume, lacking: list[str]) -> str:
    words = {"spacing": "the unit of its voxel size" if volume.spacing else "its voxel size"}
    return f"{volume.name} doesn't state " + " or ".join(words.get(name, f"its {name}") for name in lacking)
