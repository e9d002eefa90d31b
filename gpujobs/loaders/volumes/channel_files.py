"""A scan with a file for each channel, named as nnU-Net has them: `case_0000.nii.gz`, `case_0001.nii.gz`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.aligned import other_affine
from gpujobs.loaders.volumes.axes import arrange
from gpujobs.loaders.volumes.boxes import Box
from gpujobs.loaders.volumes.geometry import shown_spacing, spacing_of
from gpujobs.loaders.volumes.missing import real_values
from gpujobs.loaders.volumes.source import Source
from gpujobs.loaders.volumes.volume import Volume

_NUMBERED = re.compile(r"(.+)_(0\d{3})((?:\.[^\W\d]\w*)*)")


def channel_sets(paths: Iterable[Path], least: int = 2) -> dict[Path, list[Path]]:
    """The files that are numbered from `_0000` on without a gap, under the name that one file would have."""
    found: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in paths:
        if parts := _NUMBERED.fullmatch(path.name):
            found[path.with_name(parts[1] + parts[3])][int(parts[2])] = path
    whole = {scan: files for scan, files in found.items() if len(files) == max(files) + 1 >= least}
    return {scan: [files[number] for number in sorted(files)] for scan, files in whole.items()}


def with_sets(paths: Iterable[Path], sets: dict[Path, list[Path]]) -> list[Path]:
    """The same list, with each set's name in place of its files."""
    scans = {file: scan for scan, files in sets.items() for file in files}
    return list(dict.fromkeys(scans.get(path, path) for path in paths))


def stacked(name: str, parts: Sequence[Volume]) -> Volume:
    """One volume, with the first part's geometry."""
    first = parts[0]
    for part in parts:
        if part.channels > 1 or (part.axes, part.source.shape) != (first.axes, first.source.shape):
            both = " and ".join(f"{v.name} has the axes {v.axes} {v.source.shape}" for v in (first, part))
            raise InputError(f"the files of {name} must be one channel each, of one shape, but {both}")
        if other_affine(part, first):
            raise InputError(f"{part.name} has another affine than {first.name}; resample it to that channel")
        if (ours := spacing_of(first)) and (own := spacing_of(part)) and not np.allclose(own, ours, 0.01, 0):
            raise InputError(
                f"{part.name} has voxels of {shown_spacing(own)}, and {first.name} of {shown_spacing(ours)}; "
                "resample it to that channel"
            )
    source, header = ChannelFiles(parts), replace(first.header, scaling=None, missing=(), valid=None)
    if source.axes != first.axes:
        at = source.axes.index("C")
        header = replace(
            header,
            axes=header.axes and f"{header.axes[:at]}C{header.axes[at:]}",
            spacing=header.spacing and (*header.spacing[:at], 1.0, *header.spacing[at:]),
            offset=header.offset and (*header.offset[:at], 0.0, *header.offset[at:]),
        )
    return Volume(name, first.path, source, source.axes, header)


class ChannelFiles(Source):
    """It holds real values, since each file has its own scaling and marks."""

    def __init__(self, parts: Sequence[Volume]) -> None:
        self.parts, first = tuple(parts), parts[0]
        self.fortran, self.dtype = first.source.fortran, np.result_type(*(part.dtype for part in parts))
        self.files = tuple(file for part in parts for file in part.files)
        # The slowest axis, so that each file is one stretch of a converted copy.
        self.axes = (
            first.axes if "C" in first.axes else f"{first.axes}C" if self.fortran else f"C{first.axes}"
        )
        lengths = dict(zip(first.axes, first.source.shape, strict=True), C=len(parts))
        self.shape = tuple(lengths[letter] for letter in self.axes)

    @property
    def direct(self) -> bool:
        return all(part.source.direct for part in self.parts)

    def fingerprint(self) -> str:
        return " ".join(part.fingerprint() for part in self.parts)

    def read(self, box: Box) -> np.ndarray:
        channel = self.axes.index("C")
        places = dict(zip(self.axes, box, strict=True), C=slice(0, 1))
        own = tuple(places[letter] for letter in self.parts[0].axes)
        values = [self._real(part, part.source.read(own)) for part in self.parts[box[channel]]]
        return np.concatenate(values, channel, dtype=self.dtype)

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        for number, part in enumerate(self.parts):
            for box, stored in part.source.read_blocks():
                places = dict(zip(part.axes, box, strict=True), C=slice(number, number + 1))
                yield tuple(places[letter] for letter in self.axes), self._real(part, stored)

    def _real(self, part: Volume, stored: np.ndarray) -> np.ndarray:
        return arrange(real_values(stored, part.header), part.axes, self.axes)
