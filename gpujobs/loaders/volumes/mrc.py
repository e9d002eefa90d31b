"""MRC and CCP4 maps, with IMOD's additions. mrcfile describes the header; the values follow in C order."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from mrcfile import utils
from mrcfile.dtypes import HEADER_DTYPE

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.axes import SPACE
from gpujobs.loaders.volumes.boxes import blocks
from gpujobs.loaders.volumes.compressed import gzip_or_none, read_bytes, values_in
from gpujobs.loaders.volumes.moments import Moments
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Header, Source, lengths
from gpujobs.loaders.volumes.units import ratio
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import Directionless, FileWriter, ResultSpec
from gpujobs.log.files import sync

_STARTS, _ORDER = ("nxstart", "nystart", "nzstart"), ("mapc", "mapr", "maps")
"""Both go by columns, rows and sections. The cell and the origin go by X, Y and Z."""
_SAMPLES = ("mx", "my", "mz")
_KEPT = (*_STARTS, *_ORDER, *_SAMPLES, "cella", "cellb", "origin")
_IMOD_STAMP, _IMOD_PLACE = 1146047817, slice(152, 160)
_SIGNED_BYTES, _USUAL_ORIGIN, _HALF_BYTES = 1, 4, 16
_RGB_MODE, _IMAGES, _VOLUME, _VOLUMES = 16, 0, 1, 401
_STORED_AS = {"uint8": "u2", "int32": "f4", "uint32": "f4"}
"""Types that MRC lacks. A run refuses any number that float32 would round."""


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    codec = gzip_or_none(path)
    mrc, flags = _parse(read_bytes(path, codec, 0, HEADER_DTYPE.itemsize))
    shape, order = utils.data_shape_from_header(mrc), "".join("XYZ"[mrc[name] - 1] for name in _ORDER)
    axes = ("C" + order[::-1])[-len(shape) :]
    if mrc.mode == _RGB_MODE:
        shape, axes, dtype = (*shape, 3), axes.replace("C", "T") + "C", np.dtype(np.uint8)
    elif mrc.mode in (3, 101) or (flags or 0) & _HALF_BYTES:
        raise InputError(f"{path.name} holds complex or 4-bit values, which aren't read: save it as floats")
    elif mrc.mode == 0 and flags is not None and not flags & _SIGNED_BYTES:
        dtype = np.dtype(np.uint8)
    else:
        dtype = utils.data_dtype_from_header(mrc)
    source = values_in(path, codec, HEADER_DTYPE.itemsize + int(mrc.nsymbt), shape, dtype, False)
    style = {
        "mrc": {name: mrc[name].tolist() for name in _KEPT},
        "stack": int(mrc.ispg) == _IMAGES,
        "imod": flags,
    }
    if not np.allclose(mrc.cellb.tolist(), 90, atol=0.01) and all(mrc.cellb.tolist()):
        style["skewed"] = True
    sizes = dict(zip("XYZ", _voxel_size(mrc), strict=True))
    if not lengths([sizes[letter] for letter in order[:2]]):
        return source, Header(axes, style=style)
    sizes[order[2]] = sizes[order[2]] or sizes[order[0]]  # cameras leave out a depth
    origin = dict(zip("XYZ", np.multiply(mrc.origin.tolist(), _origin_sign(flags)).tolist(), strict=True))
    if not any(origin.values()):
        origin = {letter: int(mrc[name]) * sizes[letter] for letter, name in zip(order, _STARTS, strict=True)}
    spacing, offset = lengths(sizes.get(a, 1) for a in axes), tuple(origin.get(a, 0) + 0.0 for a in axes)
    return source, Header(axes, spacing, offset, "angstrom", style=style)


def _parse(block: bytes) -> tuple[Any, int | None]:
    """The header, and IMOD's flags if it has any. Many files have no machine stamp, or a wrong one."""
    if len(block) < HEADER_DTYPE.itemsize:
        raise ValueError("it has no MRC header")
    both = {order: np.frombuffer(bytearray(block), HEADER_DTYPE.newbyteorder(order)) for order in "<>"}
    fitting = [order for order, each in both.items() if sorted(each[list(_ORDER)].item()) == [1, 2, 3]]
    order = fitting[0] if fitting else utils.byte_order_from_machine_stamp(both["<"]["machst"][0])
    mrc = both[order].reshape(()).view(np.recarray)
    if mrc.nsymbt < 0:
        raise ValueError("it has no MRC header")
    if not fitting:
        mrc.mapc, mrc.mapr, mrc.maps = 1, 2, 3
    # Before the year 2000, other facts stood in the origin's place.
    if not bytes(mrc.map).startswith(b"MAP") or not np.isfinite(mrc.origin.tolist()).all():
        mrc.origin = 0, 0, 0
    stamp, flags = np.frombuffer(block[_IMOD_PLACE], f"{order}i4").tolist()
    return mrc, flags if stamp == _IMOD_STAMP else None


def _voxel_size(mrc: Any) -> list[float]:
    cell = zip(mrc.cella.tolist(), (int(mrc[name]) for name in _SAMPLES), strict=True)
    return [length / count if count > 0 else 0.0 for length, count in cell]


