"""What a training run has done so far."""

import math
from dataclasses import dataclass, field
from typing import Any

from gpujobs.training.metrics import Scores, overall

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
    """The records of `metrics.jsonl`, of which `history[name]` is a column.

    There is one for each epoch, or for each `validate_every` steps, and one for any steps after the last.
    """

    records: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int | None = None
    """The epoch, counted from 0, in which the monitored score was best."""
    ended_by: str = "num_epoch"
    """The option that ended the run, or `"loader"` if that was an iterator and ran out."""
    best_step: int | None = None
    """The number of updates at the best score."""
    model: Any = field(default=None, repr=False, compare=False)
    """The trained model, if it was given as a factory."""

    @property
    def loss(self) -> list[float]:
        """The mean training loss of each record, without the penalty."""
        return self["loss"]

    @property
    def val_loss(self) -> list[float]:
        """The validation loss of each record; empty if there was no validation."""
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
    """This and the next three are counted from the last record, which need not be an epoch's end."""
    epoch_samples: int = 0
    epoch_scores: Scores = field(default_factory=dict)
    max_staleness: int = 0
    rate_factor: float = 1.0
    """The schedule's factor on the learning rate at the latest step."""
    records: list[dict[str, Any]] = field(default_factory=list)
    unreported: list[dict[str, Any]] = field(default_factory=list)
    """The records of the steps that `on_step` has yet to see."""

    @property
    def unrecorded(self) -> bool:
        """Whether steps were made since the last record."""
        return self.step > (self.records[-1]["step"] if self.records else 0)

    def add_record(self, record: dict[str, Any], seconds: float) -> None:
        self.records = [*self.records, record]
        self.epoch_began, self.epoch_samples, self.epoch_scores, self.max_staleness = seconds, 0, {}, 0


class BestScore:
    """Follows the monitored score from record to record."""

    def __init__(self, monitor: str, maximize: bool) -> None:
        self._monitor, self._sign, self._best = monitor, -1 if maximize else 1, math.inf
        self.record: dict[str, Any] = {}
        self.stale = 0
        """The records since the best one."""

    def update(self, record: dict[str, Any]) -> float:
        """Returns its score."""
        score = overall(record.get(self._monitor, math.nan))
        if self._sign * score < self._best:
            self._best, self.record, self.stale = self._sign * score, record, 0
        else:
            self.stale += 1
        return score
