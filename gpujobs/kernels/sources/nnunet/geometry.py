"""A scan as nnU-Net's readers and its preprocessor lay it out: axis order, crop and resampling."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.geometry import Geometry, shown_spacing, spacing_of
from gpujobs.loaders.volumes.missing import real_values
from gpujobs.loaders.volumes.orientation import Turn, orientation_of
from gpujobs.loaders.volumes.resampling import Interpolation, Resampler
from gpujobs.loaders.volumes.source import lengths, reading
from gpujobs.loaders.volumes.units import millimetres
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.text import note

READERS = {
    "SimpleITKIO": None,
    "NibabelIO": None,
    "SimpleITKIOWithReorient": "RAS",
    "NibabelIOWithReorient": "RAS",
    "NaturalImage2DIO": None,
    "Tiff3DIO": None,
}
"""Each with the orientation that it brings a scan to. All of them then give the axes as Z, Y, X."""


@dataclass(frozen=True)
class Resampling:
    """One direction. Across thick slices it interpolates by `order_z`, and else by `order`."""

    order: int
    order_z: int
    force_separate_z: bool | None
    threshold: float

    def thick_axis(self, have: list[float], want: list[float]) -> int | None:
        """None also where two axes are equally coarse."""
        uneven = [sizes for sizes in (have, want) if max(sizes) / min(sizes) > self.threshold]
        if self.force_separate_z is not None:
            uneven = [have] * self.force_separate_z
        if not uneven or len(have) == 2 or uneven[0].count(max(uneven[0])) > 1:
            return None
        return uneven[0].index(max(uneven[0]))

    def resampler(self, shape: Any, counts: Any, have: list[float], want: list[float]) -> Resampler:
        thick = self.thick_axis(have, want)
        orders = [self.order_z if axis == thick else self.order for axis in range(len(shape))]
        return Resampler(tuple(map(Interpolation.resizing, shape, counts, orders)))


@dataclass(frozen=True, kw_only=True)
class NnunetGeometry(Geometry):
    """`orientation` is that of the training scans' files: the reader's axis order is applied after it."""

    reader: str
    transpose: tuple[int, ...]
    planned: tuple[float, ...] | None
    """`spacing` until the caller chooses another. It is in the training scans' unit, whichever that is."""
    forward: Resampling
    back: Resampling
    own: tuple[float, ...] | None = None
    """Once it is `fitted`: the scan's voxel size as the reader has it, for each of the turned axes."""
    noted: set[str] = field(default_factory=set, repr=False, compare=False)

    def fitted(self, volume: Volume) -> Self:
        if (stored := orientation_of(volume)) and not self.orientation:
            self._note_once(
                f"a scan stored as {stored} is not reoriented, as in nnU-Net. If the training scans were "
                "stored another way, the result is wrong: give their orientation with --orientation"
            )
        own = self._read_spacing(volume)
        return Geometry.fitted(
            replace(self, own=own and tuple(own[axis] for axis in self.turn(volume).order)), volume
        )

    def lacking(self, volume: Volume) -> list[str]:
        return [name for name in super().lacking(volume) if not (name == "spacing" and self.own)]

    def key(self) -> str:
        return repr(self.own)

    def bounds(self, volume: Volume) -> Box:
        """The box around all that isn't zero."""
        used = [np.zeros(length, bool) for length in volume.shape]
        places = [volume.axes.index(letter) for letter in volume.spatial_axes]
        for box, stored in volume.source.read_blocks():
            nonzero = real_values(stored, volume.header) != 0
            for line, place in zip(used, places, strict=True):
                line[box[place]] |= nonzero.any(tuple(axis for axis in range(len(box)) if axis != place))
        if not used[0].any():
            return whole(volume.shape)
        return tuple(slice(int(line.argmax()), len(line) - int(line[::-1].argmax())) for line in used)

    def turn(self, volume: Volume) -> Turn:
        turn, rank = super().turn(volume), len(volume.shape)
        if self.orientation and orientation_of(volume):
            read = [2, 1, 0]
        else:
            read = [turn.letters.index(letter) for letter in "ZYX" if letter in turn.letters]
        transpose = self.transpose if rank == 3 else [axis - 1 for axis in self.transpose if axis]
        order = tuple(turn.order[read[axis]] for axis in transpose)
        flipped = tuple(turn.flipped[read[axis]] for axis in transpose)
        return replace(turn, order=order, flipped=flipped, letters="ZYX"[-rank:])

    def resamplers(self, turned: Volume, sliced: int | None) -> tuple[Resampler, Resampler]:
        if not (self.spacing and self.own):
            return Resampler.none(turned.shape), Resampler.none(turned.shape)
        if len(self.spacing) > len(turned.shape):
            raise InputError(f"the model takes 3-D scans, and {turned.name} is 2-D: {turned.shape}")
        have, want = list(self.own), self.wanted_spacing(turned, self.own, sliced)
        counts = [max(1, round(a / b * n)) for a, b, n in zip(have, want, turned.shape, strict=True)]
        return (
            self.forward.resampler(turned.shape, counts, have, want),
            self.back.resampler(counts, turned.shape, want, have),
        )

    def _read_spacing(self, volume: Volume) -> tuple[float, ...] | None:
        """For the volume's own axes. nnU-Net compares bare numbers, which in its own formats we must too."""
        if self.spacing != self.planned:
            return spacing_of(volume)
        if self.reader == "NaturalImage2DIO":
            return (1.0,) * len(volume.shape)
        if self.reader == "Tiff3DIO":
            return self._spacing_beside(volume)
        if "nifti" in volume.header.style and volume.keeps_space and volume.axes.startswith("XY"):
            # Both libraries go by pixdim, even where the affine disagrees. Only ITK heeds the unit.
            scale = millimetres(volume.header.unit) if "ITK" in self.reader else 1
            pixdim = volume.header.style["fields"]["pixdim"][1 : 1 + len(volume.shape)]
            return lengths(abs(size) * scale for size in pixdim) or spacing_of(volume)
        if "ITK" in self.reader and volume.name.lower().endswith((".nrrd", ".nhdr", ".mha", ".mhd")):
            return volume.spacing or (1.0,) * len(volume.shape)
        return spacing_of(volume)

    def _spacing_beside(self, volume: Volume) -> tuple[float, ...] | None:
        """`case.json` has that of `case_0000.tif`. The TIFF's own tags don't count."""
        name = re.sub(r"(_\d{4})?(\.ome)?\.\w+$", "", volume.path.name if volume.path else "") + ".json"
        if len(volume.shape) == 3 and volume.path and (path := volume.path.with_name(name)).is_file():
            return tuple(_stated_in(path)["ZYX".index(letter)] for letter in volume.spatial_axes)
        is_tiff = volume.name.lower().endswith((".tif", ".tiff"))
        unitless = set(self.planned or [1]) == {1}
        if is_tiff and not unitless:
            self._note_once(
                "a TIFF with no JSON file of its spacing beside it has voxels of 1, as in nnU-Net, and is "
                f"resampled to {shown_spacing(self.spacing or ()).removesuffix(' mm')}; "
                "--spacing none takes it as it is"
            )
        return (1.0,) * len(volume.shape) if is_tiff or unitless else spacing_of(volume)

    def _note_once(self, text: str) -> None:
        if text not in self.noted:
            self.noted.add(text)
            note(text)


def _stated_in(path: Path) -> tuple[float, ...]:
    with reading(path):
        stated = json.loads(path.read_bytes())
    sizes = lengths(stated.get("spacing", ())) if isinstance(stated, dict) else None
    if not sizes or len(sizes) != 3:
        raise InputError(f'{path} must give the voxel size as "spacing": [z, y, x]')
    return sizes
