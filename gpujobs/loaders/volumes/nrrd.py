"""NRRD, with its header attached or detached, and 3D Slicer's segmentations. pynrrd parses the header."""

import colorsys
import io
import itertools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import nrrd
import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.arrays import HeldArray
from gpujobs.loaders.volumes.axes import SPACE
from gpujobs.loaders.volumes.boxes import blocks
from gpujobs.loaders.volumes.compressed import unpacked_bytes, values_in
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.text_header import TextHeaderWriter, checked_data_file, header_lines
from gpujobs.loaders.volumes.units import LENGTH_NAMES, METRES, TIME_NAMES, Timing, ratio
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.world import LAS, LPS, RAS, letters_after, placed
from gpujobs.loaders.volumes.writer import ResultSpec

_CODECS = {"raw": None, "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TEXT = ("ascii", "text", "txt")
# ITK, and so nearly every program, takes any other space for LPS.
_SIGNS = dict.fromkeys(["right-anterior-superior", "ras", "rast"], RAS)
_SIGNS |= dict.fromkeys(["left-anterior-superior", "las", "last"], LAS)
_DOMAIN = ("domain", "space", "time", "???", "none")
_FIELD = re.compile(r"\s*([^#:][^:]*):(?!=)(.*)")
_SPELLINGS = {"datafile": "data file", "lineskip": "line skip", "byteskip": "byte skip"}
_SPELLINGS |= {"axismins": "axis mins", "centers": "centerings"}
_MOST_SEGMENTS = 4096


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    with open(path, "rb") as file:
        fields = _parse(file)
        start = file.tell()
    source = _values(path, fields, start)
    style = {"nrrd": fields["encoding"], "skip": fields.get("byte skip", 0)}
    return source, replace(_geometry(fields), style=style)


def _parse(file: IO[bytes]) -> dict[str, Any]:
    """pynrrd gets the standard fields, tidied: by itself it would read the unit µm as m."""
    lines = header_lines(file)
    tidy = [next(lines)]
    if not tidy[0].startswith("NRRD"):
        raise ValueError("it has no NRRD header")
    for match in filter(None, map(_FIELD.fullmatch, itertools.takewhile(bool, lines))):
        name, value = _SPELLINGS.get(match[1].lower(), match[1].lower()), match[2]
        if name in ("space directions", "space origin", "measurement frame"):
            value = re.sub(r"\(.*?\)", lambda vector: "".join(vector[0].split()), value)
        tidy.append(f"{name}: {value.lower() if name in ('type', 'encoding', 'endian', 'kinds') else value}")
    fields = dict(nrrd.read_header(tidy))
    if lacking := [name for name in ("type", "dimension", "sizes", "encoding") if name not in fields]:
        raise ValueError(f"its header lacks the field {lacking[0]}")
    if len(fields["sizes"]) != fields["dimension"]:
        raise ValueError(f"it has {fields['dimension']} axes and {len(fields['sizes'])} sizes")
    return fields


def _values(path: Path, fields: dict[str, Any], start: int) -> Source:
    encoding, shape, skip = fields["encoding"], fields["sizes"].tolist(), fields.get("byte skip", 0)
    holder = checked_data_file(path, fields["data file"]) if "data file" in fields else path
    with open(holder, "rb") as file:
        file.seek(start if holder is path else 0)
        if encoding in _TEXT:
            return HeldArray(nrrd.read_data({k: v for k, v in fields.items() if k != "data file"}, file))
        for _ in itertools.islice(file, fields.get("line skip", 0)):
            pass
        start = file.tell()
    if encoding not in _CODECS:
        raise InputError(f"{path.name} has the encoding {encoding}, which isn't read: save it as raw or gzip")
    dtype, codec = _dtype(fields), _CODECS[encoding]
    if skip < -1:
        raise ValueError(f"its byte skip is {skip}")
    if skip == -1:  # the values are the last bytes
        skip = max(0, unpacked_bytes(holder, codec, start) - math.prod(shape) * dtype.itemsize)
    return values_in(holder, codec, skip, shape, dtype, True, start)


def _dtype(fields: dict[str, Any]) -> np.dtype:
    """pynrrd tells a type only by reading values, so it gets an array without any."""
    empty = {"dimension": 1, "sizes": np.zeros(1, int), "encoding": "raw"}
    stated = {name: fields[name] for name in ("type", "endian") if name in fields}
    return nrrd.read_data(empty | stated, io.BytesIO()).dtype


def _axes(fields: dict[str, Any]) -> str:
    """An axis is channels if its kind says so, or if others have a direction or spacing and it has none."""
    rank, space = fields["dimension"], fields.get("space", "").lower()
    kinds = [*fields.get("kinds", ()), *["domain"] * rank][:rank]
    steps = fields.get("space directions", fields.get("spacings", np.ones(rank)))
    stepless = np.isnan(np.reshape(steps, (rank, -1))).all(axis=1)
    stepless &= rank - stepless.sum() >= 2 and ("space directions" in fields or rank > 3)
    letters = [
        "T" if kind == "time" else "C" if kind not in _DOMAIN or alone else ""
        for kind, alone in zip(kinds, np.ravel(stepless), strict=True)
    ]
    timed = space.endswith("time") or space in ("rast", "last", "lpst")
    rest = iter(letters_after(letters.count(""), "C" in letters or (timed and "T" not in letters)))
    return "".join(letter or next(rest) for letter in letters)


def _geometry(fields: dict[str, Any]) -> Header:
    axes = _axes(fields)
    space = [axis for axis, letter in enumerate(axes) if letter in SPACE]
    if len(space) < 2:
        return Header(axes)
    if "space directions" in fields:
        steps = np.asarray(fields["space directions"], float)
        origin, units = fields.get("space origin", np.zeros(steps.shape[1])), fields.get("space units", ())
    elif "spacings" in fields:
        steps, origin, units = _without_directions(fields, space)
    else:
        return Header(axes)
    origin, units, width = np.nan_to_num(origin), [*units, *[""] * 4], min(steps.shape[1], 3)
    names = [LENGTH_NAMES.get(unit, "millimeter") for unit in units[:width]]
    factors = [ratio(name, names[0]) for name in names]
    signs = _SIGNS.get(fields.get("space", "").lower().removesuffix("-time"), LPS)
    header = placed(axes, steps[space, :width] * factors, origin[:width] * factors, signs, names[0])
    return replace(header, timing=_timing(fields, axes, steps, origin, units[3]))


def _without_directions(fields: dict[str, Any], space: list[int]) -> tuple[Any, Any, Any]:
    """Older files have a spacing for each axis, and the edge of its first cell or the place of its node."""
    rank = fields["dimension"]
    spacings = np.nan_to_num(fields["spacings"], nan=1)
    nodes = np.array([*fields.get("centerings", ()), *["cell"] * rank][:rank]) == "node"
    origin = fields.get("axis mins", np.full(rank, np.nan)) + np.where(nodes, 0, spacings / 2)
    units = [*fields.get("units", ()), *[""] * rank]
    return np.diag(spacings)[:, space], origin[space], [units[axis] for axis in space]


def _timing(fields: dict[str, Any], axes: str, steps: Any, origin: Any, unit: str) -> Timing | None:
    """From the world's fourth coordinate, or else from the time axis' own spacing."""
    if steps.shape[1] == 4:
        return Timing.checked(np.nanmax(steps[:, 3]), origin[3], TIME_NAMES.get(unit))
    if "T" not in axes or "spacings" not in fields:
        return None
    axis, units = axes.index("T"), [*fields.get("units", ()), *[""] * len(axes)]
    return Timing.checked(fields["spacings"][axis], 0, TIME_NAMES.get(units[axis]))


class NrrdWriter(TextHeaderWriter):
    codec, packed_suffix = "gzip", ".raw.gz"

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        self.for_slicer = out.name.lower().endswith(".seg.nrrd")
        self.segments: list[str] = []
        packed = self.for_slicer or like.header.style.get("nrrd", "raw") != "raw"
        super().__init__(out, spec, like, token, packed=packed)

    def _lines(self, padding: str, packed_bytes: int) -> list[str]:
        kinds = [{"C": "list", "T": "time"}.get(letter, "domain") for letter in self.stored_axes]
        fields = {
            "type": {"float32": "float", "float64": "double"}.get(self.dtype.name, self.dtype.name),
            "dimension": len(kinds),
            "sizes": nrrd.format_number_list(np.array(self.stored_shape)),
            "kinds": " ".join(kinds),
            "endian": "little" if np.little_endian else "big",
            "encoding": "gzip" if self.packed else "raw",
            **(self._frame_fields() if self.has_frame else {}),
            **({"data file": self.data.name} if self.data else {}),
        }
        lines = [f"{name}: {value}" for name, value in fields.items()]
        return ["NRRD0004", f"# gpujobs{padding}", *lines, *self.segments, ""]

    def _frame_fields(self) -> dict[str, Any]:
        (steps, origin), timed = self.steps_and_origin(), "T" in self.axes
        fields: dict[str, Any] = {"space dimension": len(origin)}
        if self.rank == 3 and (self.affine or not timed):
            fields = {"space": "left-posterior-superior" + "-time" * timed}
        fields["space directions"] = "none " * ("C" in self.axes) + nrrd.format_matrix(steps)
        fields["space origin"] = nrrd.format_vector(origin)
        if self.affine or self.unit in METRES or timed:
            fields["space units"] = " ".join(['"mm"'] * self.rank + ['"s"'] * timed)
        return fields

    def _pack(self, destination: Path) -> None:
        if self.for_slicer and self.dtype.kind in "ui" and "T" not in self.axes:
            self.segments = self._segments()
        super()._pack(destination)

    def _segments(self) -> list[str]:
        """One for each label of each channel, which Slicer calls a layer."""
        values, found = self.peek(), set[tuple[int, int]]()
        for layer, labels in enumerate(values if "C" in self.axes else [values]):
            labels = labels.transpose(np.argsort(labels.strides)[::-1])  # as on the disk
            for box in blocks(labels.shape, labels.itemsize):
                found |= {(layer, label) for label in np.unique(labels[box]).tolist() if label}
                if len(found) > _MOST_SEGMENTS:  # no list is better than a part of one
                    return []
        sizes = [*self.stored_shape["C" in self.axes :], 1][:3]
        lines = ["Segmentation_MasterRepresentation:=Binary labelmap"]
        for number, (layer, label) in enumerate(sorted(found)):
            # Steps of the golden ratio keep the hues of neighbouring labels apart.
            colour = colorsys.hsv_to_rgb((label + 7 * layer) * 0.618034 % 1, 0.6, 0.9)
            facts = {
                "ID": f"Segment_{number + 1}",
                "Name": f"label {label}" + f" of channel {layer}" * ("C" in self.axes),
                "LabelValue": label,
                "Layer": layer,
                "Color": " ".join(f"{part:.3f}" for part in colour),
                "Extent": " ".join(f"0 {size - 1}" for size in sizes),
            }
            lines += [f"Segment{number}_{name}:={value}" for name, value in facts.items()]
        return lines

    def _read(self) -> Source:
        return read_header(self.out, None)[0]
