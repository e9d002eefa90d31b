"""One `gpujobs train`: prepare, train, score."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpujobs.autotrain import common_grid, output_folder
from gpujobs.autotrain.classification import Classification
from gpujobs.autotrain.dataset import BatchChoices, Dataset, HeldOutScores
from gpujobs.autotrain.hardware import Hardware
from gpujobs.autotrain.options import TrainOptions
from gpujobs.autotrain.output_folder import Choices
from gpujobs.autotrain.segmentation import Segmentation
from gpujobs.comm import mpi
from gpujobs.comm.local_ranks import uses_mpi
from gpujobs.devices.limits import memory_limit
from gpujobs.errors import InputError
from gpujobs.grouping import ceil_div
from gpujobs.inference.api import infer
from gpujobs.kernels.frameworks import objectives
from gpujobs.kernels.frameworks.learner import learner_for
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.factories import call_factory
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders.prefetching import prefetch
from gpujobs.scheduler.seeding import with_seeded_globals
from gpujobs.scheduler.workers.signals import ignore_warnings
from gpujobs.text import dimensions, duration, note
from gpujobs.training import batch_job
from gpujobs.training.history import History
from gpujobs.training.schedules import Position
from gpujobs.training.train import train_multi

BUILT_IN_RATE, USER_MODEL_RATE = 5e-3, 1e-3
WARM_UP = 0.03
LARGEST_PIECE = 16


@dataclass(frozen=True)
class _Setup:
    """What the first rank has found out, and every rank needs in order to train."""

    choices: Choices
    classes: int
    metric: str
    validated: bool


def train(options: TrainOptions) -> list[str]:
    """The lines for stdout. Under MPI only the first rank reads the data, scores it, and has any."""
    with ExitStack() as stack:
        stack.enter_context(batch_job.stopping_on_signals(on_mpi := uses_mpi(options.cluster)))
        stack.enter_context(mpi.aborting_if_stopped_alone() if on_mpi else batch_job.only_task(options.out))
        return _train(options, stack.enter_context(Hardware.reserved(options)))


def _train(options: TrainOptions, hardware: Hardware) -> list[str]:
    first_rank = not options.cluster or mpi.world_rank() == 0
    dataset, setup, loaders = None, None, (None, None)
    with mpi.raised_on_all_ranks() if options.cluster else nullcontext():
        own_model = _seeded(options, partial(call_factory, options.model)) if options.model else None
        framework = objectives.objectives_for(own_model, options.model)
        # Training would find this only after the data is read, and after --fresh has deleted the checkpoints.
        precision = own_model is not None and options.precision
        if precision and precision not in learner_for(own_model, None).PRECISIONS:
            raise InputError(f"--precision {precision} needs a PyTorch model; leave it out")
        if first_rank:
            with batch_job.fresh_start(options.out) if options.fresh else nullcontext(False) as afresh:
                earlier = output_folder.stored_choices(replace(options, fresh=afresh))
                kind = Segmentation if options.labels else Classification
                dataset = kind(options, earlier.description.geometry if earlier else None)
                setup, loaders = _prepare(options, dataset, hardware, earlier)
    setup = mpi.from_first_rank(setup) if options.cluster else setup
    assert setup
    model = own_model if options.model else _seeded(options, setup.choices.description.build)
    history = _fit(options, hardware, setup, model, framework, loaders)
    if dataset is None:
        ignore_warnings()  # they are for the first rank, which is still scoring
        return []
    table = [_score(options, dataset, hardware, history).table()] if setup.validated else []
    return [*table, str(options.out)]


def _seeded(options: TrainOptions, build: Callable[[], Any]) -> Any:
    """The model, with initial weights from the seed. Epoch -1 keeps its draws apart from a batch's."""
    return with_seeded_globals(build, options.seed, epoch=-1, index=0)


def _prepare(
    options: TrainOptions, dataset: Dataset, hardware: Hardware, earlier: Choices | None
) -> tuple[_Setup, Any]:
    if earlier:
        output_folder.check_same_data(options.out, dataset.digest)
    choices = earlier or _choose(options, dataset, hardware)
    training, validation = dataset.loaders(choices.description, choices.batching)
    training.batch(0, 0)  # so that options which can't work are refused before --fresh deletes anything
    if earlier is None:
        output_folder.begin(options, dataset.digest, choices)
    output_folder.link_from(options.log_dir, options.out)
    classes, batch_size = len(dataset.values), choices.batching.batch_size
    if not options.quiet:
        chosen = [*common_grid.in_words(dataset.geometry, dataset.scans), _in_words(choices, options.model)]
        note(f"training on {dataset.summary}, {classes} classes: {', '.join(chosen)}")
    pieces = ceil_div(batch_size, choices.batching.microbatch)
    if pieces < hardware.workers:
        note(f"a batch of {batch_size} keeps only {pieces} of {hardware.workers} devices busy")
    return _Setup(choices, classes, dataset.metric, validation is not None), (training, validation)


