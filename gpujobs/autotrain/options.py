"""What the user has asked `gpujobs train` for."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from gpujobs.devices import DeviceList
from gpujobs.errors import InputError, check_positive, whole_number

DEFAULT_EPOCHS = 100
_LEAST = {"epochs": 1, "batch_size": 2, "width": 1, "threads": 1, "jitter": 0, "seed": 0}


@dataclass(frozen=True, kw_only=True)
class FixedOptions:
    """The options that a continued run must repeat."""

    patch: Sequence[int] | None = None
    normalize: str | tuple[float, float] | None = None
    orientation: str | None = None
    spacing: str | tuple[float, ...] | None = None
    width: int | None = None
    mirror: bool | None = None
    batch_size: int | None = None
    validation: float = 0.1
    ignore_label: int | None = None
    hard_negatives: float | None = None
    jitter: int | None = None
    seed: int = 0

    def fixed(self) -> dict[str, Any]:
        """These options, with lists for tuples so that they compare equal to the stored ones."""
        values = {field.name: getattr(self, field.name) for field in fields(FixedOptions)}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


@dataclass(frozen=True)
class TrainOptions(FixedOptions):
    """Each field is the flag of that name. None leaves the choice to the data and the devices."""

    images: Sequence[Path]
    out: Path
    labels: Sequence[Path] | None = None
    positions: Sequence[Path] | None = None
    axes: str | None = None
    dataset: str | None = None
    label_dataset: str | None = None
    model: str | None = None
    epochs: int | None = None
    minutes: float | None = None
    lr: float | None = None
    precision: str | None = None
    devices: DeviceList = None
    threads: int | None = None
    cluster: str | None = None
    log_dir: Path = Path("log")
    fresh: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        from gpujobs.loaders.volumes.geometry import Geometry  # here, so that --help needs no NumPy

        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                whole_number(flag(name), getattr(self, name), least)
        for length in self.patch or ():
            whole_number("--patch", length)
        stated = Geometry.stated(self.orientation, self.spacing)
        for name in ("orientation", "spacing"):  # in one spelling, for a continued run to compare
            if getattr(self, name) is not None:
                object.__setattr__(self, name, getattr(stated, name) or "none")
        check_positive("--minutes", self.minutes)
        check_positive("--lr", self.lr)
        if not 0 <= self.validation < 1:
            raise InputError(
                f"--validation is the share to hold out, from 0 to under 1, not {self.validation}"
            )
        if not 0 <= (self.hard_negatives or 0) <= 1:
            raise InputError(f"--hard-negatives is a share from 0 to 1, not {self.hard_negatives}")
        if not self.positions:
            self._refuse("goes with --positions, not with --labels", "hard_negatives", "jitter")
        if not self.labels:
            self._refuse("goes with --labels, not with --positions", "label_dataset", "ignore_label")
        given = [*self.images, *(self.labels or ()), *(self.positions or ())]
        if self.out.resolve() in {path.expanduser().resolve() for path in given}:
            raise InputError(
                f"{self.out} holds the data, and checkpoints would pass for scans; choose another -o"
            )
        if self.model:
            self._refuse("sizes the built-in network, not a --model", "width")

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"{flag(name)} {reason}; leave it out")

    @property
    def num_epoch(self) -> int | None:
        return self.epochs or (None if self.minutes else DEFAULT_EPOCHS)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
