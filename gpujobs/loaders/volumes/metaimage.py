"""MetaImage. SimpleITK reads the geometry, but doesn't tell where and how the values are stored."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.loaders.volumes.arrays import HeldArray
from gpujobs.loaders.volumes.compressed import values_in
from gpujobs.loaders.volumes.source import Header, Source
from gpujobs.loaders.volumes.text_header import TextHeaderWriter, checked_data_file, header_lines
from gpujobs.loaders.volumes.units import LENGTH_NAMES, Timing
from gpujobs.loaders.volumes.volume import Volume
from gpujobs.loaders.volumes.world import LPS, letters_after, placed
from gpujobs.loaders.volumes.writer import ResultSpec

_NAMES = {"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONG_LONG", "f4": "FLOAT", "f8": "DOUBLE"}
_NAMES |= {f"u{code[1]}": f"U{name}" for code, name in _NAMES.items() if code[0] == "i"}
_TYPES = {name: code for code, name in _NAMES.items()} | {"LONG": "i4", "ULONG": "u4"}
_FIELD = re.compile(r"\s*(\w+)\s*[=:]\s*(.*)")
_OF_GEOMETRY = {"ElementSpacing", "ElementSize", "Offset", "Position", "Origin"}
_OF_GEOMETRY |= {"TransformMatrix", "Rotation", "Orientation"}


def read_header(path: Path, dataset: str | None) -> tuple[Source, Header]:
    # Imported here, so that the workers, which need only the writer, are spared its 100 MB.
    import SimpleITK

    fields, start = _parse(path)
    source = _values(path, fields, start) if _is_set(fields, "BinaryData", default="True") else None
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    if source is None:
        reader.SetFileName(str(path))
        source = HeldArray(SimpleITK.GetArrayFromImage(reader.Execute()).T)
    else:
        # By a descriptor, since SimpleITK can't take a name that isn't UTF-8.
        with open(path, "rb") as file:
            reader.SetFileName(f"/proc/self/fd/{file.fileno()}")
            reader.ReadImageInformation()
    header = _geometry(reader, reader.GetNumberOfComponents(), fields.get("DistanceUnits", ""))
    header = header if _OF_GEOMETRY & fields.keys() else Header(header.axes)
    style = {"metaimage": _is_set(fields, "CompressedData")}
    return source, replace(header, style=style)


def adopt(image: Any) -> tuple[Source, Header]:
    import SimpleITK

    header = _geometry(image, image.GetNumberOfComponentsPerPixel(), "")
    return HeldArray(SimpleITK.GetArrayFromImage(image).T), header


def _parse(path: Path) -> tuple[dict[str, str], int]:
    """The fields, and where the header ends."""
    fields = {}
    with open(path, "rb") as file:
        for match in filter(None, map(_FIELD.fullmatch, header_lines(file))):
            fields[match[1]] = match[2]
            if match[1] == "ElementDataFile":
                break
        for name in ("NDims", "DimSize", "ElementType", "ElementDataFile"):
            if name not in fields:
                raise ValueError(f"its header lacks the field {name}")
        for name in _OF_GEOMETRY & fields.keys():
            if "," in fields[name]:  # where SimpleITK would stop reading, and say nothing
                raise ValueError(f"its {name} has commas: write {fields[name].replace(',', '.')}")
        return fields, file.tell()


def _is_set(fields: dict[str, str], name: str, default: str = "") -> bool:
    return fields.get(name, default).startswith(("T", "t", "1"))


def _values(path: Path, fields: dict[str, str], start: int) -> Source:
    if (name := fields["ElementDataFile"]).upper() != "LOCAL":
        path, start = checked_data_file(path, name), 0
    sizes, channels = list(map(int, fields["DimSize"].split())), int(fields.get("ElementNumberOfChannels", 1))
    if len(sizes) != int(fields["NDims"]):
        raise ValueError(f"it has {fields['NDims']} axes and {len(sizes)} sizes")
    if (code := _TYPES.get(fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY"))) is None:
        raise ValueError(f"its values are of the unknown type {fields['ElementType']}")
    big = _is_set(fields, "BinaryDataByteOrderMSB", default=fields.get("ElementByteOrderMSB", ""))
    shape, dtype = [channels] * (channels > 1) + sizes, np.dtype(">" + code if big else "<" + code)
    codec, skip = "zlib" if _is_set(fields, "CompressedData") else None, int(fields.get("HeaderSize", 0))
    if skip == -1 and codec is None:  # the values are the last bytes
        start = max(start, os.path.getsize(path) - math.prod(shape) * dtype.itemsize)
    return values_in(path, codec, 0, shape, dtype, True, skip if skip > 0 else start)


def _geometry(image: Any, channels: int, unit: str) -> Header:
    """Of an image or its reader. ITK counts in LPS and seconds."""
    rank, origin = image.GetDimension(), image.GetOrigin()
    axes = "C" * (channels > 1) + letters_after(rank, channels > 1)
    steps = (np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()).T
    header = placed(axes, steps[:3, :3], origin[:3], LPS, LENGTH_NAMES.get(unit, "millimeter"))
    timing = Timing.checked(steps[3, 3], origin[3], None) if rank > 3 else None
    return replace(header, timing=timing and replace(timing, unit="second"))


class MetaImageWriter(TextHeaderWriter):
    codec, packed_suffix = "zlib", ".zraw"

    def __init__(self, out: Path, spec: ResultSpec, like: Volume, token: str) -> None:
        super().__init__(out, spec, like, token, packed=like.header.style.get("metaimage", False))

    def _lines(self, padding: str, packed_bytes: int) -> list[str]:
        steps, origin = self.steps_and_origin()
        spacing = np.linalg.norm(steps, axis=1)
        frame = {"TransformMatrix": steps / spacing[:, None], "Offset": origin, "ElementSpacing": spacing}
        fields = {
            "ObjectType": "Image",
            "NDims": len(origin),
            "Comment": f"gpujobs{padding}",
            "BinaryData": True,
            "BinaryDataByteOrderMSB": not np.little_endian,
            "CompressedData": self.packed,
            **({"CompressedDataSize": f"{packed_bytes:<20}"} if self.packed else {}),
            **({name: _numbers(values) for name, values in frame.items()} if self.has_frame else {}),
            "DimSize": _numbers(self.stored_shape[-len(origin) :]),
            **({"ElementNumberOfChannels": self.stored_shape[0]} if "C" in self.axes else {}),
            "ElementType": f"MET_{_NAMES[self.dtype.str[1:]]}",
            "ElementDataFile": self.data.name if self.data else "LOCAL",
        }
        return [f"{name} = {value}" for name, value in fields.items()]

    def _read(self) -> Source:
        return _values(self.out, *_parse(self.out))


def _numbers(values: Any) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))
