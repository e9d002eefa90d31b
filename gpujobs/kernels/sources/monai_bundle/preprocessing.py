"""From a bundle's preprocessing to a geometry and the steps of a normalisation."""

import math
import re
from dataclasses import replace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.sources.monai_bundle.entries import (
    NEEDED,
    Code,
    Component,
    OneOf,
    flattened,
    known,
    one_number,
)
from gpujobs.kernels.sources.monai_bundle.grid import BundleGeometry, Foreground
from gpujobs.kernels.sources.monai_bundle.intensities import FLOATS, INTENSITIES
from gpujobs.loaders.volumes.intensity import ChannelSteps, Normalization, Resample, Step
from gpujobs.loaders.volumes.orientation import checked_orientation
from gpujobs.nested import one_or_many

IMAGE = "image"
CONVERSIONS = ("EnsureTyped", "ToTensord", "ToDeviced", "CastToTyped", "ToNumpyd")
"""They change no value, as long as it stays a float."""
_LOADING = ("LoadImaged", "EnsureChannelFirstd", "AddChanneld")
_SPATIAL = ("Orientationd", "Spacingd", "CropForegroundd")
_READERS = (None, "nibabelreader", "itkreader", "pydicomreader", "nrrdreader", "pilreader", "numpyreader")
_ABOUT_METADATA = "image_only meta_keys meta_key_postfix overwriting simple_keys prune_meta_pattern"
_ABOVE = re.compile(r"\$\s*lambda (\w+)\s*:\s*\1\s*>\s*(-?[\d.]+)\s*")


def check_conversion(entry: Component, dtypes: OneOf = FLOATS) -> None:
    entry.take("device data_type wrap_sequence non_blocking", track_meta=OneOf(None, True), dtype=dtypes)


class Preprocessing:
    def __init__(self, transform: Any) -> None:
        self.geometry = BundleGeometry()
        self.applied: list[Component] = []
        """The transforms of the image."""
        self._steps: ChannelSteps = []
        transforms = flattened(transform)
        for each in transforms:
            if entry := known(each, *_LOADING, *_SPATIAL, *CONVERSIONS, *INTENSITIES).for_key(IMAGE):
                with entry.reading():
                    self._add(entry)
                self.applied.append(entry)
        if transforms and not self.applied:
            raise InputError(f"none of its preprocessing is for the key {IMAGE!r}, which the network gets")

    def has(self, name: str) -> bool:
        return any(entry.name == name for entry in self.applied)

    def is_undone_by(self, transform: Any) -> bool:
        """Whether inverting `transform` leads back to the scan's grid."""
        others = flattened(transform)
        if not all(isinstance(each, Component) for each in others):
            return False
        own = [entry.id for entry in self.applied if entry.name in _SPATIAL]
        return [each.id for each in others if each.name in _SPATIAL and each.for_key(IMAGE)] == own

    def normalization(self, padding: str) -> Normalization:
        return Normalization.of(self._steps, padding)

    def _add(self, entry: Component) -> None:
        if entry.name in _SPATIAL and self.has(entry.name):
            raise entry.refusal("a second time")
        if entry.name in INTENSITIES:
            self._steps += INTENSITIES[entry.name](entry)
        elif entry.name in CONVERSIONS:
            check_conversion(entry)
        elif entry.name == "LoadImaged":
            given = entry.take(
                f"{_ABOUT_METADATA} ensure_channel_first expanduser", reader=None, dtype=FLOATS
            )
            reader = given.reader
            if isinstance(reader, Component):
                reader.take()
                reader = reader.name
            if (reader and str(reader).lower()) not in _READERS:
                raise entry.refusal(f"with reader={reader}")
        elif entry.name in _LOADING:
            entry.take("strict_check meta_keys meta_key_postfix", channel_dim=OneOf(None, "no_channel", -1))
        else:
            read = {"Orientationd": self._orientation, "Spacingd": self._spacing}.get(entry.name, self._crop)
            self.geometry = replace(self.geometry, **read(entry))

    def _orientation(self, entry: Component) -> dict[str, Any]:
        usual = [None, [["L", "R"], ["P", "A"], ["I", "S"]], (("L", "R"), ("P", "A"), ("I", "S"))]
        given = entry.take(axcodes=None, as_closest_canonical=False, labels=OneOf(*usual), lazy=OneOf(False))
        orientation = "RAS" if given.as_closest_canonical else checked_orientation(given.axcodes)
        return {"orientation": orientation, "turned_last": self.has("Spacingd")}

    def _spacing(self, entry: Component) -> dict[str, Any]:
        given = entry.take(
            "ensure_same_shape",
            pixdim=NEEDED,
            min_pixdim=(),
            max_pixdim=(),
            mode=OneOf("bilinear", "trilinear", "linear", "nearest"),
            padding_mode=OneOf("border", "zeros"),
            align_corners=OneOf(False, True, None),  # MONAI's coordinates make up for it
            dtype=FLOATS,
            **dict.fromkeys(("diagonal", "scale_extent", "recompute_affine", "lazy"), OneOf(False)),
        )
        spacing, *limits = (
            tuple(map(float, one_or_many(sizes or ())))
            for sizes in (given.pixdim, given.min_pixdim, given.max_pixdim)
        )
        if not spacing or not all(map(math.isfinite, spacing)):
            raise ValueError("pixdim is empty or not finite")
        self._steps.append(Resample())
        order, zeros = int(given.mode != "nearest"), given.padding_mode == "zeros"
        return {"spacing": spacing, "limits": tuple(limits), "orders": (order, order), "zeros": zeros}

    def _crop(self, entry: Component) -> dict[str, Any]:
        select = entry.args.get("select_fn")
        above = _ABOVE.fullmatch(select.text) if isinstance(select, Code) else None
        given = entry.take(
            f"mode start_coord_key end_coord_key {'select_fn' if above else ''}",  # it never pads
            source_key=OneOf(NEEDED, IMAGE),
            channel_indices=None,
            margin=0,
            allow_smaller=False,
            k_divisible=OneOf(1),
            lazy=OneOf(False),
        )
        margin = int(one_number(entry, "margin", given.margin))
        if margin < 0 or (margin and not given.allow_smaller):
            raise entry.refusal(f"with margin={margin}" + ", unless allow_smaller is true" * (margin > 0))
        steps = [step for step in self._steps if isinstance(step, Step) and not step.measured]
        if len(steps) < len(self._steps):
            raise entry.refusal("after a transform that takes statistics, or has numbers for each channel")
        before, after = tuple(steps), None
        if Resample() in steps:
            before, after = before[: steps.index(Resample())], before[steps.index(Resample()) + 1 :]
        channels = (
            None if given.channel_indices is None else tuple(map(int, one_or_many(given.channel_indices)))
        )
        return {"foreground": Foreground(before, after, float(above[2]) if above else 0, channels, margin)}
