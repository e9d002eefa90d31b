"""The training loop. It reads the loader, sends each step to the launcher, and records the replies."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.log.checkpoint import BEST, epoch_name
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.training import metrics
from gpujobs.training.batches import Batch, Piece, dropped_note
from gpujobs.training.buffers import BufferWatch
from gpujobs.training.caller_metrics import CallerMetrics
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import BestScore, History, TrainingProgress
from gpujobs.training.launchers.base import Launcher, ReplicasLost, check_loss
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, Score, Step
from gpujobs.training.metrics import Scores
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState

BATCH_NORM_NOTE = (
    "with BatchNorm, the result depends on the number of devices; set microbatch to prevent that"
)


@dataclass
class TrainingLoop:
    """Steps are sent ahead of their replies, and `progress` counts each when it is sent.

    So it describes the replicas only after `_drain`, which comes before every checkpoint.
    """

    spec: ReplicaSpec
    options: RunOptions
    reader: EpochReader
    validation: EpochReader | None
    launcher: Launcher
    state: RunState
    tracker: Tracker
    interrupts: Interrupts
    metrics: Mapping[str, Any]
    _noted: set[str] = field(default_factory=set)

    @property
    def progress(self) -> TrainingProgress:
        return self.state.progress

    def run(self) -> History:
        self._buffers = BufferWatch(self.spec, self._note)
        self._metrics = CallerMetrics(self.metrics, self.spec.learner)
        while True:
            try:
                return self._run_from_checkpoint()
            except ReplicasLost as failure:
                self.tracker.note(f"{failure}; going back to the checkpoint of step {self.state.saved_step}")
                self.state.go_back()
                self.tracker.advance(self.progress.step - self.tracker.done)

    def _run_from_checkpoint(self) -> History:
        self._unanswered, self._fetched_step = 0, self.progress.step
        self._validation_scores: Scores = {}
        self._best = BestScore(self.options.maximize)
        self._attempt_began, self._attempt_samples = self.state.seconds, 0
        for record in self.progress.records:
            self._best.update(metrics.overall(record.get(self.options.monitor, math.nan)))
        self.state.files.begin(
            self.progress.records,
            fingerprint=self.state.fingerprint,
            monitor=self.options.monitor,
            microbatch=self.spec.microbatch,
            threads=self.launcher.placements[0].threads,
        )
        if not (ending := self._ending()):
            self._replicas_outdated = True
            while not ending:
                if self._replicas_outdated:
                    self._start_replicas()
                    self._inspected = self._replicas_outdated = False
                self._train_epoch()
                ending = "on_epoch" if self._close_epoch() else self._ending()
            self._fetch_replica()
        return History(self.progress.records, self._best.best_epoch, ending)

    def _start_replicas(self) -> None:
        (learner := self.spec.learner).check()
        if (
            self.launcher.pieces_per_step > 1
            and self.spec.microbatch is None
            and self.spec.strategy == "sync"
        ):
            with learner.layers_as_trained():
                self._note(BATCH_NORM_NOTE if learner.has_batch_norm() else "")
        self.launcher.start(self.spec, {"loss_scale": self.state.replica.get("loss_scale")})

    def _note(self, text: str) -> None:
        if text and text not in self._noted:
            self._noted.add(text)
            self.tracker.note(text)

    def _ending(self) -> str | None:
        if self.options.num_epoch is not None and self.progress.epoch >= self.options.num_epoch:
            return "num_epoch"
        if self.progress.batch:
            return None  # an epoch that was begun gets its record
        if self.options.patience is not None and self._best.stale >= self.options.patience:
            return "patience"
        return "minutes" if self.progress.step and self.options.out_of_time(self.state.seconds) else None

    def _train_epoch(self) -> None:
        progress, learner = self.progress, self.spec.learner
        least = learner.least_piece()
        self._metrics.begin()
        if progress.batch and self._metrics.names:
            self._note(f"this epoch's training {', '.join(self._metrics.names)} leaves out the steps so far")
        for batch, loading in self._read(self.reader, progress.epoch, progress.batch):
            progress.epoch_length = self.reader.length or progress.epoch_length
            if not self._inspected:
                self._inspect(batch, least)
            pieces = self._pieces(batch, least)
            factor = self.state.schedule.factor(self.options.position(progress, self.state.seconds))
            self._send(Step(progress.step, pieces, len(pieces), learner.settings(), factor, loading), batch)
            self.state.schedule.after_step()
            progress.step, progress.batch, progress.rate_factor = progress.step + 1, batch.number + 1, factor
            if self.options.out_of_time(self.state.seconds):
                break
            if self._checkpoint_due():
                self._save()
        else:
            progress.epoch_length = progress.batch
        self._drain()

    def _inspect(self, batch: Batch, least: int) -> None:
        self._inspected = True
        devices = self.launcher.pieces_per_step
        if message := self._buffers.question(batch, devices, least, self.validation is not None):
            self.launcher.send(message)
            if self._buffers.take_answer(self.launcher.receive().state or {}):
                self._start_replicas()

    def _pieces(self, batch: Batch, least: int = 1) -> list[Piece]:
        if batch.dropped:
            self._note(dropped_note(batch))
        devices = 1 if self._buffers.need_whole_batches else self.launcher.pieces_per_step
        pieces = batch.pieces(devices, self.spec.microbatch, least)
        if self._metrics.want_outputs(len(pieces)):
            return [replace(piece, keep_outputs=True) for piece in pieces]
        return pieces

    def _checkpoint_due(self) -> bool:
        step, state = self.progress.step, self.state
        # Saving averages the replicas, and at any other step than theirs that would change the result.
        averaging = step % self.spec.sync_every == 0
        return averaging and self.options.checkpoint_due(step, step - state.saved_step, state.seconds_unsaved)

    def _close_epoch(self) -> bool:
        """Validate, record and save. Returns whether the callback asks to stop."""
        progress, options, record = self.progress, self.options, self._training_record()
        record |= self._validate()
        record["seconds"] = self.state.seconds - progress.epoch_began
        if options.monitor not in record:
            raise InputError(f"{options.monitor} has several named values; monitor a metric that has one")
        self._best.update(score := metrics.overall(record[options.monitor]))
        self.state.schedule.after_epoch(score, self._best.stale)
        # The average strategy averages at the end of each epoch, whether or not anything is saved.
        saving = self.state.files.run or options.on_epoch or self.spec.strategy == "average"
        if saving:
            self._fetch_replica()
        self.state.progress = TrainingProgress(
            epoch=progress.epoch + 1,
            step=progress.step,
            epoch_length=progress.epoch_length,
            epoch_began=self.state.seconds,
            records=[*progress.records, record],
        )
        self.state.files.log(record)
        self.tracker.event("epoch", epoch=record["epoch"], step=record["step"])
        scored, callback = self.state.replica, self.state.callback
        try:
            with callback.watching(self._note), self.interrupts.allowed():
                return callback.stops(record)
        finally:
            if callback.changed:
                self.state.take_callers()
                self._replicas_outdated = True
            if saving:
                self.state.save(*self._further_checkpoints(), scored=scored)

    def _further_checkpoints(self) -> list[str]:
        """The names that this epoch is saved under, besides the last checkpoint's."""
        every, done = self.options.keep_every, self.progress.epoch
        best = self.validation is not None and self._best.stale == 0
        return ([BEST] if best else []) + ([epoch_name(done)] if every and done % every == 0 else [])

    def _training_record(self) -> dict[str, Any]:
        progress, learner = self.progress, self.spec.learner
        record = {"epoch": progress.epoch, "step": progress.step, **metrics.means(progress.epoch_scores)}
        record |= self._metrics.values()
        if learner.rate_name and (rate := learner.settings()[0].get(learner.rate_name)) is not None:
            record["lr"] = rate * progress.rate_factor
        if "staleness" in record:
            record["max_staleness"] = progress.max_staleness
        record["samples_per_second"] = progress.epoch_samples / (self.state.seconds - progress.epoch_began)
        return record

    def _validate(self) -> dict[str, Any]:
        self._validation_scores = {}
        self._metrics.begin()
        for batch, loading in self._read(self.validation, 0, 0) if self.validation else ():
            self._send(Score(self._pieces(batch), loading), batch)
        self._drain()
        return metrics.means(self._validation_scores, "val_") | self._metrics.values("val_")

    def _read(self, reader: EpochReader, epoch: int, start: int) -> Iterator[tuple[Batch, float]]:
        """Each batch, with the seconds that the loader took over it."""
        began = time.monotonic()
        with self._saving_if_stopped():
            batches = reader.epoch(epoch, start)
        while True:
            with self._saving_if_stopped():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch, time.monotonic() - began
            began = time.monotonic()

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        """Signals take effect while the loader is read. Neither they nor its errors cost a finished step."""
        try:
            with self.interrupts.allowed():
                yield
        except BaseException:
            with suppress(ReplicasLost):
                if self.progress.step > self.state.saved_step:
                    self._save()
            raise

    def _save(self) -> None:
        self._fetch_replica()
        self.state.save()

    def _fetch_replica(self) -> None:
        self._drain()
        if self._fetched_step != self.progress.step:
            self.launcher.send(Export())
            replica = (reply := self.launcher.receive()).state
            assert replica
            self._note(reply.note)
            self._buffers.compare(self.state.replica["weights"], replica["weights"])
            self.state.set_replica(replica)
            self._fetched_step = self.progress.step

    def _send(self, message: Message, batch: Batch) -> None:
        careful = self._metrics.checking and self.spec.strategy != "async"
        self._drain(leaving=1 if careful else self.launcher.depth - 1)
        self.launcher.send(message, batch.regions)
        self._unanswered += 1

    def _drain(self, leaving: int = 0) -> None:
        """Receive replies until only `leaving` messages are unanswered."""
        while self._unanswered > leaving:
            reply = self.launcher.receive()
            self._unanswered -= 1
            self._track_work(reply)
            self._note(reply.note)
            if reply.step is None:
                metrics.add(self._validation_scores, self._metrics.take(reply.in_order()))
            else:
                self._record_step(reply, reply.step)

    def _track_work(self, reply: Reply) -> None:
        for rank, pieces, began, read, compute, exchange in reply.work:
            steps = int(bool(pieces) and reply.step is not None)
            label, ended = self.launcher.placements[rank].label, began + read + compute + exchange
            self.tracker.work(label, steps, began, ended, read=read, compute=compute, exchange=exchange)

    def _record_step(self, reply: Reply, step: int) -> None:
        progress, samples = self.progress, reply.samples
        batch = progress.batch - (progress.step - step)
        check_loss(reply, self.launcher.placements, f" (epoch {progress.epoch}, batch {batch})")
        metrics.add(progress.epoch_scores, self._metrics.take(reply.in_order()))
        progress.epoch_samples += samples
        if reply.staleness is not None:
            metrics.add(progress.epoch_scores, [{"staleness": (reply.staleness, 1)}])
            progress.max_staleness = max(progress.max_staleness, reply.staleness)
        self._attempt_samples += samples
        total, count = progress.epoch_scores.get("loss", (0.0, 0))
        loss = total / (count or math.nan)
        rate = self._attempt_samples / (self.state.seconds - self._attempt_began)
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        self.tracker.advance(1, f"epoch {progress.epoch}, loss {loss:.4g}, {speed} samples/s")
