"""One call's part of a run: open the run directory, resume from its checkpoint, and run the loop."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import GpujobsError
from gpujobs.kernels.frameworks.learner import Schedule
from gpujobs.log.rundir import open_run
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.seeding import seed_host
from gpujobs.scheduler.workers.process import GRACE
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.text import note
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import History
from gpujobs.training.launchers.base import Hooks, Launcher
from gpujobs.training.loop import TrainingLoop
from gpujobs.training.messages import ReplicaSpec, State
from gpujobs.training.run_files import RunFiles, fingerprint
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState

SECONDS_TO_SAVE = 20.0
"""Seconds that a signal waits for the steps under way. Slurm follows SIGTERM with SIGKILL after 30."""


@dataclass
class TrainingCall:
    """The checked arguments of one `train_multi` call, which may continue a run of earlier attempts."""

    spec: ReplicaSpec
    options: RunOptions
    schedule: Schedule
    loader: Any
    validate: Any
    run_dir: str | os.PathLike[str] | None
    fresh: bool
    show: bool | None

    def run(self, launcher: Launcher) -> tuple[History, State]:
        """The history, and the replicas' state at the end."""
        launcher.prepare(self.spec)
        reader, validation = self._reader(self.loader, "loader"), None
        if self.validate is not None:
            (validation := self._reader(self.validate, "validate")).first()
        with nullcontext() if self.run_dir is None else open_run(self.run_dir, "training") as run:
            state = self._initial_state(RunFiles(run), reader)
            interrupts = Interrupts(SECONDS_TO_SAVE if run else GRACE)
            with (
                self._tracker(launcher, state, reader) as tracker,
                _closing(launcher, state),
                interrupts.held_back(),
            ):
                launcher.hooks = Hooks(tracker.note, interrupts.deliver_if_overdue)
                loop = TrainingLoop(
                    self.spec, self.options, reader, validation, launcher, state, tracker, interrupts
                )
                return loop.run(), state.replica

    def _reader(self, loader: Any, name: str) -> EpochReader:
        once = self.options.num_epoch == 1
        return EpochReader(loader, name, self.spec.seed, self.spec.learner.to_host, once)

    def _initial_state(self, files: RunFiles, reader: EpochReader) -> RunState:
        """The run's state at its start, or at the checkpoint that it continues from."""
        learner, first = self.spec.learner, reader.first()
        seed_host(self.spec.seed, "initial weights")
        learner.size_lazy_parts(first.pieces(1, 2)[0].x)
        state = RunState(learner, self.schedule, files, fingerprint(self.spec))
        if (checkpoint := files.last_checkpoint(state.fingerprint, self.fresh)) is None:
            state.progress.epoch_length = reader.likely_length()
            state.save()
        else:
            edited = state.resume(checkpoint, self.options.monitor)
            progress, changes = state.progress, f", with the new {', '.join(edited)}" if edited else ""
            note(
                f"continuing the run in {self.run_dir} after {progress.step:,} steps, in epoch "
                f"{progress.epoch}{changes}; --fresh, or fresh=True in Python, starts over"
            )
        if learner.has_batch_norm() and self.spec.microbatch is None and self.spec.strategy == "sync":
            note(
                "with BatchNorm, the result depends on the number of devices; set microbatch to prevent that"
            )
        return state

    def _tracker(self, launcher: Launcher, state: RunState, reader: EpochReader) -> Tracker:
        return Tracker(
            state.files.run,
            "train",
            total=self.options.total_steps(state.progress) if reader.length or state.progress.epoch else None,
            unit="steps",
            workers=[placement.label for placement in launcher.placements],
            done=state.progress.step,
            show=sys.stderr.isatty() if self.show is None else self.show,
        )


@contextmanager
def _closing(launcher: Launcher, state: RunState) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        launcher.close(grace=0)
        if state.files.run:  # or a second try with the same objects would find their scheduler ahead
            state.go_back()
        if isinstance(error, GpujobsError) and state.saved_step == 0:
            state.files.clear()  # initial weights mustn't pass for a trained model
        raise
    launcher.close(GRACE)
