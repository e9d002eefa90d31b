"""The training loop. It reads the loader, gives the crew its orders, and keeps the books."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from gpujobs.log.checkpoint import BEST, epoch_name
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.training import metrics
from gpujobs.training.batches import Batch
from gpujobs.training.epoch_reader import EpochReader
from gpujobs.training.history import BestScore, History, TrainingProgress
from gpujobs.training.launchers.base import Launcher, ReplicasLost, check_loss
from gpujobs.training.messages import Export, Message, ReplicaSpec, Reply, Score, Step
from gpujobs.training.run_options import RunOptions
from gpujobs.training.run_state import RunState


@dataclass
class TrainingLoop:
    """The standing counts a step once it is sent, so it is true whenever no order is unanswered."""

    recipe: ReplicaSpec
    plan: RunOptions
    feed: EpochReader
    validation: EpochReader | None
    crew: Launcher
    keeper: RunState
    tracker: Tracker
    interrupts: Interrupts

    @property
    def standing(self) -> TrainingProgress:
        return self.keeper.standing

    def run(self) -> History:
        while True:
            try:
                return self._run_from_checkpoint()
            except ReplicasLost as setback:
                self.tracker.note(f"{setback}; going back to the checkpoint of step {self.keeper.kept_step}")
                self.keeper.go_back()
                self.tracker.advance(self.standing.step - self.tracker.done)

    def _run_from_checkpoint(self) -> History:
        self._unanswered, self._state_step = 0, self.standing.step
        self._validation_scores: metrics.Scores = {}
        self._watch, self._sitting = BestScore(self.plan.maximize), (self.keeper.seconds, 0)
        for record in self.standing.records:
            self._watch.see(metrics.overall(record.get(self.plan.monitor, math.nan)))
        self._begin_journal()
        if not (ending := self._ending()):
            self.crew.start(self.recipe, {"loss_scale": self.keeper.state.get("loss_scale")})
            while not ending:
                self._train_epoch()
                ending = "on_epoch" if self._close_epoch() else self._ending()
            self._take_state()
        return History(self.standing.records, self._watch.best_epoch, ending)

    def _begin_journal(self) -> None:
        self.keeper.journal.begin(
            self.standing.records,
            fingerprint=self.keeper.fingerprint,
            monitor=self.plan.monitor,
            microbatch=self.recipe.microbatch,
            threads=self.crew.placements[0].threads,
        )

    def _ending(self) -> str | None:
        if self.plan.num_epoch is not None and self.standing.epoch >= self.plan.num_epoch:
            return "num_epoch"
        if self.standing.batch:
            return None  # an epoch that was begun gets its record
        if self.plan.patience is not None and self._watch.stale >= self.plan.patience:
            return "patience"
        return "minutes" if self.standing.step and self.plan.out_of_time(self.keeper.seconds) else None

    def _train_epoch(self) -> None:
        standing, learner = self.standing, self.recipe.learner
        least = learner.least_piece()
        for batch, loading in self._read(self.feed, standing.epoch, standing.batch):
            standing.epoch_length = self.feed.length or standing.epoch_length
            pieces = batch.pieces(self.crew.pieces_per_step, self.recipe.microbatch, least)
            factor = self.keeper.schedule.factor(self.plan.position(standing, self.keeper.seconds))
            self._send(Step(standing.step, pieces, len(pieces), learner.settings(), factor, loading))
            self.keeper.schedule.after_step()
            standing.step, standing.batch, standing.rate_factor = standing.step + 1, batch.number + 1, factor
            if self.plan.out_of_time(self.keeper.seconds):
                break
            if self._checkpoint_due():
                self._save()
        else:
            standing.epoch_length = standing.batch
        self._drain()

    def _checkpoint_due(self) -> bool:
        step, keeper = self.standing.step, self.keeper
        # Saving makes the replicas agree, which must not happen between their own meetings.
        meeting = step % self.recipe.sync_every == 0
        return meeting and self.plan.checkpoint_due(step, step - keeper.kept_step, keeper.seconds_unkept)

    def _close_epoch(self) -> bool:
        """Validate, record and save. Returns whether the callback asks to stop."""
        standing, plan, record = self.standing, self.plan, self._training_record()
        record |= self._validate()
        record["seconds"] = self.keeper.seconds - standing.epoch_began
        self._watch.see(score := metrics.overall(record[plan.monitor]))
        self.keeper.schedule.after_epoch(score, self._watch.stale)
        # The average strategy's replicas meet at the end of each epoch, whether or not anything is saved.
        kept = self.keeper.journal.run or plan.on_epoch or self.recipe.strategy == "average"
        if kept:
            self._take_state()
        self.keeper.standing = TrainingProgress(
            standing.epoch + 1,
            0,
            standing.step,
            epoch_length=standing.epoch_length,
            epoch_began=self.keeper.seconds,
        )
        self.standing.records = [*standing.records, record]
        self.keeper.journal.log(record)
        self.tracker.event("epoch", epoch=record["epoch"], step=record["step"])
        try:
            with self.interrupts.welcome():
                return bool(plan.on_epoch and _is_true(plan.on_epoch(copy.deepcopy(record))))
        finally:
            if kept:
                self.keeper.keep(*self._names_to_keep())

    def _names_to_keep(self) -> list[str]:
        every, done = self.plan.keep_every, self.standing.epoch
        best = self.validation is not None and self._watch.stale == 0
        return [BEST] * best + [epoch_name(done)] * bool(every and done % every == 0)

    def _training_record(self) -> dict[str, Any]:
        standing, learner = self.standing, self.recipe.learner
        record = {"epoch": standing.epoch, "step": standing.step, **metrics.means(standing.epoch_scores)}
        if learner.rate_name and (rate := learner.settings()[0].get(learner.rate_name)) is not None:
            record["lr"] = rate * standing.rate_factor
        if "staleness" in record:
            record["max_staleness"] = standing.max_staleness
        return record | {
            "samples_per_second": standing.epoch_samples / (self.keeper.seconds - standing.epoch_began)
        }

    def _validate(self) -> dict[str, Any]:
        self._validation_scores = {}
        for batch, loading in self._read(self.validation, 0, 0) if self.validation else ():
            self._send(Score(batch.pieces(self.crew.pieces_per_step, self.recipe.microbatch), loading))
        self._drain()
        return metrics.means(self._validation_scores, "val_")

    def _read(self, feed: EpochReader, epoch: int, start: int) -> Iterator[tuple[Batch, float]]:
        """Each batch, with the seconds that the loader took over it."""
        began = time.monotonic()
        with self._saving_if_stopped():
            batches = feed.epoch(epoch, start)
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
            with self.interrupts.welcome():
                yield
        except BaseException:
            with suppress(ReplicasLost):
                if self.standing.step > self.keeper.kept_step:
                    self._save()
            raise

    def _save(self) -> None:
        self._take_state()
        self.keeper.keep()

    def _take_state(self) -> None:
        self._drain()
        if self._state_step != self.standing.step:
            self.crew.send(Export())
            state = self.crew.receive().state
            assert state
            self.keeper.take(state)
            self._state_step = self.standing.step

    def _send(self, order: Message) -> None:
        self._drain(leaving=self.crew.depth - 1)
        self.crew.send(order)
        self._unanswered += 1

    def _drain(self, leaving: int = 0) -> None:
        while self._unanswered > leaving:
            report = self.crew.receive()
            self._unanswered -= 1
            self._credit(report)
            if report.step is None:
                metrics.add(self._validation_scores, report.in_order())
            else:
                self._book(report, report.step)

    def _credit(self, report: Reply) -> None:
        for rank, pieces, began, read, compute, exchange in report.work:
            steps = int(bool(pieces) and report.step is not None)
            label, ended = self.crew.placements[rank].label, began + read + compute + exchange
            self.tracker.work(label, steps, began, ended, read=read, compute=compute, exchange=exchange)

    def _book(self, report: Reply, step: int) -> None:
        standing, samples = self.standing, report.samples
        batch = standing.batch - (standing.step - step)
        check_loss(report, self.crew.placements, f" (epoch {standing.epoch}, batch {batch})")
        metrics.add(standing.epoch_scores, report.in_order())
        standing.epoch_samples += samples
        if report.staleness is not None:
            metrics.add(standing.epoch_scores, [{"staleness": (report.staleness, 1)}])
            standing.max_staleness = max(standing.max_staleness, report.staleness)
        since, seen = self._sitting = self._sitting[0], self._sitting[1] + samples
        total, count = standing.epoch_scores.get("loss", (0.0, 0))
        loss, rate = total / (count or math.nan), seen / (self.keeper.seconds - since)
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        self.tracker.advance(1, f"epoch {standing.epoch}, loss {loss:.4g}, {speed} samples/s")


def _is_true(answer: Any) -> bool:
    """Also NumPy's and a tensor's True, but not whatever else a callback's last expression happens to be."""
    return (answer.item() if getattr(answer, "ndim", None) == 0 else answer) is True
