"""A result while it is being written: under a hidden name, open to many writers."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes import npy
from gpujobs.loaders.volumes.axes import arrange, spatial
from gpujobs.loaders.volumes.boxes import Box, explicit, extent
from gpujobs.loaders.volumes.compressed import values_in, write_gzip
from gpujobs.loaders.volumes.coordinates import voxel_size_attributes
from gpujobs.loaders.volumes.lazy import LazyArray
from gpujobs.loaders.volumes.raw import RawArray, reserve
from gpujobs.loaders.volumes.source import OWN_VERSION
from gpujobs.loaders.volumes.units import METRES, millimetres
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.log.files import PARTIAL_SUFFIX, sync
from gpujobs.log.stored import folder_stamp, result_stamp


@dataclass(frozen=True)
class ResultSpec:
    shape: tuple[int, ...]
    """The spatial axes, or all of (N, ...) for a table."""
    dtype: Any
    channels: int | None = None
    times: int | None = None
    origin: tuple[int, ...] = ()
    """Where the result's first voxel lies in the input."""
    table: bool = False
    whole: bool = False
    """Whether the values are labels or the like, which a lossy format would ruin."""


class Writer(ABC):
    """Constructing one touches no file. It pickles small, and every copy writes to the same result."""

    holds_tables = True

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        self.out = Path(os.path.realpath(out))
        self.dtype = np.dtype(spec.dtype).newbyteorder("=")
        self.table = spec.table
        self.space = "" if spec.table else like.spatial_axes
        leading = {} if spec.table else {"T": spec.times, "C": spec.channels}
        leading = {letter: length for letter, length in leading.items() if length is not None}
        self.axes = "".join(leading) + self.space
        self.shape = tuple(int(length or 0) for length in (*leading.values(), *spec.shape))
        self.stored_axes = self.axes
        named = like.header.axes if like.keeps_space and not spec.table else None
        self.names = dict(zip(self.space, spatial(named), strict=True)) if named else {}
        """What the input's file calls the spatial axes, if it names them."""
        self.corner = spec.origin or (0,) * len(self.space)
        self.spacing, self.offset = _placement(like, spec)
        self.unit, self.affine = like.header.unit, _moved_affine(like, spec)
        self.timing = like.header.timing if "T" in self.axes else None
        self.repeated = voxel_size_attributes(like.header, self.spacing, self.offset)
        self._special = _special_geometry(like.header.style)
        # Fifty characters of any script leave room for the rest in a name's 255 bytes.
        self.path = self.out.with_name(f".{self.out.name[:50]}.{token}{PARTIAL_SUFFIX}")
        self.paths = [self.path]
        self.beside: list[Path] = []
        """The finished result's other files."""
        if self.table and not self.holds_tables:
            raise InputError(f"{out.name} is an image file, but positions give a table: write .csv or .npy")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_shape(self) -> tuple[int, ...]:
        if self.table:
            return self.shape
        return tuple(self.shape[self.axes.index(a)] if a in self.axes else 1 for a in self.stored_axes)

    def lost_geometry(self) -> str | None:
        """What the user would miss of the input's, in words. Nobody looks for any in NumPy's files."""
        return None if self.table or self.out.suffix.lower() in (".npy", ".npz") else self._special

    def ordered(self, order: str) -> str:
        """The spatial axes for a format that has them in a fixed `order`. Unnamed ones stay as they are."""
        return "".join(sorted(self.names, key=lambda letter: order.index(self.names[letter]))) or self.space

    def world_frame(self, space: str, lps: bool = False) -> np.ndarray:
        """From indices along the axes `space` to millimetres, which are RAS unless `lps`.

        A volume that has no place in a body keeps its own x, y and z, with their signs.
        """
        rank = len(space)
        if self.affine is not None:
            frame = np.reshape(self.affine, (4, 4)) * ([[-1], [-1], [1], [1]] if lps else 1) + 0.0
        elif self.spacing is None:
            frame = np.eye(4)
            frame[:rank, 3] = [self.corner[self.space.index(letter)] for letter in space]
            return frame
        else:
            letters = "".join(self.names.values()) or self.space
            world = ["XYZ".index(letter) for letter in dict.fromkeys(letters + "XYZ")]
            frame = np.diag([0.0, 0, 0, 1])
            frame[world, range(3)] = (*np.multiply(self.spacing, millimetres(self.unit)), 1)[:3]
            frame[world[:rank], 3] = np.multiply(self.offset, millimetres(self.unit))
        return frame[:, [*map(self.space.index, space), *range(rank, 4)]]

    def for_all_axes(self) -> tuple[list[float], list[float]]:
        """The spacing and the offset, with those of time and channels too."""
        places = dict(zip(self.space, zip(self.spacing or (), self.offset or (), strict=True), strict=False))
        places |= {"T": (self.timing.step, self.timing.start)} if self.timing else {}
        pairs = [places.get(letter, (1.0, 0.0)) for letter in self.axes]
        return [step for step, _ in pairs], [start for _, start in pairs]

    def own_attribute(self) -> dict[str, Any]:
        """All the geometry, for a format that has no standard place for it. `own_header` reads it."""
        spacing, offset = self.for_all_axes() if self.spacing or self.affine else (None, None)
        geometry = {"spacing": spacing, "offset": offset, "unit": self.unit, "affine": self.affine}
        return {"version": OWN_VERSION, **geometry} | ({"timing": asdict(self.timing)} if self.timing else {})

    def write(self, box: Box | np.ndarray, values: np.ndarray, time: int = 0) -> None:
        """Store (K, *box) values, or a table's rows. Other processes may be writing other boxes."""
        if self.table:
            rows = np.arange(*box[0].indices(self.shape[0])) if isinstance(box, tuple) else np.asarray(box)
            self._write_rows(rows, values.reshape(len(rows), *self.shape[1:]))
            return
        box = explicit(tuple(box), self.shape[-len(self.space) :])
        lengths = dict(zip(self.axes, self.shape, strict=True))
        if values.shape != (lengths.get("C", 1), *extent(box)) or not 0 <= time < lengths.get("T", 1):
            raise ValueError(f"values {values.shape} don't fit {box} at time {time} of a result {self.shape}")
        parts = dict(zip(self.space, box, strict=True), T=slice(time, time + 1), C=slice(0, len(values)))
        stored = tuple(parts.get(letter, slice(0, 1)) for letter in self.stored_axes)
        self._write_box(stored, arrange(values, "C" + self.space, self.stored_axes))

    def boxes_to_assemble(self) -> Iterable[Box]:
        """Where what was written has yet to be made into the result's chunks, after `make_room`."""
        return ()

    def count_pieces(self) -> int:
        """Of which those chunks will be made."""
        return 0

    def make_room(self, *, begun: bool) -> bool:
        """Remove an older result, unless chunks were `begun` and are still there. Says whether they are."""
        return begun

    def assemble(self, box: Box) -> None:
        """Other processes may be assembling other boxes."""
        raise NotImplementedError

    def can_finish(self) -> bool:
        """Whether a partial result that was whole is still there."""
        return self.exists()

    def stamp(self) -> list[Any] | None:
        """Identifies what now has the result's name."""
        return result_stamp(self.out)

    def contents(self) -> list[str]:
        """Identifies what is inside that, if it is a folder."""
        return [folder_stamp(self.out)[0]] if self.out.is_dir() else []

    def create_levels(self) -> list[Iterable[Box]]:
        """Make a pyramid's smaller levels, where the format has one. Returns each level's boxes to fill."""
        return []

    def downsample(self, level: int, box: Box) -> None:
        """Fill one of those boxes from the level before. Other processes may be filling other boxes."""
        raise NotImplementedError

    @abstractmethod
    def _write_box(self, box: Box, values: np.ndarray) -> None: ...

    @abstractmethod
    def _write_rows(self, rows: np.ndarray, values: np.ndarray) -> None: ...

    @abstractmethod
    def disk_needs(self) -> list[tuple[Path, int]]:
        """Existing folders, and the bytes still to be allocated in each."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether an earlier attempt left a partial result that can be continued."""

    @abstractmethod
    def create(self) -> None:
        """Start again from zeros."""

    @abstractmethod
    def sync(self) -> None:
        """Wait until what was written is on the disk."""

    @abstractmethod
    def peek(self) -> Any:
        """What was written so far, like `open_finished`. It is quick even for a format that gets packed."""

    @abstractmethod
    def finish(self) -> None:
        """Put the result under its name in one step. It can be repeated after a kill."""

    @abstractmethod
    def open_finished(self) -> Any:
        """The finished result as a lazy, read-only array: ([T,] [K,] *spatial)."""

    @abstractmethod
    def discard(self) -> None: ...


