"""Our own tables of objects. They state each position twice or three times, and may meet another grid."""

import numpy as np

from gpujobs.loaders.positions.headings import Coordinates
from gpujobs.loaders.positions.table import Table
from gpujobs.loaders.volumes import Volume
from gpujobs.text import note

_WORLD = ["world_x", "world_y", "world_z"]


def object_coordinates(table: Table, volume: Volume) -> Coordinates | None:
    """The columns that say where the objects are in `volume`. None for any other table."""
    headings, space = list(table.headings or ()), volume.spatial_axes.lower()
    letters = "".join(heading for heading in headings if heading in ("z", "y", "x"))
    if not {"id", "voxels", "world_x", "world_y"} <= set(headings) or sorted(letters) != sorted(space):
        return None
    columns, largest = tuple(map(headings.index, space)), max(volume.shape)
    numbered = [f"axis-{letters.index(letter)}" for letter in space]
    repeated = tuple(map(headings.index, numbered)) if set(numbered) <= set(headings) else columns
    voxels = table.numbers(columns, largest)
    if not np.allclose(voxels, table.numbers(repeated, largest), 0, 0.01):
        # napari, which adds `index`, moves only the numbered columns. Other editors are used on the named.
        columns = repeated if "index" in headings else columns
        used = ", ".join(headings[column] for column in columns)
        note(f"{table.name} was edited, so that its positions differ between columns; {used} are used")
    elif world := _in_the_world(table, voxels, volume):
        return world
    if letters != space:
        note(f"the axes {letters} of {table.name} are matched by name to {volume.name}'s {space}")
    return Coordinates(columns)


def _in_the_world(table: Table, voxels: np.ndarray, volume: Volume) -> Coordinates | None:
    """The world's columns, if the table was made on a grid that is turned or resampled against this one."""
    headings, affine = list(table.headings or ()), volume.affine
    # Without an affine, the table has these columns in its volume's order.
    is_ras = [heading for heading in headings if heading in _WORLD] == _WORLD
    if not (is_ras and affine is not None and voxels.shape[1:] == (3,) and abs(np.linalg.det(affine)) > 0):
        return None
    world = table.numbers(columns := tuple(map(headings.index, _WORLD)), 0)
    placed = (world - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T
    if np.allclose(placed, voxels, 0, 0.01):
        return None
    by_name = table.numbers([headings.index(letter) for letter in "xyz"], max(volume.shape))
    is_inside = (abs(placed - np.subtract(volume.shape, 1) / 2) <= np.divide(volume.shape, 2)).all()
    # A script that saves a bare array with `np.eye(4)` states no world.
    if is_inside and not np.allclose(world, by_name) and not np.array_equal(affine, np.eye(4)):
        note(f"{table.name} was made on another grid than {volume.name}'s, so its world coordinates are used")
        return Coordinates(columns, world="RAS")
    note(f"the world coordinates in {table.name} don't fit {volume.name}, so its voxel indices are used")
    return None
