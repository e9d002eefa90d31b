"""Reading TIFF: plain stacks, ImageJ hyperstacks and OME-TIFF, compressed or not."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.limits import check_array
from gpujobs.loaders.volumes.raw import RawArray
from gpujobs.loaders.volumes.source import METRES, Header, Source, lengths
from gpujobs.loaders.volumes.tiff_pages import TiffPages

SYMBOLS = {"nanometer": "nm", "micrometer": "\u00b5m", "millimeter": "mm", "centimeter": "cm", "meter": "m"}
_UNITS = {symbol: unit for unit, symbol in SYMBOLS.items()} | dict.fromkeys(
    ["um", "micron", "microns", "\u03bcm", "\\u00B5m"], "micrometer"
)
Calibration = tuple[dict[str, Any], str | None]


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with _faults_raised(), _open(path, dataset) as file:
        index = _choose_series(path.name, file.series, dataset)
        series = file.series[index]
        shape, axes = tuple(series.shape), series.axes
        check_array(path.name, shape, np.dtype(series.dtype))
        source: Source
        if series.dataoffset is not None and not series.is_multifile:
            dtype = series.dtype.newbyteorder(file.byteorder)
            source = RawArray.checked(
                Path(series.keyframe.parent.filehandle.path), series.dataoffset, shape, dtype
            )
        else:
            source = TiffPages(path, series, index)
        axes = _letters(axes, shape)
        sizes, unit = _ome_calibration(file, index) if series.kind == "ome" else _imagej_calibration(file)
        spacing = lengths([sizes.get(letter, 1) for letter in axes]) if sizes else None
        return source, Header(axes, spacing, unit=unit if spacing else None, style={"tiff": series.kind})


def _open(path: Path, dataset: str | None) -> Any:
    """A stack that was saved with one call for each page has as many series, and is one volume."""
    file = tifffile.TiffFile(path)
    try:
        if dataset is not None or not file.is_shaped or len(file.series) == 1:
            return file
        if len({(s.shape, s.dtype) for s in file.series}) > 1 or len(file.series[0]) > 1:
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return tifffile.TiffFile(path, is_shaped=False)


@contextmanager
def _faults_raised() -> Iterator[None]:
    """Of a file that is cut short, tifffile logs a line and returns the pages that are left."""
    faults, thread = [], threading.get_ident()

    def catch(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        text = record.getMessage().rpartition("> ")[2]
        if any(
            sign in text for sign in ("page offset", "corrupted", "missing", "failed to re", "first page")
        ):
            faults.append(text)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(catch)
    try:
        yield
    finally:
        logger.removeFilter(catch)
        if faults:
            raise ValueError(faults[0])


def _choose_series(name: str, series: list[Any], dataset: str | None) -> int:
    """The first, if the others are smaller, as thumbnails and labels are."""
    if dataset is None and all(other.size < series[0].size for other in series[1:]):
        return 0
    for index, one in enumerate(series):
        if dataset is not None and str(dataset) in (str(index), one.name):
            return index
    listed = ", ".join(f"{index} {one.shape}" for index, one in enumerate(series[:8]))
    problem = f"holds {len(series)} images" if dataset is None else f"has no image {dataset!r}"
    raise InputError(f"{name} {problem}: choose with --dataset from {listed}")


def _letters(axes: str, shape: tuple[int, ...]) -> str:
    """S is channels. I and Q, which tifffile gives to axes without a name, are depth and then channels."""
    letters = list(axes)
    for unnamed, meaning in (("S", "C"), ("IQ", "Z"), ("IQ", "C")):
        places = [i for i, letter in enumerate(letters) if letter in unnamed]
        if places and meaning not in letters:
            letters[max(places, key=lambda i: (shape[i] > 1, i))] = meaning
    return "".join(letters)


def _ome_calibration(file: Any, index: int) -> Calibration:
    pixels = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")[index].attrib
    units = {
        letter: _UNITS.get(pixels.get(f"PhysicalSize{letter}Unit", "um"))
        for letter in "XYZ"
        if f"PhysicalSize{letter}" in pixels
    }
    unit = next(iter(units.values()), None)
    factors = {letter: METRES[own] / METRES[unit] if own and unit else 1 for letter, own in units.items()}
    return {letter: float(pixels[f"PhysicalSize{letter}"]) * factors[letter] for letter in units}, unit


def _imagej_calibration(file: Any) -> Calibration:
    metadata = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    unit, depth = _UNITS.get(str(metadata.get("unit"))), metadata.get("spacing")
    if not isinstance(depth, int | float | None) or (unit is None and depth is None):
        return {}, None
    sizes = {"Z": abs(depth or 1)}
    for letter in "XY":
        pixels, length = file.pages.first.tags.valueof(f"{letter}Resolution", (1, 1))
        sizes[letter] = length / pixels if pixels else 1
    return sizes, unit
