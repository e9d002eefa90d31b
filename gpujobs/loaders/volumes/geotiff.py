"""GeoTIFF's tags, which place an image on a map. They are copied, and moved with a roi."""

from typing import Any

import numpy as np

from gpujobs.loaders.volumes.source import lengths

_SCALE, _TIEPOINTS, _MATRIX, _KEYS, _RPC = 33550, 33922, 34264, 34735, 50844
_TYPES = {_SCALE: "d", _TIEPOINTS: "d", _MATRIX: "d", _KEYS: "H", 34736: "d", 34737: "s", _RPC: "d"}
_IN_METRES = [3076, 0, 1, 9001]
Tags = dict[int, Any]


def read_tags(tags: Any) -> Tags:
    found = {code: tags.valueof(code) for code in _TYPES if code in tags}
    return {c: v if isinstance(v, str | bytes) else tuple(np.ravel(v).tolist()) for c, v in found.items()}


def pixel_size(tags: Tags) -> tuple[tuple[float, ...] | None, str | None]:
    """Along X and Y, and the unit if the tags name the metre."""
    keys = list(tags.get(_KEYS, ()))
    in_metres = any(keys[start : start + 4] == _IN_METRES for start in range(0, len(keys), 4))
    return lengths(tags[_SCALE][:2]) if len(
        tags.get(_SCALE, ())
    ) > 1 else None, "meter" if in_metres else None


def moved_tags(tags: Tags, row: int, column: int) -> list[tuple[Any, ...]]:
    """As tifffile writes them, for an image that starts at this pixel."""
    moved = {code: np.array(value) if _TYPES[code] == "d" else value for code, value in tags.items()}
    if len(tags.get(_TIEPOINTS, ())) == 6 and len(tags.get(_SCALE, ())) > 1:
        moved[_TIEPOINTS][3:5] += moved[_SCALE][:2] * (column, -row)  # many readers expect it at pixel 0, 0
    elif _TIEPOINTS in tags:
        moved[_TIEPOINTS][0::6] -= column
        moved[_TIEPOINTS][1::6] -= row
    if len(tags.get(_MATRIX, ())) == 16:
        moved[_MATRIX][3::4] += moved[_MATRIX][0::4] * column + moved[_MATRIX][1::4] * row
    if len(tags.get(_RPC, ())) > 3:
        moved[_RPC][2:4] -= (row, column)
    values = {c: v.encode() if isinstance(v, str) else v for c, v in moved.items()}
    return [(c, _TYPES[c], len(v), v if isinstance(v, bytes) else tuple(v), True) for c, v in values.items()]