def _origin_sign(flags: int | None) -> int:
    """IMOD subtracts its origin, unless a flag says that it follows the others."""
    return 1 if flags is None or flags & _USUAL_ORIGIN else -1


class MrcWriter(Directionless, FileWriter):
    """Channels or time points make a stack of volumes."""

    holds_tables = False

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.dtype = np.dtype(_STORED_AS.get(self.dtype.name, self.dtype))
        if self.dtype.kind == "b" or self.dtype.itemsize > 4:
            raise InputError(f"{out.name} can't hold {self.dtype}: choose int16 or float32, or write .npy")
        rest, style = self.axes[: -len(self.space)], like.header.style
        if len(rest) > 1:
            raise InputError(f"{out.name} can't hold both time points and channels: write .nii or .ome.tif")
        self.packed, self.loses_time = out.name.lower().endswith(".gz"), like.header.timing is not None
        self.copies_frame = "mrc" in style and like.keeps_space
        space = self.space if self.copies_frame else self.ordered(SPACE)
        self.stored_axes = rest + space.rjust(3, "0")
        mrc = np.zeros((), HEADER_DTYPE).view(np.recarray)
        mrc.map, mrc.machst, mrc.nversion = b"MAP ", utils.machine_stamp_from_byte_order(), 20141
        mrc.mode, (*count, depth, mrc.ny, mrc.nx) = utils.mode_from_dtype(self.dtype), self.stored_shape
        images = len(space) == 2 or style.get("stack") or out.name.lower().endswith(".mrcs")
        mrc.nz, mrc.ispg = math.prod(count) * depth, _VOLUMES if rest else _IMAGES if images else _VOLUME
        if self.copies_frame:
            self._copy_frame(mrc, style)
        else:
            self._describe_frame(mrc, space)
        if rest or mrc.mz == 0:  # `mz` is also what divides a stack into volumes
            mrc.cella.z, mrc.mz = _voxel_size(mrc)[2] * depth, depth
        self.header = bytearray(mrc.tobytes())
        if self.copies_frame and style["imod"] is not None:
            flags = style["imod"] & _USUAL_ORIGIN | _SIGNED_BYTES
            self.header[_IMOD_PLACE] = np.array([_IMOD_STAMP, flags], "i4").tobytes()

    def _describe_frame(self, mrc: Any, space: str) -> None:
        places = [self.space.index(letter) for letter in reversed(space)]
        mrc.mapc, mrc.mapr, mrc.maps, mrc.cellb = 1, 2, 3, (90, 90, 90)
        counts = mrc.nx, mrc.ny, 1 if mrc.ispg == _IMAGES else self.stored_shape[-3]
        mrc.mx, mrc.my, mrc.mz = counts
        if self.spacing is None:
            mrc.nxstart, mrc.nystart, mrc.nzstart = (*(self.corner[axis] for axis in places), 0)[:3]
            return
        factor = ratio(self.unit, "angstrom")
        sizes, origin = ([each[axis] * factor for axis in places] for each in (self.spacing, self.offset))
        mrc.cella, mrc.origin = tuple(np.multiply((*sizes, sizes[0])[:3], counts)), (*origin, 0)[:3]

    def _copy_frame(self, mrc: Any, style: dict[str, Any]) -> None:
        """The input's cell, bit for bit. Programs differ in which of two origins they read."""
        for name, value in style["mrc"].items():
            mrc[name] = value
        moves, sizes = [*reversed(self.corner), 0], _voxel_size(mrc)
        has_origin = any(mrc.origin.tolist()) or (style["imod"] is not None and any(sizes))
        has_start = any(mrc[name] for name in _STARTS)
        for start, order, move in zip(_STARTS, _ORDER, moves, strict=False):
            axis = int(mrc[order]) - 1
            if has_origin and (any(style["mrc"]["origin"]) or not has_start):
                mrc.origin["xyz"[axis]] += move * sizes[axis] * _origin_sign(style["imod"])
            if has_start or not has_origin:
                mrc[start] += move

    def lost_geometry(self) -> str | None:
        lost = None if self.copies_frame else super().lost_geometry()
        if self.loses_time:
            return "time step; a .nii does" if self.straight else "orientation and time step; a .nii does"
        return lost

    def _lay_out(self, path: Path) -> None:
        path.write_bytes(self.header)
        os.truncate(path, len(self.header) + self.nbytes)

    def _locate(self, path: Path) -> RawArray:
        return RawArray(path, len(self.header), self.stored_shape, self.dtype)

    def finish(self) -> None:
        if self.path.exists():
            mrc = np.memmap(self.path, HEADER_DTYPE, "r+", shape=1)
            mrc["dmin"], mrc["dmax"], mrc["dmean"], mrc["rms"] = _statistics(self._raw.map())
            mrc.flush()
            sync(self.path)
        super().finish()


def _statistics(values: np.ndarray) -> tuple[float, ...]:
    """Viewers set their contrast by these. The standard's way to say "unknown" is to make them impossible."""
    found = sum((Moments.of(values[box]) for box in blocks(values.shape, 8)), Moments())
    if not found.count:
        return 0, -1, -2, -1
    return found.low, found.high, found.mean, math.sqrt(found.squares / found.count)
