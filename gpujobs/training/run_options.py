"""The options that say how long a run is, and what happens between its steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError, check_function, check_positive, whole_number
from gpujobs.log.checkpoint import epoch_name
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
    steps: int | None = None
    validate_every: int | None = None
    on_step: Callable[[dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        limits = self.num_epoch, self.steps, self.minutes, self.patience, self.on_epoch, self.on_step
        if all(limit is None for limit in limits):
            raise InputError(
                "with num_epoch=None the run would never end; give steps, minutes, patience or a callback"
            )
        for name in ("num_epoch", "steps", "patience", "validate_every", "checkpoint_every", "keep_every"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least=0 if name in ("num_epoch", "steps") else 1)
        check_positive("minutes", self.minutes)
        for name, function in self.callbacks.items():
            check_function(name, function, classes=False)

    @property
    def callbacks(self) -> dict[str, Any]:
        given = {"on_epoch": self.on_epoch, "on_step": self.on_step}
        return {name: function for name, function in given.items() if function is not None}

    @property
    def counts_steps(self) -> bool:
        """Whether the loader may be a stream, whose one epoch must stay open for the run to continue."""
        open_ended = self.num_epoch is None and self.on_step is not None
        return self.steps is not None or self.validate_every is not None or open_ended

    def record_due(self, step: int, epoch_ends: bool) -> bool:
        return epoch_ends if self.validate_every is None else step % self.validate_every == 0

    def out_of_time(self, seconds: float) -> bool:
        return self.minutes is not None and seconds >= self.minutes * 60

    def position(self, progress: TrainingProgress, seconds: float) -> Position:
        epochs = progress.epoch + min(1.0, progress.batch / (progress.epoch_length or math.inf))
        used = max(epochs / (self.num_epoch or math.inf), seconds / 60 / (self.minutes or math.inf))
        used = max(used, progress.step / (self.steps or math.inf))
        return Position(progress.step, progress.epoch, min(1.0, used))

    def total_steps(self, progress: TrainingProgress) -> int | None:
        if self.minutes is not None:
            return None
        if self.num_epoch is None or progress.epoch_length is None:
            return self.steps
        left = (self.num_epoch - progress.epoch) * progress.epoch_length - progress.batch
        total = progress.step + max(0, left)
        return total if self.steps is None else min(total, self.steps)

    def kept_names(self, epochs_done: int) -> list[str]:
        return [epoch_name(epochs_done)] if self.keep_every and epochs_done % self.keep_every == 0 else []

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
