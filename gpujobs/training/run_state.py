"""All of a run that must survive: its progress, the schedule and the replicas' state, as one checkpoint."""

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
        self, learner: Learner, schedule: Schedule, files: RunFiles, fingerprint: dict[str, Any]
    ) -> None:
        self.learner, self.schedule, self.files, self.fingerprint = learner, schedule, files, fingerprint
        self.progress = TrainingProgress()
        self._given_settings = learner.settings()
        self._given_schedule = repr((schedule.kind, schedule.state()))
        self._origin = self._saved_at = time.monotonic()
        self.replica: State = {"weights": learner.weights(), "optimizer": learner.optimizer_state()}
        """The replicas' state when they were last asked for it."""
        self.last = self.checkpoint()

    @property
    def seconds(self) -> float:
        """The run's time so far, earlier attempts included."""
        return time.monotonic() - self._origin

    @property
    def saved_step(self) -> int:
        return int(self.last.state["standing"]["step"])

    @property
    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._saved_at

    def set_replica(self, state: State) -> None:
        """Take the replicas' state, and put it into the caller's model and optimizer."""
        spoiled = [key for key, value in state["weights"].items() if _has_nan(value)]
        if spoiled:
            step = self.progress.step - 1
            raise JobError(
                f"{spoiled[0]} holds NaN after step {step}; lower the learning rate, or set clip_norm", step
            )
        self.replica = {name: part for name, part in state.items() if name != "drift"}
        self.learner.load_state(state)

    def save(self, *also: str) -> None:
        """Make a checkpoint of the state that was last set, also under these names."""
        self.progress.seconds = self.seconds
        self.last = self.checkpoint()
        self.files.save(self.last, *also, LAST)
        self._saved_at = time.monotonic()

    def checkpoint(self) -> Checkpoint:
        # An extra state that isn't an array can't be stored among the weights.
        held = self.replica["weights"]
        weights = {key: value for key, value in held.items() if isinstance(value, np.ndarray)}
        extra = {key: value for key, value in held.items() if key not in weights}
        copies = {"records": list(self.progress.records), "epoch_scores": dict(self.progress.epoch_scores)}
        state = {
            "fingerprint": self.fingerprint,
            "standing": vars(self.progress) | copies,
            "replica": self.replica | {"weights": extra},
            "settings": self.learner.settings(),
            "given_settings": self._given_settings,
            "given_schedule": self._given_schedule,
            "schedule": (self.schedule.kind, copy.deepcopy(self.schedule.state())),
        }
        return Checkpoint(weights, state)

    def go_back(self) -> None:
        """Put the progress, the schedule and the caller's objects as they were at the last checkpoint."""
        self._load(self.last)
        self.schedule.load(copy.deepcopy(self.last.state["schedule"][1]))

    def resume(self, checkpoint: Checkpoint, monitor: str) -> list[str]:
        """Continue from an earlier attempt. Settings edited since are kept, and their names returned."""
        stored = checkpoint.state
        groups = zip(self._given_settings, stored["given_settings"], stored["settings"], strict=True)
        edits = [_edited_settings(*group) for group in groups]
        edited = sorted({name for edit in edits for name in edit} - {"initial_lr"})
        step, records = stored["standing"]["step"], stored["standing"]["records"]
        scores = [overall(record[monitor]) for record in records if monitor in record]
        if stored["given_schedule"] != self._given_schedule and self.schedule.catch_up(step, scores):
            # Catching up has moved the optimizer's settings to where the new schedule has them.
            for edit, before, now in zip(edits, self._given_settings, self.learner.settings(), strict=True):
                edit |= {n: v for n, v in now.items() if v != before.get(n) or n == self.learner.rate_name}
            edited.append("schedule")
        elif stored["schedule"][0] == self.schedule.kind:
            self.schedule.load(copy.deepcopy(stored["schedule"][1]))
        self._load(checkpoint)
        self.learner.change_settings(edits)
        self._origin -= self.progress.seconds
        self.last = self.checkpoint()
        return edited

    def _load(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.state
        self.progress = read_record(TrainingProgress, copy.deepcopy(stored["standing"]))
        self.replica = stored["replica"] | {"weights": checkpoint.weights | stored["replica"]["weights"]}
        self.learner.load_state(self.replica)
        self.learner.change_settings(stored["settings"])


def _edited_settings(
    given: dict[str, Any], given_before: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """A setting that equals the saved one is no edit: the caller's optimizer has been through the run."""
    changed = [name for name in given if name in given_before and given[name] != given_before[name]]
    return {name: given[name] for name in changed if given[name] != saved.get(name)}


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc" and bool(np.isnan(value).any())
