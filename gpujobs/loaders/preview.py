"""A PNG of the central slices: the input, the result, and the result over the input."""

import colorsys
import os
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.loaders.volumes import ResultSpec, Volume
from gpujobs.log.files import atomic

PANEL, _GAP, _BACKGROUND = 320, 6, 40
# Hues a golden angle apart, so that neighbouring labels differ clearly.
_COLOURS = 255 * np.array([colorsys.hsv_to_rgb(i * 0.618034 % 1, 0.75, 1) for i in range(255)])
_HEAT = np.array([(0, 0, 0), (70, 15, 110), (190, 55, 85), (250, 140, 10), (255, 255, 170)])


def write_preview(
    path: str | os.PathLike, volume: Volume, result: Any, spec: ResultSpec, voxels: np.ndarray | None = None
) -> None:
    """One row for each central plane, at the first time point. For a table, `voxels` are marked instead."""
    shape = volume.shape if spec.table else spec.shape
    origin = (not spec.table and spec.origin) or (0,) * len(shape)
    rows = []
    for index, (down, across) in _planes(volume, shape):
        moved = tuple(slice(p.start + o, p.stop + o, p.step) for p, o in zip(index, origin, strict=True))
        image = _photo(_flat(volume.read(moved), down, across))
        if spec.table:
            panels = [image] if voxels is None else [image, _marked(image, voxels, index, down, across)]
        else:
            values = np.asarray(
                result[(0,) * bool(spec.times) + (slice(None),) * bool(spec.channels) + index]
            )
            colour, opacity = _coloured(_flat(values if spec.channels else values[None], down, across))
            panels = [image, colour, image + (colour - image) * 0.55 * opacity[..., None]]
        spacing = volume.spacing or (1.0,) * len(shape)
        size = np.array([shape[down] * spacing[down], shape[across] * spacing[across]])
        rows.append([_resized(panel, size)[:: _vertical(volume, down)] for panel in panels])
    with atomic(Path(path)) as partial:
        partial.write_bytes(_png(_sheet(rows)))


def _planes(volume: Volume, shape: tuple[int, ...]) -> list[tuple[tuple[slice, ...], tuple[int, int]]]:
    """Each plane's strided index, and the axes that run down and across it."""
    strided = [slice(0, length, -(-length // PANEL)) for length in shape]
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


def _vertical(volume: Volume, axis: int) -> int:
    """-1 where a scan's axis runs towards the front or the head, which belong at the top."""
    affine = volume.affine
    return -1 if affine is not None and affine[1:3, axis].sum() > 0 else 1


def _flat(values: np.ndarray, down: int, across: int) -> np.ndarray:
    values = np.moveaxis(values, (down + 1, across + 1), (1, 2))
    return values.reshape(values.shape[:3])


def _stretched(values: np.ndarray) -> np.ndarray:
    """0 to 1 between the outer percentiles, or between the extremes where nearly all values are one."""
    values = values.astype(np.float64)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(values.shape)
    low, high = np.percentile(finite, (0.5, 99.8))
    if low == high:
        low, high = finite.min(), finite.max()
    return np.nan_to_num((values.clip(low, high) - low) / ((high - low) or 1))


def _photo(channels: np.ndarray) -> np.ndarray:
    shown = _stretched(channels if len(channels) == 3 else channels[:1])
    return np.broadcast_to(255 * np.moveaxis(shown, 0, -1), (*shown.shape[1:], 3))


def _coloured(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Colours and opacities: labels, the strongest of several channels, or a heat map of a single one."""
    if len(channels) == 1 and channels.dtype.kind == "f":
        level = _stretched(channels[0])
        stops = np.linspace(0, 1, len(_HEAT))
        return np.stack([np.interp(level, stops, part) for part in _HEAT.T], axis=-1), level
    labels = (channels.argmax(axis=0) if len(channels) > 1 else channels[0]).astype(np.int64)
    return _COLOURS[(labels - 1) % len(_COLOURS)] * (labels != 0)[..., None], (labels != 0) * 1.0


def _marked(
    image: np.ndarray, voxels: np.ndarray, index: tuple[slice, ...], down: int, across: int
) -> np.ndarray:
    """All positions, projected on the plane."""
    marked = image.copy()
    marked[voxels[:, down] // index[down].step, voxels[:, across] // index[across].step] = _COLOURS[0]
    return marked


def _resized(panel: np.ndarray, size: np.ndarray) -> np.ndarray:
    height, width = np.maximum(np.rint(size / size.max() * PANEL), 8).astype(int)
    return panel[np.arange(height) * panel.shape[0] // height][:, np.arange(width) * panel.shape[1] // width]


def _sheet(rows: list[list[np.ndarray]]) -> np.ndarray:
    cell = max(row[0].shape[1] for row in rows) + _GAP
    height = sum(len(row[0]) + _GAP for row in rows) + _GAP
    sheet = np.full((height, cell * len(rows[0]) + _GAP, 3), _BACKGROUND, np.uint8)
    top = _GAP
    for row in rows:
        for column, panel in enumerate(row):
            left = column * cell + (cell + _GAP - panel.shape[1]) // 2
            sheet[top : top + len(panel), left : left + panel.shape[1]] = np.rint(panel)
        top += len(row[0]) + _GAP
    return sheet


def _png(pixels: np.ndarray) -> bytes:
    height, width, _ = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.tobytes(), 1),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
