"""Which of a table's headings are coordinates, and in what frame."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpujobs.errors import InputError

KNOWN_HEADINGS = "z, y, x; axis-0, axis-1, axis-2; or coordX, coordY, coordZ"
SCAN_HEADINGS = ("seriesuid", "image", "filename", "file", "scan")
_UNITS = {
    **dict.fromkeys(["px", "pixel", "pixels", "vox", "voxel", "voxels"], "voxel"),
    **dict.fromkeys(["um", "\u03bcm", "micron", "microns"], "micrometer"),
    "nm": "nanometer",
    "mm": "millimeter",
}
_UNIT = re.compile(rf"[\s_(\[]+({'|'.join(_UNITS)})[)\]]?$")
_NUMBERED = re.compile(r"(axis|centroid|dim)(\d)")
_WORLD = {("coordx", "coordy", "coordz"): "LPS", ("l", "p", "s"): "LPS", ("r", "a", "s"): "RAS"}
_BY_LETTER = {"Z": ("z", "slice", "plane"), "Y": ("y", "row", "ym"), "X": ("x", "col", "column", "xm")}


@dataclass(frozen=True)
class Coordinates:
    columns: tuple[int, ...]
    """The coordinates' columns, in array order or else in the order of the `world` frame."""
    world: str | None = None
    fiji: bool = False


def key_of(heading: str) -> str:
    """A heading without its case, punctuation and unit."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", heading.strip().casefold()))


def unit_of(heading: str) -> str | None:
    found = _UNIT.search(heading.strip().casefold())
    return _UNITS[found[1]] if found else None


def is_header(cells: Sequence[str]) -> bool:
    keys = {key_of(cell) for cell in cells}
    return (
        _is_unnamed_frame(cells)
        or any(keys >= set(names) for names in _WORLD)
        or sum(bool(_NUMBERED.fullmatch(key)) for key in keys) >= 2
        or sum(not keys.isdisjoint(names) for names in _BY_LETTER.values()) >= 2
    )


def _is_unnamed_frame(cells: Sequence[str]) -> bool:
    """What pandas writes above a bare array."""
    return list(cells) in (["", "0", "1"], ["", "0", "1", "2"])


def find_coordinates(name: str, headings: Sequence[str], space: str, axes: str) -> Coordinates:
    """The coordinate columns for a volume with the spatial axes `space` among all its `axes`."""
    keys = [key_of(heading) for heading in headings]
    if _is_unnamed_frame(headings):
        keys = [f"axis{key}" for key in keys]

    def column(*names: str) -> int | None:
        key = next((key for key in names if key in keys), None)
        if key and keys.count(key) > 1:
            raise InputError(f"{name} has two columns called {key}: rename one")
        return keys.index(key) if key else None

    if numbered := next(filter(None, map(_NUMBERED.fullmatch, keys)), None):
        found = [index for i in range(10) if (index := column(f"{numbered[1]}{i}")) is not None]
        if len(found) == len(axes) and "T" not in axes:
            found = [index for index, letter in zip(found, axes, strict=True) if letter in space]
        if len(found) != len(space):
            raise InputError(f"{name} has {len(found)} coordinates, but the volume's axes are {space}")
        return Coordinates(tuple(found))
    for names, frame in _WORLD.items():
        if set(names) <= set(keys):
            return Coordinates(tuple(column(key) or 0 for key in names), world=frame)
    by_letter = {letter: column(*names) for letter, names in _BY_LETTER.items()}
    columns = [index for letter in space if (index := by_letter[letter]) is not None]
    if len(columns) < len(space):
        missing = next(letter for letter in space if by_letter[letter] is None)
        raise InputError(
            f"{name} has no column {missing.lower()}, but the volume's axes are {space}: "
            f"call the coordinates {KNOWN_HEADINGS}"
        )
    # Fiji numbers its rows under a blank heading, as pandas does, but always writes X and Y as capitals.
    fiji = (
        "slice" in keys or "xm" in keys or (not keys[0] and {"X", "Y"} <= set(headings) and "z" not in keys)
    )
    return Coordinates(tuple(columns), fiji=fiji)
