"""The geometry of formats that give each axis a step in a scanner's world: NRRD, MetaImage and MGH."""

from typing import Any

import numpy as np

from gpujobs.loaders.volumes.axes import SPACE
from gpujobs.loaders.volumes.source import Header, lengths
from gpujobs.loaders.volumes.units import millimetres

LPS, LAS, RAS = (-1, -1, 1), (-1, 1, 1), (1, 1, 1)
"""The signs that turn each world's coordinates into RAS."""


def letters_after(rank: int, has_channels: bool) -> str:
    """For axes that a file lists without names. As in NIfTI, a fourth is channels unless there are others."""
    return ("XYZT" if has_channels else "XYZC" if rank < 5 else "XYZTC")[:rank].ljust(rank, "?")


def placed(axes: str, steps: Any, origin: Any, signs: Any, unit: str = "millimeter") -> Header:
    """`steps` has a row for each spatial axis. Both it and `origin` have two or three coordinates."""
    steps, origin = np.asarray(steps, float), np.asarray(origin, float)
    sizes = lengths(np.linalg.norm(steps, axis=1))
    if sizes is None or not np.isfinite(origin).all():
        return Header(axes)
    frame = np.eye(4)
    frame[: len(origin), : len(steps)] = steps.T * millimetres(unit)
    frame[: len(origin), 3] = origin * millimetres(unit)
    if len(steps) == 2:  # an affine needs a third direction, to be inverted
        normal = np.cross(frame[:3, 0], frame[:3, 1])
        frame[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    frame[:3] *= np.reshape(signs, (3, 1))
    by_letter = dict(zip((letter for letter in axes if letter in SPACE), sizes, strict=True))
    spacing = tuple(by_letter.get(letter, 1.0) for letter in axes)
    return Header(axes, spacing, None, unit, None, tuple((frame + 0.0).ravel().tolist()))
