"""FreeSurfer's MGH, and MGZ, which is that in gzip. nibabel handles the header."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.compressed import gzip_or_none, read_bytes, values_in
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.units import Timing
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.world import RAS, placed
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec

_TYPES = ("uint8", "int16", "uint16", "int32", "float32")


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    codec = gzip_or_none(path)
    block = read_bytes(path, codec, 0, header_dtype.itemsize)
    mgh = MGHHeader(block, check=False)
    if int(mgh["version"]) & 0xFF != 1:  # FreeSurfer keeps a file's purpose in the higher bytes
        raise ValueError("it has no MGH header")
    source = values_in(path, codec, DATA_OFFSET, mgh.get_data_shape(), mgh.get_data_dtype(), True)
    affine = mgh.get_affine()
    header = placed("XYZC"[: len(source.shape)], affine[:3, :3].T, affine[:3, 3], RAS)
    if len(source.shape) == 4:  # the time step follows the values, so it is fetched only where it counts
        mgh = MGHHeader(block + read_bytes(path, codec, DATA_OFFSET + source.nbytes, 4), check=False)
        header = replace(header, timing=Timing.checked(float(mgh["tr"]), 0, "millisecond"))
    return source, header


class MghWriter(FileWriter):
    """As in NIfTI, the array keeps its order, and the affine says which of its axes is x, y and z."""

    holds_tables = False

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.dtype = np.dtype(np.int16) if self.dtype == np.int8 else self.dtype
        if self.dtype.name not in _TYPES:
            raise InputError(f"{out.name} can't hold {self.dtype}: choose int32 or float32, or write .nii")
        rest = self.axes[: -len(self.space)]
        if len(rest) > 1:
            raise InputError(f"{out.name} can't hold both time points and channels: write .nii")
        self.packed = not out.name.lower().endswith(".mgh")
        self.stored_axes = self.space.ljust(3, "0") + rest
        self.first_frame = like.header.timing.start if like.header.timing else 0
        header = MGHHeader()
        header.set_data_shape(self.stored_shape)
        header.set_data_dtype(self.dtype)
        frame = self.world_frame(self.space)
        header["delta"] = sizes = np.linalg.norm(frame[:3, :3], axis=0)
        header["Mdc"] = (frame[:3, :3] / sizes).T
        header["Pxyz_c"] = (frame @ [*np.divide(self.stored_shape[:3], 2), 1])[:3]
        header["tr"] = 1000 * self.timing.in_seconds()[0] if self.timing else 0
        self.header = header.binaryblock

    def lost_geometry(self) -> str | None:
        return super().lost_geometry() or (
            "time of the first frame; a .nii does" if self.first_frame else None
        )

    def _lay_out(self, path: Path) -> None:
        header = MGHHeader(self.header)
        with open(path, "wb") as file:
            header.writehdr_to(file)
            header.writeftr_to(file)

    def _locate(self, path: Path) -> RawArray:
        return RawArray(path, DATA_OFFSET, self.stored_shape, self.dtype.newbyteorder(">"), fortran=True)
