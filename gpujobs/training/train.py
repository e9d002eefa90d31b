"""`train_multi`: check the options, and choose the launcher."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gpujobs.comm.local_ranks import uses_mpi
from gpujobs.devices import DeviceList, place, thread_share
from gpujobs.errors import InputError, whole_number
from gpujobs.kernels.frameworks.learner import learner_for
from gpujobs.scheduler.seeding import generators_restored
from gpujobs.scheduler.workers.signals import exit_on_sigterm
from gpujobs.training.asynchronous.launcher import AsyncLauncher
from gpujobs.training.history import History
from gpujobs.training.launchers.local import LocalLauncher
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.run_options import RunOptions, monitored
from gpujobs.training.schedules import schedule_for
from gpujobs.training.start_run import TrainingCall


def train_multi(
    loader: Any,
    device_list: DeviceList = None,
    num_epoch: int | None = 100,
    *,
    model: Any,
    optimizer: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    penalty: Callable[[Any], Any] | None = None,
    validate: Any = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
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
) -> History:
    """Train a PyTorch or Chainer `model` on all the devices. It and `optimizer` hold the result afterwards.

    `loader` yields one global batch for each update. `loss(output, target)` and each of `metrics` give a mean
    over samples, or `(sum, count)`. With `microbatch`, the result has the same bits on any number of devices.
    A run in `run_dir` is continued, unless `fresh` is set.

    The run ends after `num_epoch` epochs or `minutes`, after `patience` epochs in which the score `monitor`
    hasn't fallen (or risen, with `maximize`), or when `on_epoch(record)` returns True. `schedule` is
    `"cosine"`, `"linear"`, a `Plateau`, a PyTorch scheduler, or a function from a position (`.step`,
    `.epoch`, `.fraction`) to a factor on the learning rate. docs/training.md describes the rest.
    """
    metrics = {} if metrics is None else metrics
    monitor = monitored(monitor, metrics, validated=validate is not None)
    options = RunOptions(
        num_epoch, minutes, monitor, maximize, patience, on_epoch, checkpoint_every, keep_every
    )
    learner = learner_for(model, optimizer)
    spec = ReplicaSpec(
        learner,
        loss,
        penalty,
        dict(metrics),
        strategy,
        _strategy_option("sync_every", sync_every, strategy, "average", default=8) or 1,
        microbatch,
        clip_norm,
        precision,
        whole_number("seed", seed, least=0),
    )
    max_staleness = _strategy_option("max_staleness", max_staleness, strategy, "async", least=0)
    if schedule is not None and learner.rate_name is None:
        raise InputError(f"{type(learner.optimizer).__name__} has no learning rate to schedule")
    rates = learner.schedule(schedule) or schedule_for(schedule)
    call = TrainingCall(spec, options, rates, loader, validate, run_dir, fresh, progress)
    if microbatch is not None and threads is None:
        # An even share would depend on the number of devices, and a CPU's bits depend on the threads.
        threads = thread_share(sys.maxsize)
    with exit_on_sigterm(), generators_restored():
        if uses_mpi(cluster):
            from gpujobs.training.launchers.mpi import train_on_mpi

            return train_on_mpi(call, device_list, threads)
        placements = place(device_list, threads=threads)
        launcher = (
            AsyncLauncher(placements, max_staleness) if strategy == "async" else LocalLauncher(placements)
        )
        return call.run(launcher)[0]


def _strategy_option(
    name: str, value: int | None, strategy: str, owner: str, default: int | None = None, least: int = 1
) -> int | None:
    """Check an option that belongs to one strategy, its `owner`."""
    if value is not None and strategy != owner:
        raise InputError(f"{name} belongs to strategy={owner!r}, not {strategy!r}")
    if value is None:
        return default if strategy == owner else None
    return whole_number(name, value, least)
