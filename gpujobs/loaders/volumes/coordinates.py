"""Geometry beside an array in HDF5 or Zarr: coordinates for each axis, or a voxel size and an offset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.axes import SPACE
from gpujobs.loaders.volumes.source import Header, lengths
from gpujobs.loaders.volumes.units import LENGTH_NAMES, METRES, TIME_NAMES, Timing

_VOXEL_SIZE = ("voxel_size", "resolution", "spacing")


def with_voxel_size(header: Header, rank: int, attributes: Mapping[str, Any]) -> Header:
    """The attributes of CREMI's and funlib's files, which a result repeats."""
    letters = header.axes or "CZYX"[-rank:]
    name = next((name for name in _VOXEL_SIZE if name in attributes), None)
    if header.spacing or name is None or len(letters) != rank:
        return header
    space = [axis for axis, letter in enumerate(letters) if letter in SPACE]
    spacing, offset = np.ones(rank), np.zeros(rank)
    try:
        sizes, starts = attributes[name], attributes.get("offset", [0] * len(space))
        if not len(sizes) == len(starts) == len(space):
            return header
        spacing[space], offset[space] = sizes, starts
        units = np.ravel(attributes.get("units", ())).astype(str).tolist()
    except (TypeError, ValueError):  # the names mean something else here
        return header
    unit = LENGTH_NAMES.get(units[0]) if len(set(units)) == 1 else None
    style = header.style | {"voxel_size": (name, units)}
    placed = replace(header, spacing=lengths(spacing), offset=tuple(offset.tolist()), unit=unit, style=style)
    return placed if placed.spacing and np.isfinite(offset).all() else header


def voxel_size_attributes(header: Header, spacing: Any, offset: Any) -> dict[str, Any]:
    if not (spacing and "voxel_size" in header.style):
        return {}
    name, units = header.style["voxel_size"]
    # Their readers expect whole numbers as such.
    sizes, starts = ([int(n) if n == int(n) else n for n in each] for each in (spacing, offset))
    return {name: sizes, "offset": starts} | ({"units": units} if units else {})


def with_coordinates(header: Header, rank: int, scales: Mapping[int, Any]) -> Header:
    """Add the steps of even, rising coordinates. The style says whether those tell all."""
    letters, timing, steps, whole = header.axes or "CZYX"[-rank:], header.timing, {}, True
    scales = {i: s for i, s in scales.items() if letters[i : i + 1] != "C" and s.dtype.kind in "uif"}
    if not scales or len(letters) != rank:
        return header
    for axis, scale in scales.items():
        values, unit = np.asarray(scale[...], np.float64), scale.attrs.get("units", "")
        unit = unit.decode(errors="replace") if isinstance(unit, bytes) else str(unit)
        step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else 1.0
        even = step > 0 and np.allclose(np.diff(values), step, rtol=0.01, atol=0)
        time_unit = TIME_NAMES.get(unit.partition(" since ")[0])
        if even and (time_unit or letters[axis] == "T"):
            timing = Timing.checked(step, values[0], time_unit)
        elif even:
            steps[axis] = float(step), float(values[0]), LENGTH_NAMES.get(unit)
        # Neither a date nor degrees have a place in the other formats.
        whole &= bool(even) and (not unit or unit in TIME_NAMES or unit in LENGTH_NAMES)
    header = replace(header, timing=timing, style=header.style | {"coordinates": whole})
    if header.spacing or not steps:
        return header
    units = [own for _, _, own in steps.values()]
    common = units[-1] if all(units) else None
    spacing, offset = [1.0] * rank, [0.0] * rank
    for axis, (step, start, own) in steps.items():
        factor = METRES[own] / METRES[common] if own and common else 1
        spacing[axis], offset[axis] = step * factor, start * factor
    return replace(header, spacing=tuple(spacing), offset=tuple(offset), unit=common)
