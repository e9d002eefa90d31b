"""Where a volume's values come from, and what its file says about them."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import GpujobsError, InputError
from gpujobs.loaders.volumes.boxes import Box, blocks
from gpujobs.loaders.volumes.units import Timing
from gpujobs.log.stored import Keyed, read_record

OWN_KEY, OWN_VERSION = "gpujobs", 1


@dataclass(frozen=True)
class Header(Keyed):
    """`axes`, `spacing` and `offset` have one entry for each stored axis."""

    KEY = "Header(axes, spacing, offset, unit, scaling, affine, style)"

    axes: str | None = None
    spacing: tuple[float, ...] | None = None
    offset: tuple[float, ...] | None = None
    unit: str | None = None
    """The unit of length, as OME-Zarr spells it: "micrometer"."""
    scaling: tuple[float, float] | None = None
    """The slope and intercept that turn stored values into real ones."""
    affine: tuple[float, ...] | None = None
    """Four rows of four, from the spatial axes' indices to RAS millimetres."""
    style: dict[str, Any] = field(default_factory=dict)
    """What a result in the same format should repeat, under keys that belong to the format's module."""
    missing: tuple[float, ...] = ()
    """The stored values that stand for no value."""
    valid: tuple[Any, ...] | None = None
    """The least and the greatest stored value that are no such marks. Either may be None."""
    timing: Timing | None = None
    resolution: tuple[Any, ...] | None = field(default=None, repr=False)
    """A plain TIFF's three resolution tags, which a TIFF result repeats."""

    @property
    def marks_missing(self) -> bool:
        return bool(self.missing or self.valid)


class Source(ABC):
    """A stored array. Unless it is `direct`, it is copied to a plain file before workers read it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran: bool = False
    chunks: tuple[int, ...] | None = None
    files: tuple[Path, ...] = ()
    """Those that it is read from, if it is made of several."""
    uid: str = ""
    """A name that the file states for itself, as a DICOM series does."""

    @property
    def direct(self) -> bool:
        """Whether it pickles small, and any process can read a box at little more than the box's cost."""
        return False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, box: Box) -> np.ndarray: ...

    def as_labels(self) -> "Source":
        """The same array, unless it holds other numbers when it is taken for a label map."""
        return self

    def fingerprint(self) -> str:
        """Changes when the values do. A file has quicker ways than this hash of them all."""
        digest = hashlib.sha256()
        for _, values in self.read_blocks():
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()

    def remote_stamp(self) -> str:
        """Changes when a remote store does. Empty where that can't be known."""
        return ""

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        """All the values, a bounded block at a time."""
        for box in blocks(self.shape, self.dtype.itemsize, self.chunks):
            yield box, self.read(box)


def lengths(values: Iterable[Any]) -> tuple[float, ...] | None:
    """A file's spacing, or None if it can't be one. Bad metadata is no reason to refuse good voxels."""
    try:
        sizes = tuple(map(float, values))
    except (TypeError, ValueError):
        return None
    return sizes if sizes and all(0 < size < math.inf for size in sizes) else None


def own_header(own: dict[str, Any]) -> Header:
    """From the attribute in which our Zarr and HDF5 results keep their geometry."""
    offset, affine = (tuple(own[name]) if own.get(name) else None for name in ("offset", "affine"))
    timing = read_record(Timing, own["timing"]) if own.get("timing") else None
    return Header(
        None, lengths(own.get("spacing") or ()), offset, own.get("unit"), None, affine, timing=timing
    )


class DatasetChoiceError(InputError):
    """It isn't clear which of a file's arrays is meant."""

    def __init__(self, message: str, problem: str = "") -> None:
        super().__init__(message)
        self.problem = problem
        """The message without its advice."""


def choose_dataset(name: str, shapes: dict[str, tuple[int, ...]], dataset: str | None) -> str:
    """The array that the user asked for, or the only image, of a file that can hold several."""
    if dataset is not None and (wanted := str(dataset).strip("/")) in shapes:
        return wanted
    images = [key for key, shape in shapes.items() if len(shape) >= 2] or list(shapes)
    if not images:
        raise InputError(f"{name} holds no array")
    if dataset is None and len(images) == 1:
        return images[0]
    listed = ", ".join(f"{key} {shapes[key]}" for key in images[:8]) + (", ..." if images[8:] else "")
    problem = f"{name} holds several arrays" if dataset is None else f"{name} has no array {dataset!r}"
    raise DatasetChoiceError(f"{problem}: choose with --dataset from {listed}", problem)


def brief(error: Exception) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Each library has its own exceptions for a damaged file. Users get one, with the file's name."""
    try:
        yield
    except (GpujobsError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError | PermissionError) and error.strerror:
            raise InputError(f"{name} can't be read: {error.strerror}") from error
        raise InputError(
            f"{name} is damaged, cut short or not what its suffix says: {brief(error)}"
        ) from error
