"""The training loop. It reads the loader, sends each step to the launcher, and records the replies."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.log.checkpoint import BEST, epoch_name
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.training import metrics
from gpujobs.training.batches import Batch, Piece
from gpujobs.training.board import Board
from gpujobs.training.buffers import BufferWatch
from gpujobs.training.caller_metrics import CallerMetrics
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import BestScore, History, TrainingProgress
from gpujobs.training.launchers.base import Launcher, ReplicasLost, check_loss
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, Score, State, Step
from gpujobs.training.metrics import Scores
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState

BATCH_NORM_NOTE = (
    "with BatchNorm, the result depends on the number of devices; set microbatch to prevent that"
)
SHARING_NOTE = (
    "on_step refers to {}, which the model or the loss uses, so the workers' state is fetched and compared "
    "after every step; if that is too slow, leave it to on_epoch"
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
    board: Board | None = None
    step_shares: str = ""
    """What `on_step` calls a part of the model or the loss, if it refers to one."""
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
        self._best = BestScore(self.options.monitor, self.options.maximize)
        self._best_unsaved: State | None = None
        self._stopped_by: str | None = None
        self._rates: dict[int, dict[str, float]] = {}
        self._attempt_began, self._attempt_samples = self.state.seconds, 0
        for record in self.progress.records:
            self._best.update(record)
        self.state.files.begin(
            self.progress.records,
            fingerprint=self.state.fingerprint,
            monitor=self.options.monitor,
            microbatch=self.spec.microbatch,
            threads=self.launcher.placements[0].threads,
        )
        if self.board:
            self.board.begin_after(self.progress.step)
        if self.step_shares:
            self._note(SHARING_NOTE.format(self.step_shares))
        self._replicas_outdated = True
        self._metrics.begin()
        if self.progress.unrecorded and self._metrics.names:
            self._note(f"this epoch's training {', '.join(self._metrics.names)} leaves out the steps so far")
        if self.progress.batch:
            self._after_step()  # a stop may have come between a step and what follows it
        while not (ending := self._ending()):
            if self._train_epoch():
                self._close_epoch()
        if self.progress.unrecorded:
            self._record(scheduled=False)
        if self._keeps_state and self._differs_from_checkpoint:
            self._save()
        self._fetch_replica()
        if ending == "loader":
            self._note(f"the loader has run out after {self.progress.step:,} steps, which ends the run")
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

    def _renew_replicas(self) -> None:
        if self._replicas_outdated:
            self._start_replicas()
            self._inspected = self._replicas_outdated = False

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
        self._renew_replicas()
        for batch, loading in self._read(self.reader, progress.epoch, progress.batch):
            progress.epoch_length = self.reader.length or progress.epoch_length
            self._send_step(batch, loading)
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
        self._drain()
        self._report_steps()
        return over

    def _send_step(self, batch: Batch, loading: float) -> None:
        progress, learner = self.progress, self.spec.learner
        self._renew_replicas()
        if not self._inspected:
            self._least = learner.least_piece()
            self._inspect(batch, self._least)
        pieces = self._pieces(batch, self._least)
        factor = self.state.schedule.factor(self.options.position(progress, self.state.seconds))
        self._rates[progress.step] = self._rate(settings := learner.settings(), factor)
        self._send(Step(progress.step, pieces, len(pieces), settings, factor, loading), batch)
        self.state.schedule.after_step()
        progress.step, progress.batch, progress.rate_factor = progress.step + 1, batch.number + 1, factor

    def _rate(self, settings: Settings, factor: float) -> dict[str, float]:
        rate = settings[0].get(self.spec.learner.rate_name or "")
        return {} if rate is None else {"lr": rate * factor}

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
            self._drain()  # so that the next step follows what it changes
        self._report_steps()
        if recording and self._keeps_state:
            self._save()

    def _report_steps(self) -> None:
        callback, unreported = self.state.callback, self.progress.unreported
        while unreported:
            if self.step_shares:
                self._fetch_replica()
            watching = callback.watching(self._note) if self.step_shares else nullcontext()
            with self._saving_if_stopped(signals=False), self._following_callback():
                with callback.watching_settings(self._note), watching:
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
                self._replicas_outdated = True

    def _inspect(self, batch: Batch, least: int) -> None:
        self._inspected = True
        devices = self.launcher.pieces_per_step
        if message := self._buffers.question(batch, devices, least, self.validation is not None):
            self.launcher.send(message)
            if self._buffers.take_answer(self.launcher.receive().state or {}):
                self._start_replicas()

    def _pieces(self, batch: Batch, least: int = 1) -> list[Piece]:
        self._note(batch.note)
        devices = 1 if self._buffers.need_whole_batches else self.launcher.pieces_per_step
        pieces = batch.pieces(devices, self.spec.microbatch, least)
        if self._metrics.want_outputs(len(pieces)):
            return [replace(piece, keep_outputs=True) for piece in pieces]
        return pieces

    def _checkpoint_due(self) -> bool:
        step, state = self.progress.step, self.state
        # Saving averages the replicas, and at any other step than theirs that would change the result.
        averaging = step % self.spec.sync_every == 0
        return (
            averaging
            and step > state.saved_step
            and self.options.checkpoint_due(step, step - state.saved_step, state.seconds_unsaved)
        )

    def _close_epoch(self) -> None:
        progress, options = self.progress, self.options
        if progress.unrecorded and (
            options.validate_every is None or progress.epoch + 1 == options.num_epoch
        ):
            self._record(scheduled=options.validate_every is None)
        record = self._training_record() if progress.unrecorded else progress.records[-1]
        if self._keeps_state:
            self._fetch_replica()
        progress.epoch, progress.batch = progress.epoch + 1, 0
        self.tracker.event("epoch", epoch=record["epoch"], step=record["step"])
        kept = (
            [epoch_name(progress.epoch)]
            if options.keep_every and progress.epoch % options.keep_every == 0
            else []
        )
        try:
            if options.on_epoch:
                with (
                    self._following_callback(),
                    self.state.callback.watching(self._note),
                    self.interrupts.allowed(),
                ):
                    self._stop_if("on_epoch", record)
        finally:
            if self._keeps_state:
                self._save(*kept)

    def _record(self, scheduled: bool) -> None:
        """Validate, and log the scores. A record that only the run's end has caused moves no schedule."""
        self._drain()
        progress, options, record = self.progress, self.options, self._training_record()
        record |= (scores := self._validate())
        record["seconds"] = self.state.seconds - progress.epoch_began
        if options.monitor not in record:
            raise InputError(f"{options.monitor} has several named values; monitor a metric that has one")
        score = self._best.update(record)
        if scheduled:
            self.state.schedule.after_epoch(score, self._best.stale)
        if self._keeps_state:
            self._fetch_replica()
            if self.validation is not None and self._best.stale == 0:
                self._best_unsaved = self.state.replica  # a callback may change it before it is saved
        progress.add_record(record, self.state.seconds)
        if progress.unreported:
            progress.unreported[-1] |= scores
        self._metrics.begin()
        self.state.files.log(record)
        if self.board:
            self.board.write("mean", record)

    def _training_record(self) -> dict[str, Any]:
        """For the steps since the last record."""
        progress = self.progress
        epoch = progress.epoch if progress.batch else progress.epoch - 1
        record = {"epoch": epoch, "step": progress.step, **metrics.means(progress.epoch_scores)}
        record |= self._metrics.values() | self._rate(self.spec.learner.settings(), progress.rate_factor)
        if "staleness" in record:
            record["max_staleness"] = progress.max_staleness
        record["samples_per_second"] = progress.epoch_samples / (self.state.seconds - progress.epoch_began)
        return record

    def _validate(self) -> dict[str, Any]:
        if self.validation is None:
            return {}
        self._renew_replicas()
        self._validation_scores = {}
        self._metrics.begin()
        for batch, loading in self._read(self.validation, 0, 0):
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
    def _saving_if_stopped(self, signals: bool = True) -> Iterator[None]:
        """Signals take effect while the loader is read. Neither they nor its errors cost a finished step."""
        try:
            with self.interrupts.allowed() if signals else nullcontext():
                yield
        except BaseException:
            with suppress(ReplicasLost):
                if self.progress.step > self.state.saved_step or self._best_unsaved:
                    self._save()
            raise

    def _save(self, *also: str) -> None:
        self._fetch_replica()
        scored, self._best_unsaved = self._best_unsaved, None
        self.state.save(*([BEST] if scored else []), *also, scored=scored)

    def _fetch_replica(self) -> None:
        self._drain()
        if self._fetched_step != self.progress.step:
            self.launcher.send(Export())
            replica = (reply := self.launcher.receive()).state
            assert replica
            self._note(reply.note)
            self._buffers.compare(self.state.set_replica(replica), replica["weights"])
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
        metrics.add(progress.epoch_scores, scores := self._metrics.take(reply.in_order()))
        self._log_step(scores, self._rates.pop(step))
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

    def _log_step(self, scores: list[Scores], rate: dict[str, float]) -> None:
        if not (self.board or self.options.on_step):
            return
        progress, totals = self.progress, Scores()
        metrics.add(totals, scores)
        done = progress.step - self._unanswered
        record = {"epoch": progress.epoch, "step": done, **metrics.means(totals), **rate}
        if self.board:
            self.board.write("step", record)
        if self.options.on_step:
            progress.unreported.append(record)
