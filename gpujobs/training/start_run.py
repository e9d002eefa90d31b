"""One call's part of a run: open the run directory, find the place, and drive a crew from there."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import GpujobsError
from gpujobs.kernels.frameworks.learner import Schedule
from gpujobs.loaders.randomness import seed_host
from gpujobs.log.rundir import open_run
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.workers.process import GRACE
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.text import note
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import History
from gpujobs.training.launchers.base import Hooks, Launcher
from gpujobs.training.loop import TrainingLoop
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.run_files import RunFiles, fingerprint
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState

SAVING_PATIENCE = 20.0
"""Seconds that a signal waits for the steps under way. Slurm follows SIGTERM with SIGKILL after 30."""


@dataclass
class TrainingCall:
    """What one call does of a run, which may have had earlier sittings."""

    recipe: ReplicaSpec
    plan: RunOptions
    schedule: Schedule
    loader: Any
    validate: Any
    run_dir: str | os.PathLike[str] | None
    fresh: bool
    progress: bool | None

    def run(self, crew: Launcher) -> tuple[History, RunState]:
        crew.prepare(self.recipe)
        feed, validation = self._feed(self.loader, "loader"), None
        if self.validate is not None:
            (validation := self._feed(self.validate, "validate")).first()
        with nullcontext() if self.run_dir is None else open_run(self.run_dir, "training") as run:
            keeper = self._keeper(RunFiles(run), feed)
            interrupts = Interrupts(SAVING_PATIENCE if run else GRACE)
            with self._tracker(crew, keeper, feed) as tracker, _closing(crew, keeper), interrupts.held_back():
                crew.hooks = Hooks(tracker.note, interrupts.deliver_if_overdue)
                driver = TrainingLoop(
                    self.recipe, self.plan, feed, validation, crew, keeper, tracker, interrupts
                )
                return driver.run(), keeper

    def _feed(self, loader: Any, name: str) -> EpochReader:
        feed = EpochReader(loader, name, self.recipe.seed, self.recipe.learner.to_host)
        if self.plan.num_epoch != 1:
            feed.refuse_single_use()
        return feed

    def _keeper(self, journal: RunFiles, feed: EpochReader) -> RunState:
        """The run's books, at its start or where it was left."""
        learner, first = self.recipe.learner, feed.first()
        seed_host(self.recipe.seed, "initial weights")
        learner.size_lazy_parts(first.pieces(1, 2)[0].x)
        keeper = RunState(learner, self.schedule, journal, fingerprint(self.recipe))
        if (checkpoint := journal.recall(keeper.fingerprint, self.fresh)) is None:
            keeper.standing.epoch_length = feed.likely_length()
            keeper.keep()
        else:
            edited = keeper.resume(checkpoint, self.plan.monitor)
            standing, changes = keeper.standing, f", with the new {', '.join(edited)}" if edited else ""
            note(
                f"continuing the run in {self.run_dir} after {standing.step:,} steps, in epoch "
                f"{standing.epoch}{changes}; --fresh, or fresh=True in Python, starts over"
            )
        if learner.has_batch_norm() and self.recipe.microbatch is None and self.recipe.strategy == "sync":
            note(
                "with BatchNorm, the result depends on the number of devices; set microbatch to prevent that"
            )
        return keeper

    def _tracker(self, crew: Launcher, keeper: RunState, feed: EpochReader) -> Tracker:
        return Tracker(
            keeper.journal.run,
            "train",
            total=self.plan.total_steps(keeper.standing) if feed.length or keeper.standing.epoch else None,
            unit="steps",
            workers=[placement.label for placement in crew.placements],
            done=keeper.standing.step,
            show=sys.stderr.isatty() if self.progress is None else self.progress,
        )


@contextmanager
def _closing(crew: Launcher, keeper: RunState) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        crew.close(grace=0)
        if keeper.journal.run:  # or a second try with the same objects would find their scheduler ahead
            keeper.go_back()
        if isinstance(error, GpujobsError) and keeper.kept_step == 0:
            keeper.journal.clear()  # initial weights mustn't pass for a trained model
        raise
    crew.close(GRACE)
