"""`model.json`: what a folder written by `gpujobs train` says about its model.

It can name only built-in networks, so that opening a folder runs no foreign code.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.log.files import read_json, write_json

FORMAT = 1
FILE = "model.json"
NETWORKS = ("unet", "classifier")


@dataclass(frozen=True)
class Architecture:
    """A built-in network's shape. It has one level for each width."""

    name: str
    channels: int
    classes: int
    widths: tuple[int, ...]
    kernels: tuple[tuple[int, ...], ...]
    """For each level, the size of its convolutions along each axis."""
    strides: tuple[tuple[int, ...], ...]
    """For each level, how much smaller it is than the one above."""


@dataclass(frozen=True)
class Description:
    """How to build a trained model, and how to apply it as it was trained."""

    architecture: Architecture | None
    """None for the user's own model."""
    normalize: str | tuple[float, float] | None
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

    @property
    def builtin(self) -> bool:
        return self.architecture is not None

    def build(self) -> Any:
        """The network, as an untrained `torch.nn.Module`."""
        if self.architecture is None:
            raise InputError("this folder holds the weights of your own model; give that model with them")
        require("torch", "torch", "a built-in network")
        from gpujobs.kernels import networks

        return networks.build(self.architecture)


def write_description(folder: Path, description: Description) -> None:
    write_json(folder / FILE, {"format": FORMAT, **asdict(description)}, durable=True)


def read_description(folder: Path) -> Description | None:
    """A folder's description, or None if it has none."""
    path = folder / FILE
    try:
        stored = read_json(path)
        newer = stored is not None and stored["format"] > FORMAT
        description = None if stored is None or newer else _parse(stored)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or was not written by gpujobs train; copy it again") from None
    if newer:
        raise InputError(f"{folder} was written by a newer gpujobs (format {stored['format']}); upgrade")
    if description and description.architecture and description.architecture.name not in NETWORKS:
        name = description.architecture.name
        raise InputError(f"{path} names the network {name!r}, which isn't built in; upgrade gpujobs")
    return description


def _parse(stored: dict[str, Any]) -> Description:
    fields = {name: _frozen(value) for name, value in stored.items() if name != "format"}
    if (shape := fields["architecture"]) is not None:
        fields["architecture"] = Architecture(**{name: _frozen(value) for name, value in shape.items()})
    return Description(**fields)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
