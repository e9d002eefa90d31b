"""One DICOM file: what it says of each of its frames, and their pixels. pydicom does the parsing."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut, apply_modality_lut, iter_pixels
from pydicom.pixels.utils import pixel_dtype

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.dicom_codecs import plugin_for
from gpujobs.loaders.volumes.source import lengths, reading
from gpujobs.log.stored import Stamp, check_unchanged, stamp_of

VARIANTS = {
    "echo time": ("EffectiveEchoTime", "EchoTime"),
    "echo": ("EchoNumbers",),
    "image type": ("FrameType", "ImageType"),
    "b-value": ("DiffusionBValue",),
    "time point": ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    "trigger time": ("NominalCardiacTriggerDelayTime", "TriggerTime"),
    "segment": ("ReferencedSegmentNumber",),
    "stack": ("StackID",),
    "acquisition": ("AcquisitionNumber",),
    "frame time": ("FrameReferenceTime",),
}
"""What may tell apart the images of one series at one position, and the attributes that say it."""
_MEASURED = ("CT", "PT", "NM", "RTDOSE")
"""Their values have units, however they are shown."""
_UNSTATED = {
    (True, True): pydicom.uid.ImplicitVRLittleEndian,
    (False, True): pydicom.uid.ExplicitVRLittleEndian,
    (False, False): pydicom.uid.ExplicitVRBigEndian,
}
_WARNINGS = threading.Lock()


@dataclass(frozen=True, slots=True)
class Frame:
    path: Path
    stamp: Stamp
    index: int
    alone: bool
    """Whether it is its file's only frame."""
    series: str
    number: str
    description: str
    modality: str
    image_type: tuple[str, ...]
    shape: tuple[int, ...]
    """Rows, columns, and three colours if it has them."""
    dtype: np.dtype
    inverted: bool
    """Whether low values are shown as white, so that `scaling` turns them over, as ITK does."""
    scaling: tuple[float, ...]
    position: tuple[float, ...] | None
    """Of its first pixel, in LPS millimetres."""
    cosines: tuple[float, ...] | None
    """The direction of a row, and then of a column."""
    pixel: tuple[float, ...] | None
    """The distance between rows, and then between columns."""
    thickness: float | None
    seconds: float | None
    """From one frame to the next, in a film."""
    variants: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.path.name if self.alone else f"frame {self.index + 1} of {self.path.name}"


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    """pydicom warns of each breach of the standard, which few files are without. Filters are global."""
    with reading(path.name), _WARNINGS, warnings.catch_warnings(action="ignore"):
        yield


def read_frames(path: Path) -> list[Frame]:
    """None for a report, a DICOMDIR or anything else that is no image."""
    with _parsing(path), open(path, "rb") as file:
        stamp = stamp_of(path)
        data = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        kind = data.file_meta.get("MediaStorageSOPClassUID") or data.get("SOPClassUID")
        if not data.get("Rows") or "SpectroscopyData" in data:
            # Were a damaged slice passed over, the volume might just end early.
            if not kind or "Image Storage" in kind.name or not len(data):
                raise ValueError("it has no DICOM image header")
            return []
        if "TotalPixelMatrixColumns" in data:
            raise InputError(f"{path.name} is a tiled slide: convert it to OME-TIFF or OME-Zarr")
        if not 0 < (count := int(data.get("NumberOfFrames") or 1)) <= stamp[0]:
            raise ValueError(f"it claims {count} frames")
        return list(_frames(path, stamp, data, count))


def _frames(path: Path, stamp: Stamp, data: Any, count: int) -> Iterator[Frame]:
    shared = _flattened((data.get("SharedFunctionalGroupsSequence") or [()])[0])
    own = data.get("PerFrameFunctionalGroupsSequence") or [()] * count
    shape, dtype = _layout(data)
    is_plain = len(shape) == 2 and not data.get("ModalityLUTSequence")
    inverted = is_plain and data.get("PhotometricInterpretation") == "MONOCHROME1"
    inverted &= dtype.kind != "f" and data.get("Modality") not in _MEASURED
    for index in range(count):
        facts = _Facts(_flattened(own[index]), shared, data)
        cosines = facts.numbers(6, "ImageOrientationPatient")
        cosines = cosines if cosines and np.cross(cosines[:3], cosines[3:]).any() else None
        (slope,) = facts.numbers(1, "RescaleSlope", "DoseGridScaling") or (1.0,)
        slope = slope or 1.0  # some programs write 0 for none, and ITK reads it so
        (intercept,) = facts.numbers(1, "RescaleIntercept") or (0.0,)
        if inverted:
            top = -1 if dtype.kind == "i" else 2**data.BitsStored - 1
            slope, intercept = -slope, intercept + slope * top
        between = facts.numbers(1, "SpacingBetweenSlices", "SliceThickness")
        frame_time = facts.numbers(1, "FrameTime") or (0.0,) * ("FrameTimeVector" in data)
        yield Frame(
            path,
            stamp,
            index,
            alone=count == 1,
            series=facts.text("SeriesInstanceUID"),
            number=facts.text("SeriesNumber"),
            description=facts.text("SeriesDescription"),
            modality=facts.text("Modality"),
            image_type=tuple(facts.text("ImageType").upper().split("\\")),
            shape=shape,
            dtype=dtype,
            inverted=inverted,
            scaling=(slope, intercept) if is_plain else (1.0, 0.0),
            position=cosines and _position(facts, cosines, index, count),
            cosines=cosines,
            pixel=lengths(facts.numbers(2, "PixelSpacing", "ImagerPixelSpacing") or ()),
            thickness=abs(between[0]) if between else None,
            seconds=frame_time[0] / 1000 if frame_time else None,
            variants=tuple(facts.text(*keywords) for keywords in VARIANTS.values()),
        )