def _choose(options: TrainOptions, dataset: Dataset, hardware: Hardware) -> Choices:
    description = dataset.describe(hardware.budget)
    size = _size(description)
    piece = min(max(hardware.budget.piece_voxels // math.prod(size), 2), LARGEST_PIECE)
    batch = options.batch_size or piece * max(2, hardware.workers)
    if (needed := batch * math.prod(size) * (dataset.volumes[0].channels + 2) * 4) > memory_limit():
        raise InputError(
            f"a batch of {batch:,} patches of {dimensions(size)} takes {needed / 1e9:,.0f} GB, "
            "more than the memory; give a smaller --patch or --batch-size"
        )
    batching = BatchChoices(batch, min(piece, max(2, batch // 2)), dataset.mirror_axes(size))
    output = 0 if options.model else None
    description = replace(description, output=output, mirror_axes=tuple(batching.mirror_axes))
    return Choices(description, batching, hardware.threads)


def _size(description: Description) -> tuple[int, ...]:
    return description.window or description.patch or ()


def _in_words(choices: Choices, source: str | None) -> str:
    description, axes = choices.description, choices.batching.mirror_axes
    network = description.architecture
    parts = [
        f"{network.name} of widths {'-'.join(map(str, network.widths))}" if network else f"{source}",
        f"patch {dimensions(_size(description))}",
        f"batch {choices.batching.batch_size}",
        f"normalize {description.normalize or 'none'}",
        f"mirrored along axes {' '.join(map(str, axes))}" if axes else "not mirrored",
    ]
    return ", ".join(parts)


def _fit(
    options: TrainOptions, hardware: Hardware, setup: _Setup, model: Any, framework: Any, loaders: Any
) -> History:
    loss = framework.segmentation_loss if setup.metric == "dice" else framework.classification_loss
    rate = options.lr or (USER_MODEL_RATE if options.model else BUILT_IN_RATE)
    # A user's own model may not bear half precision.
    precision = options.precision or ("fp32" if options.model else hardware.fastest_precision())
    with ExitStack() as stack:
        training, validation = (
            loader and stack.enter_context(prefetch(loader, hardware.loader_workers)) for loader in loaders
        )
        return train_multi(
            training,
            hardware.device_list,
            options.num_epoch,
            model=model,
            optimizer=(framework.optimizer if options.model else framework.built_in_optimizer)(model, rate),
            loss=partial(objectives.checked_loss, loss, setup.classes),
            validate=(validation or []) if setup.validated else None,
            metrics={setup.metric: partial(getattr(objectives, setup.metric), framework.counts)},
            monitor=setup.metric,
            maximize=True,
            microbatch=setup.choices.batching.microbatch,
            loss_on="pieces",
            minutes=options.minutes,
            schedule=warm_cosine,
            clip_norm=12.0,
            precision=precision,
            seed=options.seed,
            threads=options.threads or setup.choices.threads,
            run_dir=options.out,
            save_frozen=True,  # the folder is the whole model
            cluster=options.cluster,
            progress=not options.quiet,
        )


def warm_cosine(position: Position) -> float:
    return min(1.0, 0.1 + position.fraction / WARM_UP) * (1 + math.cos(math.pi * position.fraction)) / 2


def _score(options: TrainOptions, dataset: Dataset, hardware: Hardware, history: History) -> HeldOutScores:
    started, epoch = time.monotonic(), history.best_epoch
    model = Model(options.model, weights=options.out) if options.model else Model(options.out)
    record = history.records[-1 if epoch is None else epoch]
    scores = dataset.score(
        record, lambda image, box: infer(image, model, hardware.local, roi=box, progress=False)
    )
    output_folder.write_scores(options.out, scores)
    if not options.quiet:
        note(
            f"kept the weights of epoch {record['epoch']} ({len(history.records)} run, counted from 0), "
            f"and scored them in {duration(time.monotonic() - started)}"
        )
    return scores
