"""The options that say how long a run is, and what happens between its steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError, check_function, check_positive, whole_number
from gpujobs.training.history import RESERVED, TrainingProgress
from gpujobs.training.metrics import is_whole_set
from gpujobs.training.schedules import Position

CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class RunOptions:
    num_epoch: int | None
    minutes: float | None
    monitor: str
    maximize: bool
    patience: int | None
    on_epoch: Callable[[dict[str, Any]], Any] | None
    checkpoint_every: int | None
    keep_every: int | None

    def __post_init__(self) -> None:
        if self.num_epoch is None and self.minutes is None and not (self.patience or self.on_epoch):
            raise InputError(
                "with num_epoch=None the run would never end; give minutes, patience or on_epoch"
            )
        for name in ("num_epoch", "patience", "checkpoint_every", "keep_every"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=0 if name == "num_epoch" else 1)
        check_positive("minutes", self.minutes)
        if self.on_epoch is not None:
            check_function("on_epoch", self.on_epoch, classes=False)

    def out_of_time(self, seconds: float) -> bool:
        return self.minutes is not None and seconds >= self.minutes * 60

    def position(self, progress: TrainingProgress, seconds: float) -> Position:
        epochs = progress.epoch + min(1.0, progress.batch / (progress.epoch_length or math.inf))
        used = max(epochs / (self.num_epoch or math.inf), seconds / 60 / (self.minutes or math.inf))
        return Position(progress.step, progress.epoch, min(1.0, used))

    def total_steps(self, progress: TrainingProgress) -> int | None:
        if self.num_epoch is None or self.minutes is not None or progress.epoch_length is None:
            return None
        left = (self.num_epoch - progress.epoch) * progress.epoch_length - progress.batch
        return progress.step + max(0, left)

    def checkpoint_due(self, step: int, steps_since: int, seconds_since: float) -> bool:
        if self.checkpoint_every is None:
            return seconds_since >= CHECKPOINT_SECONDS
        return step // self.checkpoint_every > (step - steps_since) // self.checkpoint_every


def monitored(monitor: str | None, metrics: Mapping[str, Any], validated: bool) -> str:
    """The name in the records of the score that decides which epoch is best."""
    if not isinstance(metrics, Mapping):
        raise InputError(
            f"metrics must map names to functions of (output, target), not be a {type(metrics).__name__}"
        )
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name or name in RESERVED or name.startswith("val_"):
            raise InputError(
                f"a metric can't be named {name!r}, since the records use that; choose another name"
            )
        if not is_whole_set(metric):
            check_function(f"the metric {name!r}", metric, classes=False)
    scores = ["loss", *metrics]
    name = "loss" if monitor is None else str(monitor)
    if name.removeprefix("val_") not in scores:
        raise InputError(f"monitor must be one of {', '.join(scores)}, not {monitor!r}")
    if name.startswith("val_") and not validated:
        raise InputError(f"monitor={name!r} needs a loader to validate on; pass validate=")
    return f"val_{name.removeprefix('val_')}" if validated else name