def _layout(data: Any) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type of what `read_pixels` gives."""
    shape = int(data.Rows), int(data.Columns)
    if data.get("PhotometricInterpretation") == "PALETTE COLOR":
        return (*shape, 3), apply_color_lut(np.zeros((1, 1), np.uint8), data).dtype
    if data.get("ModalityLUTSequence"):
        return shape, np.dtype(np.uint16)
    _state_syntax(data)
    # Only floats have no sign to state.
    dtype = pixel_dtype(data, as_float="PixelRepresentation" not in data).newbyteorder("=")
    return (*shape, samples) if (samples := data.get("SamplesPerPixel") or 1) > 1 else shape, dtype


def _state_syntax(data: Any) -> None:
    """Old files lack the part that names their encoding, which pydicom has worked out by now."""
    if not data.file_meta.get("TransferSyntaxUID"):
        data.file_meta.TransferSyntaxUID = _UNSTATED[data.original_encoding]


def _flattened(groups: Any) -> dict[str, Any]:
    """The attributes in an enhanced file's functional groups. Private groups repeat some, in other senses."""
    items = (each.value[0] for each in groups if each.VR == "SQ" and each.value and not each.is_private)
    return {element.keyword: element.value for item in items for element in item}


class _Facts:
    """A frame's attributes: its own, then those that all frames share, then the file's."""

    def __init__(self, own: dict[str, Any], shared: dict[str, Any], data: Any) -> None:
        self.own, self._places = own, (own, shared, data)

    def values(self, *keywords: str) -> list[Any]:
        for value in (place.get(keyword) for place in self._places for keyword in keywords):
            if value is not None and value != "":
                return list(value) if isinstance(value, list | pydicom.multival.MultiValue) else [value]
        return []

    def text(self, *keywords: str) -> str:
        return "\\".join(f"{v:g}" if isinstance(v, float) else str(v) for v in self.values(*keywords))

    def numbers(self, count: int, *keywords: str) -> tuple[float, ...] | None:
        values = self.values(*keywords)
        if len(values) != count or "" in values or None in values:
            return None
        if not np.isfinite(numbers := tuple(map(float, values))).all():
            raise ValueError(f"its {keywords[0]} is {numbers}")
        return numbers


def _position(facts: _Facts, cosines: tuple[float, ...], index: int, count: int) -> tuple[float, ...] | None:
    position = facts.numbers(3, "ImagePositionPatient")
    if position is None or count == 1 or "ImagePositionPatient" in facts.own:
        return position
    if not (offsets := facts.numbers(count, "GridFrameOffsetVector")):  # as a dose grid has
        return None
    return tuple((position + (offsets[index] - offsets[0]) * np.cross(cosines[:3], cosines[3:])).tolist())


def read_pixels(frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """The values of some frames of one file, before their rescaling."""
    first = frames[0]
    with _parsing(first.path):
        check_unchanged(first.path, first.stamp)
        data = pydicom.dcmread(first.path, stop_before_pixels=not first.alone, force=True)
        _state_syntax(data)
        syntax = data.file_meta.TransferSyntaxUID
        # Given a path, pydicom reads just the frames that are wanted, but only from a regular file.
        streamed = not first.alone and data.preamble and syntax != pydicom.uid.DeflatedExplicitVRLittleEndian
        if not (streamed or first.alone):
            data = pydicom.dcmread(first.path, force=True)
            _state_syntax(data)
        plugin = plugin_for(syntax, data.get("SamplesPerPixel") or 1)
    indices = [frame.index for frame in frames]
    with closing(
        iter_pixels(first.path if streamed else data, indices=indices, decoding_plugin=plugin)
    ) as pixels:
        for frame in frames:
            with _parsing(frame.path):
                values = _decoded(pixels, frame, syntax)
                if data.get("PhotometricInterpretation") == "PALETTE COLOR":
                    values = apply_color_lut(values, data)[..., :3]
                elif data.get("ModalityLUTSequence"):
                    values = apply_modality_lut(values, data)
                values = values.reshape(frame.shape)
                check_unchanged(frame.path, frame.stamp)
            yield values


def _decoded(pixels: Iterator[np.ndarray], frame: Frame, syntax: Any) -> np.ndarray:
    try:
        return next(pixels)
    except NotImplementedError:
        raise InputError(
            f"{frame.path.name} is compressed as {syntax.name}, which can't be read: export it uncompressed"
        ) from None
    except RuntimeError as error:  # whose last line is the decoder's own
        raise ValueError(str(error).splitlines()[-1].partition(": ")[2] or error) from error
