"""Positions in a volume, from a table or an array."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError, require
from gpujobs.loaders.positions.headings import Coordinates, find_coordinates, key_of, unit_of
from gpujobs.loaders.positions.object_tables import object_coordinates
from gpujobs.loaders.positions.read_csv import read_text
from gpujobs.loaders.positions.table import Positions, Table, scan_name
from gpujobs.loaders.positions.write_csv import write_predictions
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.source import reading
from gpujobs.loaders.volumes.units import METRES
from gpujobs.loaders.volumes.urls import Url, fetching, parsed
from gpujobs.log.files import temporary_folder
from gpujobs.text import note

__all__ = ["Positions", "Table", "read_positions", "read_table", "write_predictions"]

MAX_POSITIONS = 100_000_000


def read_table(source: Any) -> Table:
    """A table's cells. Read it once when it covers many scans, and give it to `read_positions` for each."""
    if isinstance(source, Table):
        return source
    if isinstance(url := parsed(source), Url):
        with temporary_folder() as folder:
            with fetching(url):
                url.download(folder / url.name)
            return read_table(folder / url.name)
    if not isinstance(source, str | os.PathLike):
        return _array_table("positions", source)
    path = Path(source).expanduser()
    if not os.path.exists(path) or path.is_dir():
        raise InputError(f"there is no file of positions {source}: check the path")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path.name} is a workbook: save the sheet as CSV")
    with reading(path.name):
        if path.suffix.lower() == ".npy":
            return _array_table(path.name, np.lib.format.open_memmap(path, mode="r"))
        if path.suffix.lower() == ".parquet":
            table = require("pyarrow.parquet", "parquet", path.name).read_table(path)
            columns = [column.to_numpy() for column in table.columns]
            return Table(path.name, tuple(table.column_names), columns, np.arange(len(table)))
        return read_text(path)


def _array_table(name: str, source: Any) -> Table:
    if np.ma.isMaskedArray(source) and source.dtype.kind in "uif" and source.mask.any():
        source = np.ma.filled(source.astype(float), np.nan)
    names = getattr(source, "columns", getattr(getattr(source, "dtype", None), "names", None))
    headings = None
    if names is not None and len(names) and all(isinstance(heading, str) for heading in names):
        headings, columns = tuple(names), [np.asarray(source[heading]) for heading in names]
    else:
        try:
            array = np.atleast_2d(np.asarray(source))
        except ValueError:
            raise InputError(f"the rows of {name} differ in length: give one number for each axis") from None
        if not array.size:
            array = np.empty((0, 0))
        if array.ndim != 2 or array.dtype.kind not in "uif":
            raise InputError(
                f"{name} must be numbers of the shape (N, 2) or (N, 3), not {array.dtype} {array.shape}"
            )
        if array.shape[1] > 3:
            raise InputError(f"{name} has the shape {array.shape}: give one row of 2 or 3 for each position")
        columns = list(array.T)
    count = len(columns[0]) if columns else 0
    if count > MAX_POSITIONS:
        raise InputError(f"{name} has {count:,} rows, more than the limit of {MAX_POSITIONS:,}: split it")
    return Table(name, headings, columns, np.arange(count))


def read_positions(source: Any, volume: Volume, *, required: bool = True) -> Positions:
    """The voxels of `volume` that a table, a file or an array names.

    Of a table with several scans, the rows with the volume's name are taken. With `required=False`, a
    table that names only other scans gives no positions; otherwise one that names a single scan is
    taken to mean this one.
    """
    table = _rows_of(read_table(source), volume, required)
    if table.headings is None:
        table = _name_by_order(table, volume)
    assert table.headings is not None
    found = object_coordinates(table, volume) or find_coordinates(
        table.name, table.headings, volume.spatial_axes, volume.axes
    )
    values = table.numbers(found.columns, max(volume.shape))
    exact = (_from_world if found.world else _scaled)(values, table, found, volume)
    # Fiji puts a pixel's centre at .0 for points and at .5 for areas. Rounding halves down suits both.
    rounded = np.ceil(exact - 0.5) if found.fiji else np.rint(exact)
    _check_inside(rounded, values, table, found, volume)
    return Positions(rounded.astype(np.int64), table, found.columns)


def _rows_of(table: Table, volume: Volume, required: bool) -> Table:
    if not table.scans:
        return table
    own = table.rows_of(volume)
    if own or not required:
        return table.take(np.array(own, np.intp))
    if len(table.scans) == 1:
        return table
    raise InputError(
        f"{table.name} covers {len(table.scans)} scans, such as {next(iter(table.scans))[:70]!r}, and none "
        f"is {scan_name(volume.name)!r}: name the volume's file after its scan, or keep only its own rows"
    )


