"""Where a TIFF's pixels lie in space and time: OME's XML, ImageJ's description, or plain and GeoTIFF tags."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any
from xml.etree import ElementTree

import numpy as np

from gpujobs.loaders.volumes import geotiff
from gpujobs.loaders.volumes.source import OWN_KEY, Header, lengths, own_header
from gpujobs.loaders.volumes.units import (
    LENGTH_NAMES,
    LENGTH_SYMBOLS,
    METRES,
    SECONDS,
    TIME_NAMES,
    TIME_SYMBOLS,
    Timing,
    ratio,
)

_MICROMETRES = {2: 25_400, 3: 10_000, 4: 1000, 5: 1}
"""In each value of the tag ResolutionUnit."""
_POSITION = {"X": 286, "Y": 287}
_SCREEN_DPI = (72, 96)


@dataclass(frozen=True)
class Calibration:
    """`sizes` and `origin` go by the letters X, Y and Z."""

    sizes: dict[str, float] = field(default_factory=dict)
    origin: dict[str, float] = field(default_factory=dict)
    unit: str | None = None
    timing: Timing | None = None

    def in_a_usual_unit(self) -> "Calibration":
        if self.unit in LENGTH_SYMBOLS or self.unit not in METRES:
            return self
        factor = ratio(self.unit, "micrometer")
        sizes, origin = ({a: n * factor for a, n in each.items()} for each in (self.sizes, self.origin))
        return Calibration(sizes, origin, "micrometer", self.timing)


def read_geometry(file: Any, index: int, axes: str) -> Header:
    series = file.series[index]
    found = _from_ome(file, index) if series.kind == "ome" else _from_imagej(file)
    tags, style = series.keyframe.tags, {"tiff": series.kind}
    if map_tags := geotiff.read_tags(tags):
        style["geotiff"] = map_tags
    resolution = None
    if not found.sizes:
        pixel, unit = geotiff.pixel_size(map_tags)
        origin = {}
        if (own := _pixel_size(tags)) and own != (1, 1):
            kind = int(tags.valueof("ResolutionUnit", 2))
            resolution = tags.valueof("XResolution", (1, 1)), tags.valueof("YResolution", (1, 1)), kind
            # Programs write a screen's resolution where they know of none.
            if not map_tags and kind in _MICROMETRES and not (kind == 2 and round(1 / own[0]) in _SCREEN_DPI):
                pixel, unit = tuple(size * _MICROMETRES[kind] for size in own), "micrometer"
                places = {letter: tags.valueof(code, (0, 1)) for letter, code in _POSITION.items()}
                origin = {
                    a: _MICROMETRES[kind] * p[0] / p[1] for a, p in places.items() if np.size(p) == 2 and p[1]
                }
        if pixel:  # these tags have no depth, and cubes are what we assume of a volume that says nothing
            found = Calibration(dict(zip("XYZ", (*pixel, pixel[0]), strict=True)), origin, unit, found.timing)
    spacing = lengths([found.sizes.get(letter, 1) for letter in axes]) if found.sizes else None
    offset = tuple(found.origin.get(letter, 0.0) for letter in axes)
    placed = offset if spacing and any(offset) else None
    unit = found.unit if spacing else None
    affine = own_header(own_record(tags)).affine
    return Header(
        axes, spacing, placed, unit, None, affine, style, timing=found.timing, resolution=resolution
    )


def own_record(tags: Any) -> dict[str, Any]:
    """What our results keep in the tag Software, for want of a standard place."""
    program, _, record = str(tags.valueof("Software", "")).partition(" ")
    return json.loads(record) if program == OWN_KEY else {}


def _number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else 0.0
    except (TypeError, ValueError):
        return 0.0


def _pixel_size(tags: Any) -> tuple[float, ...] | None:
    pairs = [np.ravel(tags.valueof(f"{letter}Resolution", (1, 1))).tolist() for letter in "XY"]
    return lengths(pair[-1] / pair[0] if pair[0] else 1 for pair in pairs)


def _from_ome(file: Any, index: int) -> Calibration:
    pixels = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")[index]
    stated = [letter for letter in "XYZ" if f"PhysicalSize{letter}" in pixels.attrib]
    units = {letter: LENGTH_NAMES.get(pixels.get(f"PhysicalSize{letter}Unit", "um")) for letter in stated}
    unit = next(iter(units.values()), None)
    sizes = {a: _number(pixels.get(f"PhysicalSize{a}")) * ratio(own, unit) for a, own in units.items()}
    planes = [each.attrib for each in pixels.findall("{*}Plane")]
    frames = {
        _number(p.get("TheT")): p for p in planes if not _number(p.get("TheZ")) + _number(p.get("TheC"))
    }
    first = frames.get(0, {})
    origin = {
        a: _number(first.get(f"Position{a}"))
        * ratio(LENGTH_NAMES.get(first.get(f"Position{a}Unit", "")), unit)
        for a in "XYZ"
    }
    step, stamp_unit = _number(pixels.get("TimeIncrement")), TIME_NAMES.get(first.get("DeltaTUnit", "s"))
    time_unit = TIME_NAMES.get(pixels.get("TimeIncrementUnit", "s")) if step else stamp_unit
    start = _number(first.get("DeltaT")) * ratio(stamp_unit, time_unit, SECONDS)
    if not step and (last := max(frames, default=0)):
        step = (_number(frames[last].get("DeltaT")) - start) / last
    return Calibration(sizes, origin, unit, Timing.checked(step, start, time_unit))


def _from_imagej(file: Any) -> Calibration:
    """tifffile's own description is read alike, since a plain result has the same keys."""
    metadata = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    time_unit = TIME_NAMES.get(str(metadata.get("tunit", "sec")))
    timing = Timing.checked(_number(metadata.get("finterval")), _number(metadata.get("tstart")), time_unit)
    unit, depth = LENGTH_NAMES.get(str(metadata.get("unit"))), metadata.get("spacing")
    zero = {letter: _number(metadata.get(f"{letter.lower()}origin")) for letter in "XYZ"}
    if not isinstance(depth, int | float | None) or (
        unit is None and depth is None and not any(zero.values())
    ):
        return Calibration(timing=timing)
    sizes = dict(zip("XY", _pixel_size(file.pages.first.tags) or (1, 1), strict=True), Z=abs(depth or 1))
    for letter in "YZ":
        sizes[letter] *= ratio(LENGTH_NAMES.get(str(metadata.get(f"{letter.lower()}unit"))), unit)
    # ImageJ names the pixel at which the origin lies.
    return Calibration(sizes, {a: 0.0 - zero[a] * sizes[a] for a in "XYZ"}, unit, timing)