def _special_geometry(style: dict[str, Any]) -> str | None:
    if "geotiff" in style:
        return "place on the map; a .tif with the same axes does"
    if "skewed" in style:
        return "cell angles; an .mrc does"
    if style.get("coordinates") is False:
        return "coordinates; " + ("an .h5 does" if "hdf5" in style else "take them from the input")
    return None


def _placement(like: Volume, spec: ResultSpec) -> tuple[Any, Any]:
    """The result's spacing and the place of its first voxel, where the input has them."""
    if like.spacing is None or spec.table:
        return None, None
    zeros = (0,) * len(like.shape)
    moves = zip(
        like.offset or _offset_in_affine(like) or zeros, spec.origin or zeros, like.spacing, strict=True
    )
    return like.spacing, tuple(float(start + index * step) for start, index, step in moves)


def _offset_in_affine(like: Volume) -> list[float] | None:
    """The first voxel's place, measured along the array's own axes: a flipped one counts backwards."""
    affine = like.affine
    if affine is None or like.header.unit not in METRES:
        return None
    steps = affine[:3, : len(like.shape)]
    voxels = np.linalg.pinv(np.nan_to_num(steps)) @ affine[:3, 3]
    return (voxels * like.spacing).round(9).tolist()


def _moved_affine(like: Volume, spec: ResultSpec) -> list[float] | None:
    affine = like.affine
    if affine is None or spec.table:
        return None
    if not (np.isfinite(affine).all() and affine[:3, : len(like.shape)].any(axis=0).all()):
        return None  # a header that was never filled in, whose voxel sizes may still be good
    affine[:, 3] += affine[:, : len(spec.origin)] @ np.array(spec.origin, float)
    return affine.ravel().tolist()