def _name_by_order(table: Table, volume: Volume) -> Table:
    space = volume.spatial_axes
    columns = table.columns or [np.empty(0)] * len(space)
    if len(columns) != len(space):
        raise InputError(
            f"{table.name}, row {table.rows[0] if len(table.rows) else 0}: it has {len(columns)} numbers, "
            f"but {volume.name} has the axes {space}: give one for each, or name them in a header"
        )
    return replace(table, headings=tuple(space.lower()), columns=columns)


def _from_world(values: np.ndarray, table: Table, found: Coordinates, volume: Volume) -> np.ndarray:
    affine, rank = volume.affine, len(volume.shape)
    if not len(values):
        return np.empty((0, rank))
    if affine is None or rank != 3 or not abs(np.linalg.det(affine)) > 0:
        row = int(np.argmax((values < 0).any(axis=1)))
        raise InputError(
            f"{table.name}, row {table.rows[row]}: {_shown(values[row])} is in world millimetres, but "
            f"{volume.name} has no affine: use the scan as NIfTI, or give voxel indices under z, y, x"
        )
    ras = values * (-1, -1, 1) if found.world == "LPS" else values
    return (ras - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T


def _scaled(values: np.ndarray, table: Table, found: Coordinates, volume: Volume) -> np.ndarray:
    """Voxel indices from columns that count from 1, or that have a unit of length in their heading."""
    exact, header, origin = values.copy(), volume.header, np.zeros(len(found.columns))
    for axis, index in enumerate(found.columns):
        heading = (table.headings or ())[index]
        unit = unit_of(heading)
        # A size that stands only in the plain tags or a map's is none that anybody measures cells in.
        described = "tiff" in header.style and "geotiff" not in header.style and not header.resolution
        calibrated = described and volume.spacing and volume.spacing[axis] != 1
        if key_of(heading) == "slice":
            exact[:, axis] -= 1
        elif unit in METRES:
            if volume.affine is not None or not volume.spacing or volume.header.unit not in METRES:
                raise InputError(
                    f"{table.name}: {heading!r} is a length that can't be placed in {volume.name}: give "
                    "voxel indices, or for NIfTI call the world's axes L, P, S or R, A, S"
                )
            exact[:, axis] *= METRES[unit] / METRES[volume.header.unit] / volume.spacing[axis]
            origin[axis] = volume.offset[axis] / volume.spacing[axis] if volume.offset else 0
        elif found.fiji and not unit and calibrated:
            raise InputError(
                f"{table.name}: {volume.name} is calibrated, so Fiji's {heading} may be pixels or a length: "
                "call the columns X (px) and Y (px), or X (um) and Y (um)"
            )
    return _from_origin(exact, exact - origin, table, volume) if origin.any() and len(exact) else exact


def _from_origin(plain: np.ndarray, placed: np.ndarray, table: Table, volume: Volume) -> np.ndarray:
    """ImageJ measures lengths from the origin. Other programs may start at the first voxel."""
    fits = [((each >= -0.5) & (each <= np.subtract(volume.shape, 0.5))).all() for each in (plain, placed)]
    if fits[1] and (not fits[0] or volume.header.style.get("tiff") == "imagej"):
        return placed
    if fits[1] and (np.rint(plain) != np.rint(placed)).any():
        note(
            f"the lengths in {table.name} are counted from the first voxel of {volume.name}, and not from "
            "its origin; give voxel indices if that is wrong"
        )
    return plain


def _check_inside(
    rounded: np.ndarray, values: np.ndarray, table: Table, found: Coordinates, volume: Volume
) -> None:
    outside = (rounded < 0) | (rounded >= volume.shape)
    if not outside.any():
        return
    rows = np.flatnonzero(outside.any(axis=1))
    names = ", ".join((table.headings or ())[index] for index in found.columns)
    voxel = "" if (rounded[rows[0]] == values[rows[0]]).all() else f", voxel {_shown(rounded[rows[0]])},"
    others = f" (as are {len(rows) - 1:,} more)" if len(rows) > 1 else ""
    raise InputError(
        f"{table.name}, row {table.rows[rows[0]]}: the position {names} = {_shown(values[rows[0]])}{voxel} "
        f"is outside {volume.name}{others}, whose {volume.spatial_axes} shape is {volume.shape}: check the "
        "order and units of the columns"
    )


def _shown(values: np.ndarray) -> str:
    return "(" + ", ".join(f"{value + 0:.10g}" for value in values) + ")"
