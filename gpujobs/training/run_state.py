"""All of a run that must survive: its progress, the schedule and the replicas' state, as one checkpoint."""

import copy
import time
from dataclasses import replace
from typing import Any

import numpy as np

from gpujobs.errors import JobError
from gpujobs.kernels.frameworks.schedule import Schedule
from gpujobs.log.checkpoint import BEST, LAST, Checkpoint
from gpujobs.log.stored import read_record
from gpujobs.training.callback import Callback
from gpujobs.training.history import TrainingProgress
from gpujobs.training.messages import ReplicaSpec, State
from gpujobs.training.metrics import overall
from gpujobs.training.run_files import RunFiles, fingerprint


class RunState:
    """It holds the last checkpoint in memory too, so that a run without a directory can also go back."""

    def __init__(
        self,
        spec: ReplicaSpec,
        schedule: Schedule,
        files: RunFiles,
        callback: Callback,
        data: dict[str, Any],
        base: dict[str, str],
    ) -> None:
        """`base` has a digest of each frozen weight that the state is to leave out."""
        learner = self.learner = spec.learner
        self._spec, self.schedule, self.files, self.callback, self.data = (
            spec,
            schedule,
            files,
            callback,
            data,
        )
        self.fingerprint = fingerprint(spec)
        self._first_optimizer = self.fingerprint["optimizer"]
        self.progress = TrainingProgress()
        self._given_settings = learner.settings()
        self._given_schedule = repr((schedule.kind, schedule.state()))
        self._origin = self._saved_at = time.monotonic()
        self.replica: State = learner.state(base) | {"base": base}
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

    def set_replica(self, state: State) -> dict[str, Any]:
        """Take the replicas' state, and put it into the caller's model and optimizer.

        It lacks the frozen weights that haven't changed. Returns the weights as they were before.
        """
        spoiled = [key for key, value in state["weights"].items() if _has_nan(value)]
        if spoiled:
            step = self.progress.step - 1
            raise JobError(
                f"{spoiled[0]} holds NaN after step {step}; lower the learning rate, or set clip_norm", step
            )
        before, base = self.replica["weights"], self.replica["base"]
        if base.keys() & state["weights"].keys():  # a forward pass or a hook has changed a frozen weight
            base = {key: digest for key, digest in base.items() if key not in state["weights"]}
            before = self.learner.weights(base)
            self.last = replace(self.last, weights=before | self.last.weights, base=base)
        self.replica = {
            name: part for name, part in state.items() if name not in ("drift", "numbers", "loss_rule")
        }
        self.replica["base"] = base
        for name in {"weights", "kept"} & state.keys():
            self.replica[name] = before | state[name]
        self.callback.take_numbers(state.get("numbers", {}))
        self.learner.load_state(state)
        return before

    def take_callers(self) -> None:
        """Take the state from the caller's model and optimizer, which a callback has changed."""
        self._read_callers(self.replica["base"])
        if self._spec.factory:
            self._spec.factory.outdated = True
        now = fingerprint(self._spec)
        self.fingerprint = now if self.callback.lost else self.fingerprint | {"optimizer": now["optimizer"]}

    def _read_callers(self, base: dict[str, str]) -> None:
        """A weight that has been thawed or changed never returns to the base."""
        base = self.learner.unchanged(base)
        self.replica = self.learner.state(base) | {"loss_scale": self.replica.get("loss_scale"), "base": base}

    def save(self, *also: str, scored: State | None = None) -> None:
        """Make a checkpoint of the state that was last set, also under these names.

        The best one offers the weights that were `scored`, which a callback may have changed since.
        """
        self.progress.seconds = self.seconds
        self.last = self.checkpoint()
        if BEST in also:
            self.files.save(self.checkpoint(scored), BEST)
        self.files.save(self.last, *(name for name in also if name != BEST), LAST)
        self._saved_at = time.monotonic()

    def checkpoint(self, offered: State | None = None) -> Checkpoint:
        """Its weights are those for inference. Where training goes on from others, the state has those."""
        held, offered = self.replica["weights"], offered or self.replica
        # An extra state that isn't an array can't be stored among the weights.
        kept = offered.get("kept") or offered["weights"]
        weights = {key: value for key, value in kept.items() if isinstance(value, np.ndarray)}
        extra = {key: value for key, value in held.items() if key not in weights or weights[key] is not value}
        replica = {name: part for name, part in self.replica.items() if name not in ("kept", "base")}
        copies = {"records": list(self.progress.records), "epoch_scores": dict(self.progress.epoch_scores)}
        copies["unreported"] = copy.deepcopy(self.progress.unreported)
        state = {
            "fingerprint": self.fingerprint,
            "standing": vars(self.progress) | copies,
            "replica": replica | {"weights": extra},
            "settings": self.learner.settings(),
            "given_settings": self._given_settings,
            "given_schedule": self._given_schedule,
            "schedule": (self.schedule.kind, copy.deepcopy(self.schedule.state())),
            "data": self.data,
            "first_optimizer": self._first_optimizer,
            "groups": self.learner.groups(),
            "changes": dict(self._spec.changes),
            "lost_changes": list(self.callback.lost),
            "callback_numbers": self.callback.numbers,
        }
        return Checkpoint(weights, state, offered["base"])

    def go_back(self) -> None:
        """Put the progress, the schedule and the caller's objects as they were at the last checkpoint."""
        self._load(self.last)
        self.callback.go_back(self.last.state)
        self.schedule.load(copy.deepcopy(self.last.state["schedule"][1]))

    def resume(self, checkpoint: Checkpoint, monitor: str, base: dict[str, str]) -> list[str]:
        """Continue from an earlier attempt. Settings edited since are kept, and their names returned.

        Of `base`, those weights are left out from now on that are still frozen and the same.
        """
        stored = checkpoint.state
        groups = zip(self._given_settings, stored["given_settings"], stored["settings"], strict=False)
        edits = [_edited_settings(*group) for group in groups]
        edits += [{} for _ in stored["settings"][len(edits) :]]
        edited = sorted({name for edit in edits for name in edit} - {"initial_lr"})
        step, records = stored["standing"]["step"], stored["standing"]["records"]
        scores = [overall(record[monitor]) for record in records if monitor in record]
        if stored["given_schedule"] != self._given_schedule and self.schedule.catch_up(step, scores):
            # Catching up has moved the optimizer's settings to where the new schedule has them.
            for edit, before, now in zip(edits, self._given_settings, self.learner.settings(), strict=False):
                edit |= {n: v for n, v in now.items() if v != before.get(n) or n == self.learner.rate_name}
            edited.append("schedule")
        elif stored["schedule"][0] == self.schedule.kind:
            self.schedule.load(copy.deepcopy(stored["schedule"][1]))
        self.learner.add_groups(stored.get("groups", []))
        self.fingerprint = stored["fingerprint"]
        self._first_optimizer = stored.get("first_optimizer", self._first_optimizer)
        self._load(checkpoint)
        if base or checkpoint.base:
            self._read_callers(base)
        self.learner.change_settings(edits)
        self._origin -= self.progress.seconds
        self.last = self.checkpoint()
        return edited

    def _load(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.state
        self.progress = read_record(TrainingProgress, copy.deepcopy(stored["standing"]))
        self.replica = stored["replica"] | {"weights": checkpoint.weights | stored["replica"]["weights"]}
        self.replica["base"] = checkpoint.base
        if self.learner.has_optimizer_modes():
            self.replica["kept"] = checkpoint.weights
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
