"""A PNG of the central slices: the input, the result, and the result over the input."""

import colorsys
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.grouping import ceil_div
from gpujobs.loaders.volumes import ResultSpec, Volume
from gpujobs.loaders.volumes.boxes import Box, box_at, moved
from gpujobs.loaders.volumes.read_ahead import read_each
from gpujobs.log.files import atomic

PANEL, SMALL_PANEL, _GAP, _BACKGROUND = 320, 128, 6, 40
# Hues a golden angle apart, so that neighbouring labels differ clearly.
_COLOURS = 255 * np.array([colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.75, 1) for i in range(255)])
_HEAT = np.array([(0, 0, 0), (70, 15, 110), (190, 55, 85), (250, 140, 10), (255, 255, 170)])
Plane = tuple[Box, tuple[int, int]]
"""A strided index, and the axes that run down and across the picture."""


def write_preview(path: str | Path, volume: Volume, result: Any, spec: ResultSpec) -> None:
    """One row for each central plane of the result, at the first time point."""
    planes, region = _planes(volume, spec.shape), box_at(spec.origin or (0,) * len(spec.shape), spec.shape)
    images = _photos_of(volume, [(moved(index, region), axes) for index, axes in planes])
    colours = _coloured([_flat(_first_time(result, spec, index), *axes) for index, axes in planes])
    rows = [
        [image, colour, image + (colour - image) * 0.55 * opacity[..., None]]
        for image, (colour, opacity) in zip(images, colours, strict=True)
    ]
    _save(Path(path), volume, spec.shape, planes, rows)


def write_outlines_preview(path: Path, volume: Volume, labels_in: Callable[[Box], np.ndarray]) -> None:
    """The volume's central planes, its objects in colours, and their outlines on it."""
    planes, rows = _planes(volume, volume.shape), []
    images = _photos_of(volume, planes)
    lengths = np.multiply(volume.shape, volume.spacing or 1.0)
    for image, (index, axes) in zip(images, planes, strict=True):
        # Outlines are drawn on the picture's own pixels, so that they are thin and unbroken at any scale.
        image, labels = (
            _fitted(each, lengths[list(axes)], PANEL)
            for each in (image, _flat(labels_in(index)[None], *axes)[0])
        )
        padded, ((colour, _),) = np.pad(labels, 1, "edge"), _coloured([labels[None]])
        beside = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
        outline = (labels != 0) & np.any([each != labels for each in beside], axis=0)
        rows.append([image, colour, np.where(outline[..., None], colour, image)])
    _save(path, volume, volume.shape, planes, rows, PANEL)


def write_positions_preview(path: str | Path, volume: Volume, voxels: np.ndarray) -> None:
    """The volume's central planes, each beside a copy on which `voxels` are marked."""
    planes = _planes(volume, volume.shape)
    images = _photos_of(volume, planes)
    pairs = zip(images, planes, strict=True)
    rows = [[image, _marked(image, voxels, index, *axes)] for image, (index, axes) in pairs]
    _save(Path(path), volume, volume.shape, planes, rows)


def _save(
    path: Path,
    volume: Volume,
    shape: tuple[int, ...],
    planes: list[Plane],
    rows: list[Any],
    least: int = SMALL_PANEL,
) -> None:
    lengths = np.multiply(shape, volume.spacing or 1.0)
    # The time goes into compressing pixels, so a small scan is enlarged no more than the eye needs.
    side = min(PANEL, max(least, *shape))
    for row, (_, axes) in zip(rows, planes, strict=True):
        row[:] = [_resized(panel, lengths[list(axes)], side)[:: _vertical(volume, axes[0])] for panel in row]
    with atomic(path) as partial:
        partial.write_bytes(_png(_sheet(rows)))


