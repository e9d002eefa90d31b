"""Geometry that is an array of coordinates for each axis: HDF5's dimension scales, and xarray's in Zarr."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.source import Header
from gpujobs.loaders.volumes.units import LENGTH_NAMES, METRES, TIME_NAMES, Timing


def with_coordinates(header: Header, rank: int, scales: Mapping[int, Any]) -> Header:
    """Add the steps of even, rising coordinates. The style says whether those tell all."""
    letters, timing, lengths, whole = header.axes or "CZYX"[-rank:], header.timing, {}, True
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
            lengths[axis] = float(step), float(values[0]), LENGTH_NAMES.get(unit)
        # Neither a date nor degrees have a place in the other formats.
        whole &= bool(even) and (not unit or unit in TIME_NAMES or unit in LENGTH_NAMES)
    header = replace(header, timing=timing, style=header.style | {"coordinates": whole})
    if header.spacing or not lengths:
        return header
    units = [own for _, _, own in lengths.values()]
    common = units[-1] if all(units) else None
    spacing, offset = [1.0] * rank, [0.0] * rank
    for axis, (step, start, own) in lengths.items():
        factor = METRES[own] / METRES[common] if own and common else 1
        spacing[axis], offset[axis] = step * factor, start * factor
    return replace(header, spacing=tuple(spacing), offset=tuple(offset), unit=common)
