"""DICOM, read only: a file, or the files of a series."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.boxes import Box, extent, whole
from gpujobs.loaders.volumes.dicom_files import files_of
from gpujobs.loaders.volumes.dicom_frames import Frame, read_frames, read_pixels
from gpujobs.loaders.volumes.dicom_series import affine_of, choose_stack, standing, without_copies
from gpujobs.loaders.volumes.limits import ANY_RATIO, check_expansion
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.units import Timing
from gpujobs.log.stored import files_fingerprint
from gpujobs.text import note


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    return read_files(path.name, files_of(path) if path.is_dir() else [path], dataset)


def read_files(name: str, files: Sequence[Path], dataset: str | None) -> tuple[Source, Header]:
    if not (frames := [frame for file in files for frame in read_frames(file)]):
        raise InputError(
            f"{name} holds no DICOM image, only something such as a report, contours or an index"
        )
    frames = choose_stack(name, frames, dataset).frames
    if any("MOSAIC" in frame.image_type for frame in frames):
        raise InputError(f"{name} is a mosaic, with many slices in each image: convert it with dcm2niix")
    frames = without_copies(name, frames, _same_values)
    source = DicomFrames(frames)
    stored = sum({frame.path: frame.stamp[0] for frame in frames}.values())
    check_expansion(name, source.nbytes, stored, ANY_RATIO)
    if frames[0].inverted:
        note(f"{name} is MONOCHROME1, where low values are white, so its values are inverted")
    return source, _header(name, frames, source)


def _same_values(one: Frame, other: Frame) -> bool:
    (ours,), (theirs,) = read_pixels([one]), read_pixels([other])
    return one.scaling == other.scaling and np.array_equal(ours, theirs)


def _header(name: str, frames: Sequence[Frame], source: "DicomFrames") -> Header:
    first, axes = frames[0], source.axes
    sizes = dict(zip("YX", first.pixel or (), strict=False))
    affine = timing = None
    if first.position and first.pixel:
        matrix = affine_of(name, frames)
        affine, sizes["Z"] = tuple(matrix.ravel().tolist()), float(np.linalg.norm(matrix[:3, 2]))
    elif first.position:
        affine_of(name, frames)  # for its checks
        note(f"{name} states no pixel size, so it has no geometry")
    elif "T" in axes:
        timing = Timing.checked(first.seconds or 0, 0, "second")
    elif "Z" in axes:
        note(f"{name} gives its frames no positions; they are taken as slices, in the order of the file")
        sizes = sizes | {"Z": first.thickness} if sizes and first.thickness else {}
    spacing = tuple(sizes.get(letter, 1.0) for letter in axes) if sizes else None
    unit = "millimeter" if spacing else None
    return Header(axes, spacing, None, unit, source.scaling, affine, timing=timing)


def volumes_among(folder: Path, has_inner: bool) -> list[Path]:
    """The folder, if its files are slices. The files, if each is an image by itself, as radiographs are.

    A folder that `has_inner` volumes doesn't stand for a file that lies beside those, such as a dose.
    """
    files: dict[Path, tuple[bool, ...]] = {}
    series, damaged = set(), []
    for file in files_of(folder):
        try:
            frames = read_frames(file)
        except InputError:  # which is reported when it is opened
            damaged.append(file)
            continue
        if not frames:
            continue
        files[file] = standing(frames)
        if frames[0].position:
            if frames[0].series in series:
                return [folder]
            series.add(frames[0].series)
    if has_inner or (files and list(files.values()).count(max(files.values())) > 1):
        return [*files, *damaged]
    return [folder] if files or damaged else []


def have_positions(files: Sequence[Path]) -> bool:
    return any(frame.position for file in files for frame in read_frames(file))


class DicomFrames(Source):
    """With one `scaling` for all frames it holds stored values, and otherwise real ones.

    Slices are XYZ, as ITK reads them and NIfTI stores them. A radiograph or a film has no place in the
    patient, and is YX, like the PNG files that its masks come in.
    """

    def __init__(self, frames: Sequence[Frame]) -> None:
        self._frames, first = frames, frames[0]
        self.uid = first.series
        self.files = tuple(dict.fromkeys(frame.path for frame in frames))
        self._rescales = len({frame.scaling for frame in frames}) > 1
        slope, intercept = first.scaling
        self.scaling = None if self._rescales or (slope, intercept) == (1, 0) else (slope, intercept)
        self.dtype = np.result_type(*{frame.dtype for frame in frames}, *[np.float32] * self._rescales)
        is_film = not first.position and first.seconds is not None
        self._along = "" if first.alone and not first.position else "T" if is_film else "Z"
        self.fortran = self._along == "Z"
        order = -1 if self.fortran else 1
        self.axes = (self._along + "YXC"[: len(first.shape)])[::order]
        self.shape = (*[len(frames)] * len(self._along), *first.shape)[::order]

    def fingerprint(self) -> str:
        return f"{files_fingerprint(self.files)} {[frame.index for frame in self._frames]}"

    def read(self, box: Box) -> np.ndarray:
        if not self._along:
            return next(self._planes(self._frames))[box]
        box = box[::-1] if self.fortran else box
        values = np.empty(extent(box), self.dtype)
        for at, plane in enumerate(self._planes(self._frames[box[0]])):
            values[at] = plane[box[1:]]
        return values.T if self.fortran else values

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        for at, plane in enumerate(self._planes(self._frames)):
            box = (*[slice(at, at + 1)] * len(self._along), *whole(plane.shape))
            values = plane.reshape(extent(box))
            yield (box[::-1], values.T) if self.fortran else (box, values)

    def _planes(self, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
        for _, group in groupby(frames, lambda frame: frame.path):
            of_one_file = list(group)
            for frame, values in zip(of_one_file, read_pixels(of_one_file), strict=True):
                slope, intercept = frame.scaling
                yield np.asarray(values * slope + intercept if self._rescales else values, self.dtype)
