"""PNG and JPEG, through Pillow. An image is decoded and encoded whole."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from gpujobs.errors import InputError, require
from gpujobs.loaders.volumes.axes import arrange
from gpujobs.loaders.volumes.boxes import Box, whole
from gpujobs.loaders.volumes.limits import MAX_CHUNK_BYTES
from gpujobs.loaders.volumes.npy import create
from gpujobs.loaders.volumes.source import Header, Source, reading
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.writer import FileWriter, ResultSpec
from gpujobs.log.stored import Stamp, check_unchanged, file_fingerprint, stamp_of
from gpujobs.text import dimensions, note

_PNG_MAGIC = b"\x89PNG"
_DEPTH_AT = 24
"""Where a PNG has its bits for each sample, and then its colour type."""
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_UPRIGHT = {
    2: (0, 1, -1),
    3: (0, -1, -1),
    4: (0, -1, 1),
    5: (1, 1, 1),
    6: (1, 1, -1),
    7: (1, -1, -1),
    8: (1, -1, 1),
}
"""For an EXIF orientation: whether rows and columns change places, and then the step along each."""
_JPEG_SIDE, _JPEG_QUALITY = 65500, 95


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with open(path, "rb") as file:
        head, stamp = file.read(_DEPTH_AT + 2), stamp_of(path)
    is_png = head.startswith(_PNG_MAGIC)
    with _open(path, is_png) as image:
        if is_png and image.n_frames > 1:
            raise InputError(f"{path.name} is an animation: save its frames as a TIFF stack")
        # A PNG's own method would decode it, to look for EXIF data where the standard allows none.
        turn = _UPRIGHT.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation), (0, 1, 1))
        size = image.size if turn[0] else image.size[::-1]
        channels = _PNG_SAMPLES[head[-1]] if is_png else min(len(image.getbands()), 3)
        palette = np.array(list(image.palette.palette)) if image.mode == "P" else None
    if palette is not None:
        palette = np.resize(np.pad(palette, (0, 768)), (256, 3)).astype(np.uint8)
        channels = 3 if np.ptp(palette, axis=1).any() else 1
    dtype = np.dtype(np.uint16 if is_png and head[_DEPTH_AT] == 16 else np.uint8)
    source = Picture(path, stamp, is_png, turn, palette, _with_channels(size, channels), dtype)
    if source.nbytes > MAX_CHUNK_BYTES:
        raise InputError(f"{path.name} has {dimensions(size)} pixels, over 2 GiB: save it as a tiled TIFF")
    if channels in (2, 4):
        if source.decode()[..., -1].min() == 2 ** (8 * dtype.itemsize) - 1:
            source = replace(source, shape=_with_channels(size, channels - 1))
        else:
            note(f"{path.name} is partly transparent, so its alpha is the last of {channels} channels")
    return source, Header("YXC"[: len(source.shape)])


def _with_channels(size: tuple[int, ...], channels: int) -> tuple[int, ...]:
    return (*size, channels) if channels > 1 else size


def _open(path: Path, is_png: bool) -> Any:
    """By content, as downloads are often misnamed. `Image.open` would refuse a large mosaic."""
    return PngImagePlugin.PngImageFile(path) if is_png else JpegImagePlugin.JpegImageFile(path)


@dataclass(frozen=True, eq=False)
class Picture(Source):
    path: Path
    stamp: Stamp
    is_png: bool
    turn: tuple[int, int, int]
    palette: np.ndarray | None
    shape: tuple[int, ...] = field()
    dtype: np.dtype = field()

    def fingerprint(self) -> str:
        return f"{file_fingerprint(self.path)} {self.palette is None}"

    def as_labels(self) -> Source:
        """A palette only colours the labels, which are its indices."""
        return self if self.palette is None else replace(self, palette=None, shape=self.shape[:2])

    def read(self, box: Box) -> np.ndarray:
        return self.decode()[box]

    def read_blocks(self) -> Iterator[tuple[Box, np.ndarray]]:
        yield whole(self.shape), self.decode()

    def decode(self) -> np.ndarray:
        with reading(self.path.name):
            check_unchanged(self.path, self.stamp)
            with _open(self.path, self.is_png) as image:
                if self.dtype == np.uint16 and len(image.getbands()) > 1:  # Pillow would keep only 8 bits
                    values = require("imagecodecs", "images", self.path.name).png_decode(
                        self.path.read_bytes()
                    )
                else:
                    values = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
        # Pillow's booleans are bytes of 255.
        values = np.where(values, np.uint8(1), np.uint8(0)) if values.dtype == bool else values
        values = np.atleast_3d(values if self.palette is None else self.palette[values])
        swapped, down, across = self.turn
        values = (values.swapaxes(0, 1) if swapped else values)[::down, ::across]
        values = values[..., : self.shape[2]] if self.shape[2:] else values[..., 0]
        return values.astype(self.dtype, copy=False)


class ImageWriter(FileWriter):
    """The result grows as a .npy, and is encoded at the end."""

    holds_tables, packed = False, True

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token)
        self.is_png = out.suffix.lower() == ".png"
        lengths = dict(zip(self.axes, self.shape, strict=True))
        plane = [a for a in self.space if lengths[a] > 1]
        plane += [a for a in "XYZ" if a in self.space and a not in plane][: max(0, 2 - len(plane))]
        if len(plane) > 2 or lengths.get("T", 1) > 1:
            raise InputError(f"{out.name} holds one 2-D image, and the result is {self.shape}: write .tif")
        self.stored_axes = "".join(sorted(plane, reverse=True)) + "C" * (lengths.get("C", 1) > 1)
        if problem := self._problem(lengths.get("C", 1), spec.whole):
            raise InputError(f"{out.name} can't hold {problem}")

    def _problem(self, channels: int, whole_numbers: bool) -> str | None:
        if channels not in (1, 3):
            return f"{channels} channels, only grey or RGB: write .tif, or for labels add --activation argmax"
        if whole_numbers and not self.is_png:
            return "labels or other exact numbers, since JPEG changes values: write .png"
        types = ("uint8", "uint16") if self.is_png and channels == 1 else ("uint8",)
        if self.dtype.name not in types:
            return f"{self.dtype}: write .tif, or round and clip the values with --dtype {' or '.join(types)}"
        if not self.is_png and max(self.shape) > _JPEG_SIDE:
            return f"more than {_JPEG_SIDE:,} pixels a side: write .png"
        return None

    def lost_geometry(self) -> str | None:
        lost = [] if self.is_png else ["exact values, since JPEG is lossy"]
        lost += ["pixel size or position"] if self.spacing or self.affine else []
        return ", nor its ".join(lost) + f"; a {'.tif' if self.spacing else '.png'} does" if lost else None

    def _lay_out(self, path: Path) -> None:
        create(path, self.stored_shape, self.dtype)

    def _pack(self, destination: Path) -> None:
        image = Image.fromarray(np.asarray(self._raw.map()))
        if self.is_png:
            image.save(destination, "PNG")
        else:
            image.save(destination, "JPEG", quality=_JPEG_QUALITY, subsampling=0)

    def open_finished(self) -> Any:
        values = arrange(
            read_header(self.out, None)[0].read(whole(self.stored_shape)), self.stored_axes, self.axes
        )
        values.flags.writeable = False
        return values
