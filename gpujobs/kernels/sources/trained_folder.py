"""`model.json`: what a folder written by `gpujobs train` says about its model.

It can name only built-in networks, so that opening a folder runs no foreign code.
"""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.sources.base import ModelSource
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.normalize import Normalize
from gpujobs.log.files import read_json, write_json
from gpujobs.log.stored import Keyed, NewerFormatError, check_format, read_record

FORMAT = 2
"""A folder is written as format 1 where that holds all of it, so that the first release can still open it."""
FILE, CHOICES = "model.json", "training.json"
NETWORKS = ("unet", "classifier")


@dataclass(frozen=True)
class Architecture(Keyed):
    """A built-in network's shape. It has one level for each width."""

    KEY = "Architecture(name, channels, classes, widths, kernels, strides)"

    name: str
    channels: int
    classes: int
    widths: tuple[int, ...]
    kernels: tuple[tuple[int, ...], ...]
    """For each level, the size of its convolutions along each axis."""
    strides: tuple[tuple[int, ...], ...]
    """For each level, how much smaller it is than the one above."""


@dataclass(frozen=True)
class Description(Keyed):
    """How to build a trained model, and how to apply it as it was trained."""

    KEY = "Description(architecture, normalize, activation, window, patch, labels, tta, names)"

    architecture: Architecture | None
    """None for the user's own model."""
    normalize: Normalize
    activation: str
    window: tuple[int, ...] | None = None
    """The size of a segmentation's training crops."""
    patch: tuple[int, ...] | None = None
    """The size of a classifier's patches."""
    labels: tuple[int, ...] | None = None
    """The label value of each class, where they aren't 0, 1, 2 and so on."""
    tta: bool = False
    """Whether to average over mirrored copies, unless the caller says otherwise."""
    names: tuple[str, ...] | None = None
    """The name of each class, where the labels were words."""
    output: int | None = None
    """The output to keep, of a user's model that may give several."""
    mirror_axes: tuple[int, ...] | None = field(default=None, repr=False)
    """Those along which it was mirrored in training. Fingerprints cover them through `Model`, with `tta`."""
    orientation: str | None = None
    spacing: tuple[float, ...] | None = None
    depth_axis: int | None = None
    """These three are what its scans were brought to, as in `Geometry`."""

    @property
    def channels(self) -> int | None:
        """Those of its input, if they are known."""
        return self.architecture.channels if self.architecture else None

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.orientation, self.spacing, self.depth_axis)

    @property
    def builtin(self) -> bool:
        return self.architecture is not None

    def build(self) -> Any:
        """The built-in network, untrained."""
        return PYTORCH.module("builtin_networks", "a built-in network").build(self.architecture)


class TrainedFolderSource(ModelSource):
    HINT = "a folder from gpujobs train"

    @classmethod
    def recognise(cls, name: str, path: Path) -> Self | None:
        if not os.path.isdir(path):
            return None
        description = read_description(path)
        if description is None or not description.builtin:
            raise InputError(
                f"{name} describes no built-in network. If it holds the weights of your own, "
                f"name that too: --model file.py:name --weights {name}"
            )
        return cls(name, description, PYTORCH, weights=path, description=description)

    def build(self) -> Any:
        return self.source.build()


def write_description(folder: Path, description: Description) -> None:
    has_steps = isinstance(description.normalize, str) and description.normalize not in ("zscore", "minmax")
    version = FORMAT if has_steps or description.geometry != Geometry() else 1
    write_json(folder / FILE, {"format": version, **asdict(description)}, durable=True)


def read_description(folder: Path) -> Description | None:
    """A folder's description, or None if it has none."""
    path = folder / FILE
    try:
        if (stored := read_json(path)) is None:
            return None
        check_format(stored["format"], FORMAT, folder)
        architecture = None if (shape := stored["architecture"]) is None else read_record(Architecture, shape)
        description = read_record(Description, stored, architecture=architecture)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or was not written by gpujobs train; copy it again") from None
    if architecture and architecture.name not in NETWORKS:
        raise InputError(
            f"{path} names the network {architecture.name!r}, which isn't built in; upgrade gpujobs"
        )
    if description.mirror_axes is None:  # the first release kept them only with the training's choices
        with suppress(OSError, ValueError, KeyError, TypeError):
            return replace(
                description, mirror_axes=tuple(read_json(folder / CHOICES)["feeding"]["mirror_axes"])
            )
    return description
