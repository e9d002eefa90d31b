"""NIfTI-1 and NIfTI-2. nibabel handles the header; the values follow it in Fortran order."""

import gzip
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.compressed import gzip_or_none, read_bytes, values_in
from gpujobs.loaders.volumes.limits import check_length
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Header, Source, lengths
from gpujobs.loaders.volumes.units import METRES, SECONDS, Timing, millimetres
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec

_UNITS = {1: "meter", 2: "millimeter", 3: "micrometer"}
_TIME_UNITS = {0: None, 8: "second", 16: "millisecond", 24: "microsecond"}
_QOFFSET = ("qoffset_x", "qoffset_y", "qoffset_z")
_SROWS = ("srow_x", "srow_y", "srow_z")
_KEPT = ("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "pixdim", "xyzt_units", "toffset")
# nibabel reports the repairs that it makes to sloppy headers, which nobody can act on.
_QUIET = logging.Logger(__name__, logging.CRITICAL + 1)


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    nifti, codec = _parse(path)
    shape, dtype = tuple(map(int, nifti.get_data_shape())), nifti.get_data_dtype()
    axes, spacing = _axes(shape), (*map(float, nifti.get_zooms()[:3]), *[1.0] * (len(shape) - 3))
    if dtype.names:
        shape, axes, spacing = (len(dtype.names), *shape), "C" + axes.replace("C", "T"), (1.0, *spacing)
        dtype = np.dtype(np.uint8)
    offset = max(nifti.get_data_offset(), nifti.single_vox_offset)
    source = values_in(path, codec, offset, shape, dtype, True)
    if codec:
        _check_stream(path, offset + source.nbytes)
    slope, intercept = nifti.get_slope_inter()
    scaling = None if slope is None or (slope, intercept) == (1, 0) else (float(slope), float(intercept))
    unit = _UNITS.get(int(nifti["xyzt_units"]) & 7, "millimeter")
    style = {
        "nifti": 2 if isinstance(nifti, nibabel.Nifti2Header) else 1,
        "fields": {name: nifti[name].tolist() for name in (*_KEPT, *_QOFFSET, *_SROWS)},
    }
    header = Header(
        axes, lengths(_zooms(nifti, axes, spacing)), None, unit, scaling, _affine(nifti, unit), style
    )
    return source, replace(header, timing=_timing(nifti))


def _zooms(nifti: Any, axes: str, stated: tuple[float, ...]) -> list[float]:
    """The sform's where it disagrees with `pixdim`, which some programs leave at 1."""
    sizes = dict(zip("XYZ", np.linalg.norm(nifti.get_sform()[:3, :3], axis=0).tolist(), strict=True))
    pairs = zip((sizes.get(a) if nifti["sform_code"] else None for a in axes), stated, strict=True)
    return [size if size and abs(size - own) > 1e-3 * size else own for size, own in pairs]


def _timing(nifti: Any) -> Timing | None:
    """Of the fourth axis, unless its unit is a frequency."""
    if (code := int(nifti["xyzt_units"]) & 56) not in _TIME_UNITS or nifti["dim"][0] < 4:
        return None
    return Timing.checked(float(nifti["pixdim"][4]), float(nifti["toffset"]), _TIME_UNITS[code])


def _affine(nifti: Any, unit: str) -> tuple[float, ...] | None:
    if not (nifti["sform_code"] or nifti["qform_code"]):
        return None
    affine = nifti.get_best_affine()
    affine[:3] *= millimetres(unit)
    return tuple(affine.ravel().tolist())


def _parse(path: Path) -> tuple[Any, str | None]:
    """The header, and the file's codec."""
    codec = gzip_or_none(path)
    block = read_bytes(path, codec, 0, nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(block):
            header = kind(block[: kind.sizeof_hdr], check=False)
            header.check_fix(logger=_QUIET)
            return header, codec
    raise ValueError("it has no NIfTI header")


def _axes(shape: tuple[int, ...]) -> str:
    """A fourth axis is channels. With a fifth, the standard's meaning holds: time, then channels."""
    if len(shape) <= 4 or math.prod(shape[4:]) == 1:
        return "XYZC???"[: len(shape)]
    return ("XYZTC??" if shape[3] > 1 else "XYZ?C??")[: len(shape)]


def _check_stream(path: Path, needed: int) -> None:
    """gzip ends with its length. Only if that is wrong, as it also is for joined streams, is all read."""
    with open(path, "rb") as file:
        file.seek(-4, os.SEEK_END)
        if int.from_bytes(file.read(), "little") == needed % 2**32:
            return
    with gzip.open(path) as stream:
        check_length(path.name, needed, stream.seek(needed))


class NiftiWriter(FileWriter):
    holds_tables = False

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        if self.dtype.kind == "b" or self.dtype == np.float16:
            raise InputError(f"{out.name} can't hold {self.dtype}: choose uint8 or float32, or write .npy")
        self.packed = out.name.lower().endswith(".gz")
        rest = "".join(letter for letter in "TC" if letter in self.axes)
        self.stored_axes = (self.space.ljust(3, "0") if rest else self.space) + rest
        two = like.header.style.get("nifti") == 2 or max(self.shape) > np.iinfo(np.int16).max
        header = nibabel.Nifti2Header() if two else nibabel.Nifti1Header()
        header.set_data_shape(self.stored_shape)
        header.set_data_dtype(self.dtype)
        header.set_data_offset(header.single_vox_offset)
        header.set_slope_inter(1, 0)
        if "nifti" in like.header.style and like.keeps_space:
            _copy_frame(header, like.header.style["fields"], spec.origin)
        else:
            self._describe_frame(header)
            if self.timing:
                _describe_time(header, self.timing)
        self.header = header.binaryblock + bytes(4)

    def _describe_frame(self, header: Any) -> None:
        """The array keeps its order, and the affine says which of its axes is x, y and z."""
        affine = self.world_frame(self.space)
        if self.affine is not None or (self.spacing and self.unit in METRES):
            header.set_xyzt_units("mm")
        header.set_qform(_without_shear(affine), "aligned")
        header.set_sform(affine, "aligned")

    def _lay_out(self, path: Path) -> None:
        path.write_bytes(self.header)
        os.truncate(path, len(self.header) + self.nbytes)

    def _locate(self, path: Path) -> RawArray:
        header, _ = _parse(path)
        shape = tuple(map(int, header.get_data_shape()))
        return RawArray(path, header.get_data_offset(), shape, header.get_data_dtype(), fortran=True)


def _without_shear(affine: np.ndarray) -> np.ndarray:
    """A qform holds none. The slices keep their plane, as when ITK reads a series with a tilted gantry."""
    sizes, upright = np.linalg.norm(affine[:3, :3], axis=0), affine.copy()
    directions, shear = np.linalg.qr(affine[:3, :3] / sizes)
    if abs(np.triu(shear, 1)).max() > 1e-4:
        upright[:3, :3] = directions * np.copysign(sizes, np.diag(shear))
    return upright


def _describe_time(header: Any, timing: Timing) -> None:
    codes = {unit: code for code, unit in _TIME_UNITS.items()}
    unit = timing.unit if timing.unit in codes else "second" if timing.unit in SECONDS else None
    factor = SECONDS[timing.unit] / SECONDS[unit] if timing.unit and unit else 1
    header["pixdim"][4], header["toffset"] = timing.step * factor, timing.start * factor
    header["xyzt_units"] |= codes[unit]


def _copy_frame(header: Any, fields: dict[str, Any], origin: tuple[int, ...]) -> None:
    """Both transforms, bit for bit, each moved to the result's first voxel."""
    for name, value in fields.items():
        header[name] = value
    if not any(origin):
        return
    corner = np.array([*origin, *[0] * (3 - len(origin)), 1])
    if header["qform_code"]:
        for name, value in zip(_QOFFSET, header.get_qform() @ corner, strict=False):
            header[name] = value
    for name in _SROWS:
        header[name][3] = header[name] @ corner
