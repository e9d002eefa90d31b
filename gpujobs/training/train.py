"""`train_multi`: check the options, open the run directory, resume from its checkpoint, and run the loop."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpujobs.comm.local_ranks import uses_mpi
from gpujobs.devices import DeviceList, thread_share
from gpujobs.devices.limits import usable_cores
from gpujobs.devices.reservations import reserved
from gpujobs.errors import GpujobsError, InputError, whole_number
from gpujobs.kernels.frameworks.keywords import Keywords
from gpujobs.kernels.frameworks.schedule import Schedule
from gpujobs.loaders.prefetching import Prefetcher
from gpujobs.log.rundir import open_run
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.seeding import generators_restored, seed_host
from gpujobs.scheduler.workers.process import GRACE
from gpujobs.scheduler.workers.signals import Interrupts
from gpujobs.text import note
from gpujobs.training import base_weights, batch_job
from gpujobs.training.asynchronous.launcher import AsyncLauncher
from gpujobs.training.batches import Batch
from gpujobs.training.board import Board, folder_for
from gpujobs.training.callback import Callback
from gpujobs.training.caller_metrics import for_workers
from gpujobs.training.data_record import differences, record_of
from gpujobs.training.epoch_reader import EpochReader, Reading
from gpujobs.training.factories import made_learner
from gpujobs.training.history import History
from gpujobs.training.launchers.base import Launcher
from gpujobs.training.launchers.local import LocalLauncher
from gpujobs.training.loop import TrainingLoop
from gpujobs.training.messages import ReplicaSpec, State
from gpujobs.training.pipeline import Pipeline
from gpujobs.training.run_files import RunFiles
from gpujobs.training.run_options import RunOptions, monitored
from gpujobs.training.run_state import RunState
from gpujobs.training.schedules import schedule_for
from gpujobs.training.sharing import shared, shared_optimizer

SECONDS_TO_SAVE = 20.0
"""Seconds that a signal waits for the steps under way. Slurm follows SIGTERM with SIGKILL after 30."""


class _Default(int):
    """Tells a number that the caller has left out from one that was given."""


_EPOCHS = _Default(100)


def train_multi(
    loader: Any,
    device_list: DeviceList = None,
    num_epoch: int | None = _EPOCHS,
    *,
    model: Any,
    optimizer: Any = None,
    loss: Callable[..., Any] | None = None,
    penalty: Callable[[Any], Any] | None = None,
    validate: Any = None,
    metrics: Mapping[str, Any] | None = None,
    strategy: str = "sync",
    microbatch: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    progress: bool | None = None,
    minutes: float | None = None,
    schedule: Any = None,
    clip_norm: float | None = None,
    precision: str = "fp32",
    monitor: str | None = None,
    maximize: bool = False,
    patience: int | None = None,
    on_epoch: Callable[[dict[str, Any]], Any] | None = None,
    sync_every: int | None = None,
    max_staleness: int | None = None,
    checkpoint_every: int | None = None,
    keep_every: int | None = None,
    fresh: bool = False,
    loss_on: str | None = None,
    steps: int | None = None,
    validate_every: int | None = None,
    on_step: Callable[[dict[str, Any]], Any] | None = None,
    save_frozen: bool | None = None,
    tensorboard: bool | str | os.PathLike[str] | None = None,
) -> History:
    """Train a PyTorch or Chainer `model` on all the devices. It and `optimizer` hold the result afterwards.

    `loader` yields one global batch for each update. `loss(output, target)` and each of `metrics` give a
    number, or `(sum, count)`. With `microbatch`, the result has the same bits on any number of devices.
    A run in `run_dir` is continued, unless `fresh` is set.

    A dict batch without `image` and `label` goes to `model(**batch)`, whose own loss is the default.
    `model` may be a function that builds it. `optimizer` is then a function of the model, and the result
    is the history's `model`.

    The run ends after `num_epoch` epochs, `steps` updates or `minutes`, after `patience` records in which
    the score `monitor` hasn't fallen (or risen, with `maximize`), or when `on_epoch(record)` or
    `on_step(record)` returns True. It validates after each epoch, or each `validate_every` steps.
    `schedule` is
    `"cosine"`, `"linear"`, a `Plateau`, a PyTorch scheduler, or a function from a position (`.step`,
    `.epoch`, `.fraction`) to a factor on the learning rate. docs/training.md describes the rest.
    """
    metrics = {} if metrics is None else metrics
    monitor = monitored(monitor, metrics, validated=validate is not None)
    if num_epoch is _EPOCHS and steps is not None:
        num_epoch = None
    options = RunOptions(
        num_epoch,
        minutes,
        monitor,
        maximize,
        patience,
        on_epoch,
        checkpoint_every,
        keep_every,
        steps,
        validate_every,
        on_step,
    )
    board, seed = folder_for(tensorboard, run_dir), whole_number("seed", seed, least=0)
    if save_frozen not in (None, True, False):
        raise InputError(f"save_frozen must be True, False or None, not {save_frozen!r}")
    if validate_every and validate is loader and _has_one_place(loader):
        raise InputError(
            "with validate_every, validate needs a loader of its own, since this one has workers"
        )
    learner, factory, made_schedule = made_learner(model, optimizer, seed)
    if made_schedule is not None and schedule is not None:
        raise InputError("the optimizer's factory gives a scheduler, so leave schedule out")
    schedule = made_schedule if schedule is None else schedule
    sync_every = _strategy_option("sync_every", sync_every, strategy, "average")
    spec = ReplicaSpec(
        learner,
        loss,
        penalty,
        for_workers(metrics, learner),
        strategy,
        sync_every or (8 if strategy == "average" else 1),
        microbatch,
        clip_norm,
        precision,
        seed,
        loss_on=loss_on,
        has_callback=bool(options.callbacks),
        factory=factory if learner.REBUILDS else None,
    )
    max_staleness = _strategy_option("max_staleness", max_staleness, strategy, "async", least=0)
    if schedule is not None and learner.rate_name is None:
        raise InputError(f"{type(learner.optimizer).__name__} has no learning rate to schedule")
    if strategy == "async" and validate is not None and learner.has_optimizer_modes():
        raise InputError("strategy='async' can't call the optimizer's eval() to validate; use 'sync'")
    scheduler = learner.schedule(schedule)
    rates, callback = scheduler or schedule_for(schedule), Callback(options.callbacks, spec, schedule)
    call = TrainingCall(
        spec,
        options,
        rates,
        loader,
        validate,
        run_dir,
        fresh,
        progress,
        callback,
        metrics,
        scheduler and schedule,
        save_frozen,
        board,
    )
    if microbatch is not None and threads is None:
        # An even share would depend on the number of devices, and a CPU's bits depend on the threads.
        threads = thread_share(sys.maxsize)
    on_mpi = uses_mpi(cluster)
    with batch_job.stopping_on_signals(on_mpi), generators_restored(), callback.optimizer_in_training():
        if on_mpi:
            from gpujobs.training.launchers.mpi import train_on_mpi

            history = train_on_mpi(call.run, spec, device_list, threads)
        else:
            with batch_job.only_task(run_dir), reserved(device_list, threads=threads) as placements:
                is_async = strategy == "async"
                history, _ = call.run(
                    AsyncLauncher(placements, max_staleness) if is_async else LocalLauncher(placements)
                )
    return replace(history, model=learner.model) if factory else history


def _has_one_place(loader: Any) -> bool:
    """Whether opening it again would disturb the epoch that is being read."""
    return isinstance(loader, Prefetcher) or bool(getattr(loader, "persistent_workers", False))


def _strategy_option(name: str, value: int | None, strategy: str, owner: str, least: int = 1) -> int | None:
    """Check an option that belongs to one strategy, its `owner`."""
    if value is not None and strategy != owner:
        raise InputError(f"{name} belongs to strategy={owner!r}, not {strategy!r}")
    return None if value is None else whole_number(name, value, least)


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
    callback: Callback
    metrics: Mapping[str, Any]
    scheduler: Any
    """The framework's own, if `schedule` is made from one."""
    save_frozen: bool | None
    board: Path | None

    def run(self, launcher: Launcher) -> tuple[History, State]:
        """The history, and the replicas' state at the end."""
        launcher.prepare(self.spec)
        on_gpus = self.spec.learner.AUGMENTS and all(each.device.is_gpu for each in launcher.placements)
        options, ranks = self.options, len(launcher.placements)
        readers = min(ranks, usable_cores()) if ranks > 1 else 0  # for one rank, the caller is the reader
        if self._step_shares({"loader": self.loader, "validate": self.validate}):
            readers = 0  # their copies would miss what it changes
        once = options.num_epoch == 1 or options.counts_steps
        reading = Reading(self.spec.seed, self.spec.parser(), once, readers, self.spec.has_callback)
        with ExitStack() as stack:
            reader = stack.enter_context(closing(EpochReader(self.loader, "loader", reading, on_gpus)))
            validation, held_out = None, None
            if self.validate is not None:
                reading = replace(reading, once=options.num_epoch == 1 and not options.validate_every)
                validation = stack.enter_context(closing(EpochReader(self.validate, "validate", reading)))
                held_out = validation.first()
            run = None if self.run_dir is None else stack.enter_context(open_run(self.run_dir, "training"))
            state = self._initial_state(RunFiles(run), reader, held_out)
            board = stack.enter_context(closing(Board(self.board))) if self.board else None
            interrupts = Interrupts(SECONDS_TO_SAVE if run else GRACE)
            with (
                self._tracker(launcher, state, reader) as tracker,
                _closing(launcher, state),
                interrupts.held_back(),
            ):
                launcher.note, launcher.interrupts = tracker.note, interrupts
                replicas = Pipeline(
                    self.spec,
                    launcher,
                    state,
                    tracker,
                    self.metrics,
                    board,
                    validated=validation is not None,
                    reports=options.on_step is not None,
                )
                shares = self._step_shares(self.spec.parts) or shared_optimizer(
                    options.on_step, self.spec.learner
                )
                loop = TrainingLoop(
                    self.spec, options, reader, validation, replicas, state, tracker, interrupts, shares
                )
                return loop.run(), state.replica

    def _step_shares(self, roots: Mapping[str, Any]) -> str:
        on_step = self.options.on_step
        return "" if on_step is None else shared(on_step, roots, self.spec.learner)

    def _initial_state(self, files: RunFiles, reader: EpochReader, held_out: Batch | None) -> RunState:
        """The run's state at its start, or at the checkpoint that it continues from."""
        learner, first = self.spec.learner, reader.first()
        seed_host(self.spec.seed, "initial weights")
        learner.size_lazy_parts(first.pieces(1, 2)[0].x)
        loaders = {"loader": (self.loader, first), "validate": (self.validate, held_out)} if files.run else {}
        data = {
            name: record_of(each, batch, self.spec.parser())
            for name, (each, batch) in loaders.items()
            if batch
        }
        fine_tuning = isinstance(first.x, Keywords) or self.spec.factory is not None
        base = base_weights.base_of(learner, self.save_frozen, fine_tuning)
        state = RunState(self.spec, self.schedule, files, self.callback, data, base)
        if self.fresh and files.run:
            with batch_job.fresh_start(files.run.path) as afresh:
                if afresh:
                    files.clear()
        checkpoint = files.last_checkpoint(state.fingerprint)
        certain, doubts = differences(checkpoint.state.get("data", {}) if checkpoint else {}, data)
        if checkpoint and certain and checkpoint.state["standing"]["step"]:
            raise InputError(
                f"{self.run_dir} holds a run that was trained on other data; choose another run directory, "
                "or start afresh, which deletes its checkpoints"
            )
        if checkpoint is None or certain or not base_weights.fits(checkpoint, learner, self.run_dir):
            if base and files.run and self.save_frozen is None and not fine_tuning:
                base_weights.save_once(learner, base, files)
            state.progress.epoch_length = reader.likely_length()
            state.save()
        else:
            doubts += self.callback.resume(checkpoint.state)
            base = checkpoint.base if self.save_frozen is None else base  # a run goes on as it began
            edited = state.resume(checkpoint, self.options.monitor, base)
            progress, changes = state.progress, f", with the new {', '.join(edited)}" if edited else ""
            note(
                f"continuing the run in {self.run_dir} after {progress.step:,} steps, in epoch "
                f"{progress.epoch}{changes}; --fresh, or fresh=True in Python, starts over"
            )
            for doubt in doubts:
                note(doubt)
        epochs, length = self.options.num_epoch, state.progress.epoch_length or 1
        if (
            self.scheduler
            and epochs
            and self.options.steps is None
            and length > 1
            and learner.too_fast(self.scheduler, epochs, epochs * length)
        ):
            note(
                f"the scheduler steps after each update, {length:,} times an epoch, but seems to count "
                "epochs; if so, leave schedule out and pass on_epoch=lambda record: scheduler.step()"
            )
        return state

    def _tracker(self, launcher: Launcher, state: RunState, reader: EpochReader) -> Tracker:
        return Tracker(
            state.files.run,
            "train",
            total=self.options.total_steps(state.progress)
            if reader.length or state.progress.epoch
            else self.options.steps,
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
