"""2-D images, one in each file, as the slices of one volume."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, extent
from gpujobs.loaders.volumes.missing import real_values
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.log.stored import files_fingerprint
from gpujobs.text import listed, note, printable


def piled(folder: Path, slices: Sequence[Volume]) -> Volume:
    """One volume of the slices, in their order. As in a plain TIFF, each is as thick as a pixel is wide."""
    first, name = slices[0], folder.name
    for part in slices:
        if len(part.shape) > 2 or part.times is not None:
            raise InputError(
                f"--stack (stack=) takes 2-D images, but {part.name} is {part.axes} {part.source.shape}"
            )
        if (part.axes, part.source.shape) != (first.axes, first.source.shape):
            both = " and ".join(f"{v.name} has the axes {v.axes} {v.source.shape}" for v in (first, part))
            raise InputError(f"the slices of {name} must have one shape, but {both}")
    if doubt := _doubt_about_order([part.name for part in slices]):
        note(printable(f"{name}: {doubt}"))
    if len(types := {part.dtype.name for part in slices}) > 1:
        note(f"{name} mixes slices of {' and '.join(sorted(types))}; their values are taken as they are")
    source = SliceFiles(slices)
    header = Header(source.axes)
    if first.spacing and all(part.spacing == first.spacing for part in slices):
        sizes = dict(zip(first.spatial_axes, first.spacing, strict=True), **{source.along: first.spacing[-1]})
        header = Header(source.axes, tuple(sizes.get(a, 1.0) for a in source.axes), unit=first.header.unit)
        note(f"{name}: nothing says how thick its slices are; they count as thick as a pixel is wide")
    return Volume(name, folder, source, source.axes, header)


def _doubt_about_order(names: Sequence[str]) -> str | None:
    """None if the names differ in just one number, which rises evenly."""
    parts = [re.split(r"(\d+)", name.casefold()) for name in names]
    varying = [(at, column) for at, column in enumerate(zip(*parts, strict=False)) if len(set(column)) > 1]
    if len(set(map(len, parts))) > 1 or len(varying) > 1 or any(at % 2 == 0 for at, _ in varying):
        return f"the slices' names differ in more than one number; they are taken as {listed(names, 6)}"
    steps = np.diff([int(number) for _, column in varying for number in column])
    if len(set(steps)) > 1:
        at = int(np.argmax(steps))
        return f"slices may be missing, as the numbers jump from {names[at]} to {names[at + 1]}"
    return None


class SliceFiles(Source):
    """It holds real values, since each file has its own scaling and marks."""

    def __init__(self, slices: Sequence[Volume]) -> None:
        self._slices, first = slices, slices[0]
        self.files = tuple(file for part in slices for file in part.files)
        self.fortran, self.dtype = first.source.fortran, np.result_type(*{part.dtype for part in slices})
        self.along = next(letter for letter in "ZYX" if letter not in first.axes)
        # The slowest axis, so that each file is one stretch of a converted copy.
        self._at = len(first.axes) if self.fortran else 0
        self.axes = first.axes[: self._at] + self.along + first.axes[self._at :]
        self.shape = (*first.source.shape[: self._at], len(slices), *first.source.shape[self._at :])

    def fingerprint(self) -> str:
        return f"{files_fingerprint(self.files)} {self._slices[0].fingerprint()}"

    def as_labels(self) -> Source:
        slices = [part.as_labels() for part in self._slices]
        return self if slices == list(self._slices) else SliceFiles(slices)

    def read(self, box: Box) -> np.ndarray:
        values, own = np.empty(extent(box), self.dtype), box[: self._at] + box[self._at + 1 :]
        for plane, part in zip(np.moveaxis(values, self._at, 0), self._slices[box[self._at]], strict=True):
            plane[...] = real_values(part.source.read(own), part.header)
        return values

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        for number, part in enumerate(self._slices):
            for box, stored in part.source.read_blocks():
                values = np.asarray(real_values(stored, part.header), self.dtype)
                place = (*box[: self._at], slice(number, number + 1), *box[self._at :])
                yield place, np.expand_dims(values, self._at)
