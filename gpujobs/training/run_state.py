"""All of a run that must survive: the standing, the schedule and the replicas' state, as one checkpoint."""

import copy
import time
from typing import Any

import numpy as np

from gpujobs.errors import JobError
from gpujobs.kernels.frameworks.learner import Learner, Schedule
from gpujobs.log.checkpoint import LAST, Checkpoint
from gpujobs.log.stored import read_record
from gpujobs.training.history import TrainingProgress
from gpujobs.training.messages import State
from gpujobs.training.metrics import overall
from gpujobs.training.run_files import RunFiles


class RunState:
    """It holds the last checkpoint in memory too, so that a run without a directory can also go back."""

    def __init__(
        self, learner: Learner, schedule: Schedule, journal: RunFiles, fingerprint: dict[str, Any]
    ) -> None:
        self.learner, self.schedule, self.journal, self.fingerprint = learner, schedule, journal, fingerprint
        self.standing = TrainingProgress()
        self._given_settings = learner.settings()
        self._given_schedule = repr((schedule.kind, schedule.state()))
        self._origin = self._kept_at = time.monotonic()
        self.state: State = {"weights": learner.weights(), "optimizer": learner.optimizer_state()}
        """The replicas' state when they were last asked for it."""
        self.last = self.checkpoint()

    @property
    def seconds(self) -> float:
        """The run's time so far, over all its sittings."""
        return time.monotonic() - self._origin

    @property
    def kept_step(self) -> int:
        return int(self.last.state["standing"]["step"])

    @property
    def seconds_unkept(self) -> float:
        return time.monotonic() - self._kept_at

    def take(self, state: State) -> None:
        """Take the replicas' state, and put it into the caller's model and optimizer."""
        spoiled = [key for key, value in state["weights"].items() if _has_nan(value)]
        if spoiled:
            step = self.standing.step - 1
            raise JobError(
                f"{spoiled[0]} holds NaN after step {step}; lower the learning rate, or set clip_norm", step
            )
        self.state = {name: part for name, part in state.items() if name != "drift"}
        self.learner.load_state(state)

    def keep(self, *also: str) -> None:
        """Make a checkpoint of the state that was last taken, also under these names."""
        self.standing.seconds = self.seconds
        self.last = self.checkpoint()
        self.journal.save(self.last, *also, LAST)
        self._kept_at = time.monotonic()

    def checkpoint(self) -> Checkpoint:
        # An extra state that isn't an array can't stand among the weights.
        weights = {
            key: value for key, value in self.state["weights"].items() if isinstance(value, np.ndarray)
        }
        extra = {key: value for key, value in self.state["weights"].items() if key not in weights}
        standing = vars(self.standing) | {"records": list(self.standing.records)}
        return Checkpoint(
            weights,
            {
                "fingerprint": self.fingerprint,
                "standing": standing | {"epoch_scores": dict(self.standing.epoch_scores)},
                "replica": self.state | {"weights": extra},
                "settings": self.learner.settings(),
                "given_settings": self._given_settings,
                "given_schedule": self._given_schedule,
                "schedule": (self.schedule.kind, copy.deepcopy(self.schedule.state())),
            },
        )

    def go_back(self) -> None:
        """Put the standing, the schedule and the caller's objects as they were at the last checkpoint."""
        self._load(self.last)
        self.schedule.load(copy.deepcopy(self.last.state["schedule"][1]))

    def resume(self, checkpoint: Checkpoint, monitor: str) -> list[str]:
        """Take up an earlier sitting's run. Returns what the caller has edited since, which stands."""
        stored = checkpoint.state
        edits = [
            {name: value for name, value in now.items() if then.get(name, value) != value != last.get(name)}
            for now, then, last in zip(
                self._given_settings, stored["given_settings"], stored["settings"], strict=True
            )
        ]
        edited = sorted({name for edit in edits for name in edit} - {"initial_lr"})
        if stored["given_schedule"] != self._given_schedule and self._catch_up(stored["standing"], monitor):
            for edit, before, now in zip(edits, self._given_settings, self.learner.settings(), strict=True):
                edit |= {n: v for n, v in now.items() if v != before.get(n) or n == self.learner.rate_name}
            edited.append("schedule")
        elif stored["schedule"][0] == self.schedule.kind:
            self.schedule.load(copy.deepcopy(stored["schedule"][1]))
        self._load(checkpoint)
        self.learner.change_settings(edits)
        self._origin -= self.standing.seconds
        self.last = self.checkpoint()
        return edited

    def _catch_up(self, standing: dict[str, Any], monitor: str) -> bool:
        scores = [overall(record[monitor]) for record in standing["records"] if monitor in record]
        return self.schedule.catch_up(standing["step"], scores)

    def _load(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.state
        self.standing = read_record(TrainingProgress, copy.deepcopy(stored["standing"]))
        self.state = stored["replica"] | {"weights": checkpoint.weights | stored["replica"]["weights"]}
        self.learner.load_state(self.state)
        self.learner.change_settings(stored["settings"])


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc" and bool(np.isnan(value).any())
