"""What a training run has done so far."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpujobs.training.metrics import Scores

RESERVED = (
    "epoch",
    "step",
    "loss",
    "penalty",
    "lr",
    "seconds",
    "samples_per_second",
    "staleness",
    "max_staleness",
)
"""The names in a record that no metric may take."""


@dataclass
class History:
    """One record for each finished epoch, as in `metrics.jsonl`. `history[name]` is a column of them."""

    records: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    """The epoch, counted from 0, in which the monitored score was best."""
    ended_by: str = "num_epoch"
    """What ended the run: `"num_epoch"`, `"minutes"`, `"patience"` or `"on_epoch"`."""

    @property
    def loss(self) -> list[float]:
        """The mean training loss of each epoch, without the penalty."""
        return self["loss"]

    @property
    def val_loss(self) -> list[float]:
        """The validation loss after each epoch; empty if there was no validation."""
        return [record["val_loss"] for record in self.records if "val_loss" in record]

    def __getitem__(self, name: str) -> list[Any]:
        if self.records and not any(name in record for record in self.records):
            raise KeyError(f"{name!r} was not recorded; there are {', '.join(self.records[-1])}")
        return [record.get(name, math.nan) for record in self.records]


@dataclass
class TrainingProgress:
    """How far a run is. A checkpoint holds this beside the model and the optimizer."""

    epoch: int = 0
    batch: int = 0
    """The batches of `epoch` that are done."""
    step: int = 0
    seconds: float = 0.0
    """The run's time, earlier attempts included."""
    epoch_length: int | None = None
    epoch_began: float = 0.0
    epoch_samples: int = 0
    epoch_scores: Scores = field(default_factory=dict)
    max_staleness: int = 0
    rate_factor: float = 1.0
    """The schedule's factor on the learning rate at the latest step."""
    records: list[dict[str, Any]] = field(default_factory=list)


class BestScore:
    """Follows the monitored score from epoch to epoch."""

    def __init__(self, maximize: bool) -> None:
        self._sign, self._best, self._seen = -1 if maximize else 1, math.inf, 0
        self.best_epoch: int | None = None
        self.stale = 0
        """The epochs since the best one."""

    def update(self, value: float) -> None:
        if self._sign * value < self._best:
            self._best, self.best_epoch, self.stale = self._sign * value, self._seen, 0
        else:
            self.stale += 1
        self._seen += 1
