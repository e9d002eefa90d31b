"""The caller's end of the replicas: it sends them batches, and counts their replies into the progress."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gpujobs.kernels.frameworks.trainable import Settings
from gpujobs.log.tracker import Tracker
from gpujobs.training import metrics
from gpujobs.training.batches import Batch, Piece
from gpujobs.training.board import Board
from gpujobs.training.buffers import BufferWatch
from gpujobs.training.caller_metrics import CallerMetrics
from gpujobs.training.history import TrainingProgress
from gpujobs.training.launchers.base import Launcher, check_loss
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, Score, Step
from gpujobs.training.metrics import Scores
from gpujobs.training.run_state import RunState

BATCH_NORM_NOTE = (
    "with BatchNorm, the result depends on the number of devices; set microbatch to prevent that"
)


class Pipeline:
    """Steps are sent ahead of their replies, and the progress counts each when it is sent.

    So it describes the replicas only after `drain`, which comes before every checkpoint.
    """

    def __init__(
        self,
        spec: ReplicaSpec,
        launcher: Launcher,
        state: RunState,
        tracker: Tracker,
        given_metrics: Mapping[str, Any],
        board: Board | None,
        *,
        validated: bool,
        reports: bool,
    ) -> None:
        """With `reports`, each step leaves a record for `on_step` in the progress."""
        self.spec, self.launcher, self.state, self.tracker, self.board = spec, launcher, state, tracker, board
        self._validated, self._reports, self._noted = validated, reports, set[str]()
        self._buffers = BufferWatch(spec, self.note)
        self.metrics = CallerMetrics(given_metrics, spec.learner)

    @property
    def progress(self) -> TrainingProgress:
        return self.state.progress

    def begin(self) -> None:
        """At the run's start, and when it has gone back to a checkpoint."""
        self.outdated = True
        """Whether the replicas must be made anew from the caller's objects, before they get more work."""
        self._unanswered, self._fetched_step = 0, self.progress.step
        self._validation_scores: Scores = {}
        self._rates: dict[int, dict[str, float]] = {}
        self._attempt_began, self._attempt_samples = self.state.seconds, 0
        self.metrics.begin()
        if self.progress.unrecorded and self.metrics.names:
            self.note(f"this epoch's training {', '.join(self.metrics.names)} leaves out the steps so far")
        if self.board:
            self.board.begin_after(self.progress.step)

    def note(self, text: str) -> None:
        if text and text not in self._noted:
            self._noted.add(text)
            self.tracker.note(text)

    def renew(self) -> None:
        if self.outdated:
            self._start()
            self._inspected = self.outdated = False

    def _start(self) -> None:
        (learner := self.spec.learner).check()
        if (
            self.launcher.pieces_per_step > 1
            and self.spec.microbatch is None
            and self.spec.strategy == "sync"
        ):
            with learner.layers_as_trained():
                self.note(BATCH_NORM_NOTE if learner.has_batch_norm() else "")
        self.launcher.start(self.spec, {"loss_scale": self.state.replica.get("loss_scale")})
        self._loss_tried = False

    def step(self, batch: Batch, loading: float, factor: float) -> None:
        progress, learner = self.progress, self.spec.learner
        self.renew()
        if not self._inspected:
            self._least = learner.least_piece()
            self._inspect(batch, self._least)
        pieces = self._pieces(batch, self._least)
        self._loss_tried |= len(pieces) > 1
        self._rates[progress.step] = self.rate(settings := learner.settings(), factor)
        self._send(Step(progress.step, pieces, len(pieces), settings, factor, loading), batch)
        progress.step, progress.batch, progress.rate_factor = progress.step + 1, batch.number + 1, factor

    def rate(self, settings: Settings, factor: float) -> dict[str, float]:
        rate = settings[0].get(self.spec.learner.rate_name or "")
        return {} if rate is None else {"lr": rate * factor}

    def validate(self, batches: Iterator[tuple[Batch, float]]) -> dict[str, Any]:
        self.renew()
        self._validation_scores = {}
        self.metrics.begin()
        for batch, loading in batches:
            try_loss = len(pieces := self._pieces(batch)) > 1 and not self._loss_tried
            self._loss_tried |= try_loss
            self._send(Score(pieces, loading, try_loss), batch)
        self.drain()
        return metrics.means(self._validation_scores, "val_") | self.metrics.values("val_")

    def _inspect(self, batch: Batch, least: int) -> None:
        self._inspected = True
        devices = self.launcher.pieces_per_step
        if message := self._buffers.question(batch, devices, least, self._validated):
            self.launcher.send(message)
            if self._buffers.take_answer(self.launcher.receive().state or {}):
                self._start()

    def _pieces(self, batch: Batch, least: int = 1) -> list[Piece]:
        self.note(batch.note)
        devices = 1 if self._buffers.need_whole_batches else self.launcher.pieces_per_step
        pieces = batch.pieces(devices, self.spec.microbatch, least)
        if self.metrics.want_outputs(len(pieces)):
            return [replace(piece, keep_outputs=True) for piece in pieces]
        return pieces

    def fetch(self) -> None:
        """Bring the run's state, and the caller's model and optimizer, up to date."""
        self.drain()
        if self._fetched_step != self.progress.step:
            self.launcher.send(Export())
            replica = (reply := self.launcher.receive()).state
            assert replica
            self.note(reply.note)
            self._buffers.compare(self.state.set_replica(replica), replica["weights"])
            self._fetched_step = self.progress.step

    def _send(self, message: Message, batch: Batch) -> None:
        careful = self.metrics.checking and self.spec.strategy != "async"
        self.drain(leaving=1 if careful else self.launcher.depth - 1)
        self.launcher.send(message, batch.regions)
        self._unanswered += 1

    def drain(self, leaving: int = 0) -> None:
        """Receive replies until only `leaving` messages are unanswered."""
        while self._unanswered > leaving:
            reply = self.launcher.receive()
            self._unanswered -= 1
            self._track_work(reply)
            self.note(reply.note)
            if reply.step is None:
                metrics.add(self._validation_scores, self.metrics.take(reply.in_order()))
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
        metrics.add(progress.epoch_scores, scores := self.metrics.take(reply.in_order()))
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
        if not (self.board or self._reports):
            return
        progress = self.progress
        done = progress.step - self._unanswered
        record = {"epoch": progress.epoch, "step": done, **metrics.means_of(scores), **rate}
        if self.board:
            self.board.write("step", record)
        if self._reports:
            progress.unreported.append(record)