def ome_metadata(given: Calibration, axes: str, shape: Sequence[int]) -> dict[str, Any]:
    given, metadata = given.in_a_usual_unit(), dict[str, Any]()
    symbol, timing = LENGTH_SYMBOLS.get(given.unit or "", "pixel"), given.timing or Timing(0)
    time_symbol = TIME_SYMBOLS.get(timing.unit or "", "s")
    for letter, size in given.sizes.items():
        metadata |= {f"PhysicalSize{letter}": size, f"PhysicalSize{letter}Unit": symbol}
    if given.timing:
        metadata |= {"TimeIncrement": timing.step, "TimeIncrementUnit": time_symbol}

    def plane(place: dict[str, int]) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        for letter, start in given.origin.items() if any(given.origin.values()) else ():
            position = start + place.get(letter, 0) * given.sizes.get(letter, 0)
            facts |= {f"Position{letter}": position, f"Position{letter}Unit": symbol}
        if timing.start:
            facts |= {"DeltaT": timing.start + place.get("T", 0) * timing.step, "DeltaTUnit": time_symbol}
        return facts

    if plane({}):
        metadata["Plane"] = [plane(dict(zip(axes, place, strict=False))) for place in np.ndindex(*shape[:-2])]
    return metadata


def imagej_metadata(given: Calibration) -> tuple[dict[str, Any], tuple[float, float] | None]:
    """The description's keys, and the resolution."""
    given, metadata, resolution = given.in_a_usual_unit(), dict[str, Any](), None
    if sizes := given.sizes:
        resolution = 1 / sizes["X"], 1 / sizes["Y"]
        metadata["unit"] = LENGTH_SYMBOLS.get(given.unit or "", "pixel").replace("\u00b5", "u")
        metadata |= {"spacing": sizes["Z"]} if "Z" in sizes else {}
        metadata |= {f"{a.lower()}origin": -given.origin[a] / sizes[a] for a in sizes if given.origin.get(a)}
    if timing := given.timing:
        symbol = TIME_SYMBOLS.get(timing.unit or "", "s").replace("\u00b5", "u")
        metadata |= {"finterval": timing.step} | ({} if symbol == "s" else {"tunit": symbol})
        metadata |= {"tstart": timing.start} if timing.start else {}
    return metadata, resolution


def position_tags(origin: Mapping[str, float], resolution_unit: Any) -> list[tuple[Any, ...]]:
    """XPosition and YPosition as tifffile writes them, from micrometres."""
    scale = _MICROMETRES.get(resolution_unit, math.inf)
    places = {code: Fraction(origin.get(a, 0) / scale) for a, code in _POSITION.items()}
    if not any(places.values()) or not all(0 <= each < 2**30 for each in places.values()):
        return []
    nearest = {code: each.limit_denominator(2**31 // math.ceil(each + 1)) for code, each in places.items()}
    return [(code, "2I", 1, each.as_integer_ratio(), False) for code, each in nearest.items()]