def _planes(volume: Volume, shape: tuple[int, ...]) -> list[Plane]:
    strided = [slice(0, length, ceil_div(length, PANEL)) for length in shape]
    letters = volume.spatial_axes
    axes = sorted(range(len(shape)), key=lambda axis: "ZYX".index(letters[axis]))
    if len(shape) == 2:
        return [(tuple(strided), (axes[0], axes[1]))]
    planes = []
    for cut in axes:
        down, across = (axis for axis in axes if axis != cut)
        middle = slice(shape[cut] // 2, shape[cut] // 2 + 1, 1)
        planes.append(((*strided[:cut], middle, *strided[cut + 1 :]), (down, across)))
    return [plane for plane in planes if min(shape[axis] for axis in plane[1]) > 1] or planes[:1]


def _first_time(result: Any, spec: ResultSpec, index: Box) -> np.ndarray:
    values = np.asarray(result[(0,) * bool(spec.times) + (slice(None),) * bool(spec.channels) + index])
    return values if spec.channels else values[None]


def _vertical(volume: Volume, axis: int) -> int:
    """-1 where a scan's axis runs towards the front or the head, which belong at the top."""
    affine = volume.affine
    return -1 if affine is not None and affine[1:3, axis].sum() > 0 else 1


def _flat(values: np.ndarray, down: int, across: int) -> np.ndarray:
    values = np.moveaxis(values, (down + 1, across + 1), (1, 2))
    return values.reshape(values.shape[:3])


def _stretched(planes: list[np.ndarray], *, from_zero: bool = False) -> list[np.ndarray]:
    """0 to 1 on one scale: between the outer percentiles, or the extremes where nearly all values are one."""
    planes = [plane.astype(np.float64) for plane in planes]
    finite = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    if not finite.size:
        return [np.zeros(plane.shape) for plane in planes]
    low, high = np.percentile(finite, (0.5, 99.8))
    if low == high:
        low, high = finite.min(), finite.max()
    if from_zero and low < 0 < high:
        low = 0
    return [np.nan_to_num((plane.clip(low, high) - low) / ((high - low) or 1)) for plane in planes]


def _photos_of(volume: Volume, planes: list[Plane]) -> list[np.ndarray]:
    stored = read_each(volume, volume.read, [index for index, _ in planes])
    flat = [_flat(values, *axes) for values, (_, axes) in zip(stored, planes, strict=True)]
    levels = _stretched([channels if len(channels) == 3 else channels[:1] for channels in flat])
    return [np.broadcast_to(255 * np.moveaxis(level, 0, -1), (*level.shape[1:], 3)) for level in levels]


def _coloured(planes: list[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Colours and opacities: labels, the strongest of several channels, or a heat map of a single one."""
    if len(planes[0]) == 1 and planes[0].dtype.kind == "f":
        # In logits and filter responses, what was found is what is positive.
        return [(_heat(level[0]), level[0]) for level in _stretched(planes, from_zero=True)]
    labels = [(plane.argmax(axis=0) if len(plane) > 1 else plane[0]).astype(np.int64) for plane in planes]
    return [(_COLOURS[(each - 1) % len(_COLOURS)] * (each != 0)[..., None], each != 0) for each in labels]


def _heat(level: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 1, len(_HEAT))
    return np.stack([np.interp(level, stops, part) for part in _HEAT.T], axis=-1)


def _marked(image: np.ndarray, voxels: np.ndarray, index: Box, down: int, across: int) -> np.ndarray:
    """All positions, projected on the plane."""
    marked = image.copy()
    marked[voxels[:, down] // index[down].step, voxels[:, across] // index[across].step] = _COLOURS[0]
    return marked


def _resized(panel: np.ndarray, size: np.ndarray, side: int) -> np.ndarray:
    return _fitted(np.rint(panel).astype(np.uint8), size, side)


def _fitted(panel: np.ndarray, size: np.ndarray, side: int) -> np.ndarray:
    height, width = np.maximum(np.rint(size / size.max() * side), 8).astype(int)
    pixels = panel.take(np.arange(width) * panel.shape[1] // width, axis=1)
    return pixels.take(np.arange(height) * panel.shape[0] // height, axis=0)


def _sheet(rows: list[list[np.ndarray]]) -> np.ndarray:
    cell = max(row[0].shape[1] for row in rows) + _GAP
    height = sum(len(row[0]) + _GAP for row in rows) + _GAP
    sheet = np.full((height, cell * len(rows[0]) + _GAP, 3), _BACKGROUND, np.uint8)
    top = _GAP
    for row in rows:
        for column, panel in enumerate(row):
            left = column * cell + (cell + _GAP - panel.shape[1]) // 2
            sheet[top : top + len(panel), left : left + panel.shape[1]] = panel
        top += len(row[0]) + _GAP
    return sheet


def _png(pixels: np.ndarray) -> bytes:
    height, width, _ = pixels.shape
    # PNG's filter 2 stores a line less the one above. Repeated lines become runs, which are quick to find.
    flat, lines = pixels.reshape(height, -1), np.full((height, 1 + 3 * width), 2, np.uint8)
    lines[0, 1:] = flat[0]
    np.subtract(flat[1:], flat[:-1], out=lines[1:, 1:])
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + compressor.compress(lines.data) + compressor.flush(),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
