"""The training loop. It reads the loader, and decides when to validate, call back, save and end."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError
from gpujobs.log.checkpoint import BEST
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.training import batch_job, metrics
from gpujobs.training.batches import Batch
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import BestScore, History, TrainingProgress
from gpujobs.training.launchers.base import ReplicasLost
from gpujobs.training.messages import ReplicaSpec, State
from gpujobs.training.pipeline import Pipeline
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState

SHARING_NOTE = (
    "on_step refers to {}, which is part of the training, so the workers' state is fetched and compared "
    "after every step; if that is too slow, leave it to on_epoch"
)


@dataclass
class TrainingLoop:
    spec: ReplicaSpec
    options: RunOptions
    reader: EpochReader
    validation: EpochReader | None
    replicas: Pipeline
    state: RunState
    tracker: Tracker
    interrupts: Interrupts
    step_shares: str = ""
    """What `on_step` calls a part of the model or the loss, if it refers to one."""

    @property
    def progress(self) -> TrainingProgress:
        return self.state.progress

    def run(self) -> History:
        while True:
            try:
                return self._run_from_checkpoint()
            except ReplicasLost as failure:
                self.tracker.note(f"{failure}; going back to the checkpoint of step {self.state.saved_step}")
                self.state.go_back()
                self.tracker.advance(self.progress.step - self.tracker.done)

    def _run_from_checkpoint(self) -> History:
        self.replicas.begin()
        self._best = BestScore(self.options.monitor, self.options.maximize)
        self._best_unsaved: State | None = None
        self._stopped_by: str | None = None
        for record in self.progress.records:
            self._best.update(record)
        self.state.files.begin(
            self.progress.records,
            fingerprint=self.state.fingerprint,
            monitor=self.options.monitor,
            microbatch=self.spec.microbatch,
            threads=self.replicas.launcher.placements[0].threads,
        )
        if self.step_shares:
            self.replicas.note(SHARING_NOTE.format(self.step_shares))
        if self.progress.batch:
            self._after_step()  # a stop may have come between a step and what follows it
        while not (ending := self._ending()):
            if self._train_epoch():
                self._close_epoch()
        if self.progress.unrecorded:
            self._record(scheduled=False)
        if self._keeps_state and self._differs_from_checkpoint:
            self._save()
        self.replicas.fetch()
        if ending == "loader":
            self.replicas.note(
                f"the loader has run out after {self.progress.step:,} steps, which ends the run"
            )
        best = self._best.record
        return History(self.progress.records, best.get("epoch"), ending, best.get("step"))

    @property
    def _keeps_state(self) -> bool:
        """Whether each record is saved. The average strategy averages then, with or without a directory."""
        return bool(self.state.files.run or self.options.on_epoch or self.spec.strategy == "average")

    @property
    def _differs_from_checkpoint(self) -> bool:
        saved, progress = self.state.last.state["standing"], self.progress
        return (saved["step"], len(saved["records"])) != (progress.step, len(progress.records))

    def _ending(self) -> str | None:
        options, progress = self.options, self.progress
        if self._stopped_by:
            return self._stopped_by
        if options.num_epoch is not None and progress.epoch >= options.num_epoch:
            return "num_epoch"
        if options.steps is not None and progress.step >= options.steps:
            return "steps"
        if self.reader.one_pass and progress.epoch:
            return "loader"
        if progress.batch and not options.counts_steps:
            return None  # an epoch that was begun gets its record
        if options.patience is not None and self._best.stale >= options.patience:
            return "patience"
        return "minutes" if progress.step and options.out_of_time(self.state.seconds) else None

    def _train_epoch(self) -> bool:
        """Returns whether the epoch is over. If the run ends within it, a longer one goes on from there."""
        progress, options = self.progress, self.options
        self.replicas.renew()
        for batch, loading in self._read(self.reader, progress.epoch, progress.batch):
            progress.epoch_length = self.reader.length or progress.epoch_length
            factor = self.state.schedule.factor(options.position(progress, self.state.seconds))
            self.replicas.step(batch, loading, factor)
            self.state.schedule.after_step()
            self._after_step()
            if self._ending():
                over = progress.batch == self.reader.length
                break
            if options.out_of_time(self.state.seconds):
                over = not options.counts_steps
                break
            if self._checkpoint_due():
                self._save()
        else:
            progress.epoch_length, over = progress.batch, True
        self.replicas.drain()
        self._report_steps()
        return over

    def _after_step(self) -> None:
        """Validate if that is due before the epoch's end, and then call `on_step`, which sees the scores."""
        progress, options = self.progress, self.options
        due = options.record_due(progress.step, epoch_ends=progress.batch == self.reader.length)
        recording = progress.unrecorded and (
            progress.step == options.steps or (due and options.validate_every)
        )
        if recording:
            self._record(scheduled=due)
        if options.on_step and (self.step_shares or self.spec.strategy != "async"):
            self.replicas.drain()  # so that the next step follows what it changes
        self._report_steps()
        if recording and self._keeps_state:
            self._save()

    def _report_steps(self) -> None:
        callback, unreported = self.state.callback, self.progress.unreported
        while unreported:
            if self.step_shares:
                self.replicas.fetch()
            watching = callback.watching(self.replicas.note) if self.step_shares else callback.unwatched()
            with self._saving_if_stopped(), self._following_callback():
                with callback.watching_settings(self.replicas.note), watching:
                    self._stop_if("on_step", unreported[0])
                del unreported[0]
            if callback.changed:
                self._save()  # no earlier checkpoint could be gone back to

    def _stop_if(self, name: str, record: dict[str, Any]) -> None:
        if self.state.callback.stops(name, record):
            self._stopped_by = self._stopped_by or name

    @contextmanager
    def _following_callback(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.state.callback.changed:
                self.state.take_callers()
                self.replicas.outdated = True

    @property
    def _can_save(self) -> bool:
        """Saving averages the replicas, and at any other step than theirs that would change the result."""
        return self.progress.step % self.spec.sync_every == 0 or self.progress.step == self.state.saved_step

    def _checkpoint_due(self) -> bool:
        step, state = self.progress.step, self.state
        return (
            self._can_save
            and step > state.saved_step
            and self.options.checkpoint_due(step, step - state.saved_step, state.seconds_unsaved)
        )

    def _close_epoch(self) -> None:
        progress, options = self.progress, self.options
        by_epoch = options.validate_every is None
        if progress.unrecorded and (by_epoch or progress.epoch + 1 == options.num_epoch):
            self._record(scheduled=by_epoch)
        record = self._training_record() if progress.unrecorded else progress.records[-1]
        if self._keeps_state:
            self.replicas.fetch()
        progress.epoch, progress.batch = progress.epoch + 1, 0
        self.tracker.event("epoch", epoch=record["epoch"], step=record["step"])
        try:
            if options.on_epoch:
                with (
                    self._following_callback(),
                    self.state.callback.watching(self.replicas.note),
                    self.interrupts.allowed(only_ctrl_c=True),  # a continued run wouldn't call it again
                ):
                    self._stop_if("on_epoch", record)
        finally:
            if self._keeps_state:
                self._save(*options.kept_names(progress.epoch))

    def _record(self, scheduled: bool) -> None:
        """Validate, and log the scores. A record that only the run's end has caused moves no schedule."""
        self.replicas.drain()
        progress, options, record = self.progress, self.options, self._training_record()
        scores = self.replicas.validate(self._read(self.validation, 0, 0)) if self.validation else {}
        record |= scores
        record["seconds"] = self.state.seconds - progress.epoch_began
        if options.monitor not in record:
            raise InputError(f"{options.monitor} has several named values; monitor a metric that has one")
        score = self._best.update(record)
        if scheduled:
            self.state.schedule.after_epoch(score, self._best.stale)
        if self._keeps_state:
            self.replicas.fetch()
            if self.validation is not None and self._best.stale == 0:
                self._best_unsaved = self.state.replica  # a callback may change it before it is saved
        progress.add_record(record, self.state.seconds)
        if progress.unreported:
            progress.unreported[-1] |= scores
        self.replicas.metrics.begin()
        self.state.files.log(record)
        if self.replicas.board:
            self.replicas.board.write("mean", record)

    def _training_record(self) -> dict[str, Any]:
        """For the steps since the last record."""
        progress = self.progress
        epoch = progress.epoch if progress.batch else progress.epoch - 1
        record = {"epoch": epoch, "step": progress.step, **metrics.means(progress.epoch_scores)}
        record |= self.replicas.metrics.values()
        record |= self.replicas.rate(self.spec.learner.settings(), progress.rate_factor)
        if "staleness" in record:
            record["max_staleness"] = progress.max_staleness
        record["samples_per_second"] = progress.epoch_samples / (self.state.seconds - progress.epoch_began)
        return record

    def _read(self, reader: EpochReader, epoch: int, start: int) -> Iterator[tuple[Batch, float]]:
        """Each batch, with the seconds that the loader took over it."""
        began = time.monotonic()
        with self._saving_if_stopped(reader):
            batches = reader.epoch(epoch, start)
        while True:
            with self._saving_if_stopped(reader):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch, time.monotonic() - began
            began = time.monotonic()

    @contextmanager
    def _saving_if_stopped(self, reader: EpochReader | None = None) -> Iterator[None]:
        """Around a loader, or `on_step`. Neither their errors nor a signal cost a finished step.

        Signals take effect while a loader is read, at a step where saving doesn't change the result.
        """
        exact = self._can_save or reader not in (None, self.reader)  # validating averages the replicas too
        try:
            with self.interrupts.allowed() if reader and exact else nullcontext():
                yield
        except BaseException:
            # The error may only be that a loader's processes have died of the signal.
            if not exact:
                self.interrupts.deliver()
            with suppress(ReplicasLost):
                if self.progress.step > self.state.saved_step or self._best_unsaved:
                    self._save()
            self.interrupts.deliver()
            raise

    def _save(self, *also: str) -> None:
        self.replicas.fetch()
        scored, self._best_unsaved = self._best_unsaved, None
        advanced = self._differs_from_checkpoint
        self.state.save(*([BEST] if scored else []), *also, scored=scored)
        if advanced and self.state.files.run:
            batch_job.mark_progress()
