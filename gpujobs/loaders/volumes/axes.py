"""Axis letters: T is time, C channels, and Z, Y and X are space. A digit is an ignored axis of length 1."""

from collections.abc import Sequence

import numpy as np

from gpujobs.errors import InputError

SPACE = "ZYX"
KNOWN = "TC" + SPACE
MAX_RANK = 8
_BY_RANK = {2: "YX", 3: "ZYX", 4: "CZYX"}


def spatial(axes: str) -> str:
    return "".join(letter for letter in axes if letter in SPACE)


def by_rank(rank: int) -> str | None:
    return _BY_RANK.get(rank)


def resolve_axes(name: str, shape: Sequence[int], named: str | None, stated: str | None) -> str:
    """The letters that the user `stated`, else those that the file `named`, else those of the rank."""
    shape = tuple(shape)
    if not 2 <= len(shape) <= MAX_RANK:
        raise InputError(f"{name} has the shape {shape}, but an image or volume has 2 to 5 axes")
    if stated is not None:
        if not isinstance(stated, str) or not is_valid(stated.upper()):
            raise InputError(
                f"axes {stated!r} must be letters of TCZYX, each at most once, "
                "with two or three of Z, Y and X"
            )
        if len(stated) != len(shape):
            raise InputError(f"axes {stated!r} names {len(stated)} axes, but {name} has the shape {shape}")
        return stated.upper()
    if named is None:
        if len(shape) not in _BY_RANK:
            raise InputError(f"{name} has the shape {shape}: name up to five axes, as in --axes TCZYX")
        return _BY_RANK[len(shape)]
    letters = [str(i) if a not in KNOWN and shape[i] == 1 else a for i, a in enumerate(named)]
    if not is_valid("".join(a for a in letters if not a.isdigit())):
        raise InputError(
            f"{name} calls the axes of its shape {shape} {named}: say what they are with --axes, "
            "in letters of TCZYX"
        )
    return "".join(letters)


def is_valid(axes: str) -> bool:
    return set(axes) <= set(KNOWN) and len(set(axes)) == len(axes) and len(spatial(axes)) >= 2


def letters_of(names: object, rank: int) -> str | None:
    """The letters for a file's axis names, such as "zyx" or ["time", "y", "x"]; None if they say nothing."""
    if not isinstance(names, str | list | tuple) or len(names) != rank:
        return None
    words = {"TIME": "T", "CHANNEL": "C", "CHANNELS": "C", "DEPTH": "Z"} | {a: a for a in KNOWN}
    letters = "".join(words.get(str(name).upper(), "?") for name in names)
    return letters if spatial(letters) else None


def arrange(array: np.ndarray, have: str, want: str) -> np.ndarray:
    """A view with the axes `want`. Axes that only one side has are of length 1."""
    if have == want:
        return array
    kept = [letter for letter in have if letter in want]
    array = array[tuple(slice(None) if letter in want else 0 for letter in have)]
    array = array.transpose([kept.index(letter) for letter in want if letter in have])
    return array[tuple(slice(None) if letter in have else None for letter in want)]
