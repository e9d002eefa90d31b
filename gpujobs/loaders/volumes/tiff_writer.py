"""Writing TIFF: uncompressed and contiguous, so that workers fill it in place."""

import math
import uuid
from pathlib import Path
from typing import Any

import tifffile

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.tiff import SYMBOLS
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec

_IMAGEJ_TYPES = {"uint8", "uint16", "float32"}
_OME_TYPES = _IMAGEJ_TYPES | {"int8", "int16", "int32", "uint32", "float64"}
_PAGE_HEADER_BYTES = 512


class TiffWriter(FileWriter):
    """An ImageJ input gives an ImageJ result, any other OME-TIFF. What they can't hold is a plain stack."""

    holds_tables = False

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        named_ome = ".ome." in out.name.lower()
        if self.dtype.kind == "b" or (named_ome and self.dtype.name not in _OME_TYPES):
            raise InputError(f"{out.name} can't hold {self.dtype}: choose another dtype, or write .npy")
        self.big = self.nbytes + math.prod(self.shape[:-2]) * _PAGE_HEADER_BYTES > 2**32 - 2**25
        self.big |= out.suffix.lower() == ".btf"
        # The array keeps its order, and TIFF always calls the last two axes Y and X.
        self.letters = dict(zip(self.space, "ZYX"[-len(self.space) :], strict=True))
        # Readers of the other two kinds drop axes of length 1.
        if not named_ome and (1 in self.shape or self.dtype.name not in _OME_TYPES):
            self.kind = "plain"
        elif like.header.style.get("tiff") == "imagej" and self._suits_imagej() and not named_ome:
            self.kind = "imagej"
            self.stored_axes = "".join(
                a for a in ("T", *self.space[:-2], "C", *self.space[-2:]) if a in self.axes
            )
        else:
            self.kind = "ome"

    def _suits_imagej(self) -> bool:
        return self.dtype.name in _IMAGEJ_TYPES and not self.big

    def _lay_out(self, path: Path) -> None:
        metadata: dict[str, Any] = {"axes": "".join(self.letters.get(a, a) for a in self.stored_axes)}
        sizes = dict(zip(self.letters.values(), self.spacing or (), strict=False))
        symbol, resolution = SYMBOLS.get(self.unit or ""), None
        if self.kind == "ome":
            # tifffile would draw a random one, and equal results should be equal files.
            metadata["UUID"] = str(uuid.uuid5(uuid.NAMESPACE_OID, repr((self.shape, self.dtype.name, sizes))))
            for letter, size in sizes.items():
                metadata |= {f"PhysicalSize{letter}": size, f"PhysicalSize{letter}Unit": symbol or "pixel"}
        elif sizes:
            resolution = 1 / sizes["X"], 1 / sizes["Y"]
            metadata["unit"] = (symbol or "pixel").replace("\u00b5", "u")
            metadata |= {"spacing": sizes["Z"]} if "Z" in sizes else {}
        kind = {"bigtiff": self.big, "imagej": self.kind == "imagej", "ome": self.kind == "ome"}
        with tifffile.TiffWriter(path, **kind) as writer:
            writer.write(
                shape=self.stored_shape,
                dtype=self.dtype,
                photometric="minisblack",
                metadata=metadata,
                resolution=resolution,
                resolutionunit="none",
            )

    def _locate(self, path: Path) -> RawArray:
        # Reading the first page alone, and not the series, keeps this quick for a deep stack.
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            return RawArray(path, page.dataoffsets[0], self.stored_shape, page.dtype)