class Directionless(Writer):
    """For a format whose axes are Z, Y and X in this order, and have sizes but no directions."""

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.straight = True
        """Whether sizes and an origin say all that the affine does."""
        if self.affine is not None:
            frame, rank = np.reshape(self.affine, (4, 4)), len(self.space)
            steps = frame[:3, :rank]
            along = steps > (1 - 1e-10) * np.linalg.norm(steps, axis=0)
            self.straight = bool((along[:rank].sum(axis=1) == 1).all() and not frame[rank:3, 3].any())
            if self.straight:  # as a NIfTI made from a stack is, whose first axis is z
                self.names = dict(zip(self.space, ("XYZ"[i] for i in along.argmax(axis=0)), strict=True))

    def lost_geometry(self) -> str | None:
        return super().lost_geometry() if self.straight else "orientation; a .nii or .nrrd does"


class FileWriter(Writer):
    """One file whose values are uncompressed and are written in place: a .npy, unless overridden."""

    packed = False
    """Whether `_pack` has to turn the partial file into the final one: with gzip, unless overridden."""

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.temporary = self.path.with_suffix(f".new{PARTIAL_SUFFIX}")
        self.paths.append(self.temporary)

    def _lay_out(self, path: Path) -> None:
        """Write a file of the full length whose values are zero."""
        npy.create(path, self.shape, self.dtype)

    def _locate(self, path: Path) -> RawArray:
        with open(path, "rb") as file:
            return RawArray(path, *npy.parse_header(file))

    def _pack(self, destination: Path) -> None:
        write_gzip(self.path, destination)

    @cached_property
    def _raw(self) -> RawArray:
        return self._locate(self.path)

    def _write_box(self, box: Box, values: np.ndarray) -> None:
        self._raw.write(box, values)

    def _write_rows(self, rows: np.ndarray, values: np.ndarray) -> None:
        self._raw.write_rows(rows, values)

    def disk_needs(self) -> list[tuple[Path, int]]:
        folder = next(folder for folder in self.path.parents if folder.exists())
        return [(folder, self.nbytes * (self.packed + (not self.exists())))]

    def exists(self) -> bool:
        try:
            raw, size = self._locate(self.path), self.path.stat().st_size
        except Exception:  # Whatever a library makes of a missing or damaged file, we start again.
            return False
        fits = (raw.shape, raw.dtype.newbyteorder("=")) == (self.stored_shape, self.dtype)
        return fits and size >= raw.end

    def create(self) -> None:
        self.discard()
        try:
            self._lay_out(self.temporary)
            reserve(self.temporary)
            os.replace(self.temporary, self.path)
        finally:
            self.temporary.unlink(missing_ok=True)
        self._raw = self._locate(self.path)

    def sync(self) -> None:
        sync(self.path)

    def peek(self) -> Any:
        return self._arranged(self._raw)

    def _arranged(self, raw: RawArray) -> np.ndarray:
        return arrange(raw.map(), self.stored_axes, self.axes)

    def finish(self) -> None:
        if self.path.exists() and self.packed:
            try:
                self._pack(self.temporary)
                sync(self.temporary)
                os.replace(self.temporary, self.out)
            finally:
                self.temporary.unlink(missing_ok=True)
            self.discard()
        elif self.path.exists():
            os.replace(self.path, self.out)

    def open_finished(self) -> Any:
        raw = self._locate(self.out)
        if self.packed:
            stream = values_in(self.out, "gzip", raw.offset, raw.shape, raw.dtype, raw.fortran)
            return LazyArray(stream, self.stored_axes, self.axes)
        return self._arranged(raw)

    def discard(self) -> None:
        for path in self.paths:
            path.unlink(missing_ok=True)
