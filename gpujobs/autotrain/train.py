"""One `gpujobs train`: prepare, train, score."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpujobs.autotrain import output_folder
from gpujobs.autotrain.classification import Classification
from gpujobs.autotrain.dataset import BatchChoices, Dataset, Scores
from gpujobs.autotrain.hardware import Hardware
from gpujobs.autotrain.options import TrainOptions
from gpujobs.autotrain.output_folder import Chosen
from gpujobs.autotrain.segmentation import Segmentation
from gpujobs.comm import mpi
from gpujobs.devices.limits import memory_limit
from gpujobs.errors import GpujobsError, InputError, require
from gpujobs.grouping import ceil_div
from gpujobs.inference.api import infer
from gpujobs.kernels.frameworks import objectives
from gpujobs.kernels.frameworks.learner import learner_for
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.factories import call_factory
from gpujobs.kernels.sources.trained_folder import Description
from gpujobs.loaders.prefetching import prefetch
from gpujobs.scheduler.seeding import with_seeded_globals
from gpujobs.text import dimensions, duration, note
from gpujobs.training.history import History
from gpujobs.training.schedules import Position
from gpujobs.training.train import train_multi

BUILT_IN_RATE, USER_MODEL_RATE = 5e-3, 1e-3
WARM_UP = 0.03
LARGEST_PIECE = 16


@dataclass(frozen=True)
class TrainResult:
    scores: Scores | None
    """None if nothing was held out."""


@dataclass(frozen=True)
class _Brief:
    """What every rank must know."""

    chosen: Chosen
    classes: int
    metric: str
    validated: bool


def train(request: TrainOptions) -> TrainResult | None:
    """Returns None on the further ranks of an MPI job."""
    hardware = Hardware.find(request)
    leading = not request.cluster or mpi.world_rank() == 0
    task = loaders = brief = None
    with _on_all_ranks_or_none(request):
        if not request.model:
            require("torch", "torch", "training a built-in network")
        own_model = _seeded(request, partial(call_factory, request.model)) if request.model else None
        framework = objectives.framework_of(own_model, request.model)
        if own_model is not None and request.precision:
            _check_precision(request, own_model)
        if leading:
            task = (Segmentation if request.labels else Classification)(request)
            brief, loaders = _prepare(request, task, hardware)
    brief = mpi.library().COMM_WORLD.bcast(brief) if request.cluster else brief
    assert brief
    model = own_model if request.model else _seeded(request, brief.chosen.description.build)
    history = _fit(request, hardware, brief, model, framework, loaders or (None, None))
    if task is None:
        return None
    return TrainResult(_score(request, task, hardware, history) if brief.validated else None)


@contextmanager
def _on_all_ranks_or_none(request: TrainOptions) -> Iterator[None]:
    """Under MPI, a rank that left alone would keep the others waiting."""
    error = None
    try:
        yield
    except BaseException as raised:
        error = raised
    said = error and (isinstance(error, InputError), f"{error}" or type(error).__name__)
    heard = mpi.library().COMM_WORLD.allgather(said) if request.cluster else []
    if error:
        raise error
    for bad_input, text in filter(None, heard):
        raise (InputError if bad_input else GpujobsError)(text)


def _seeded(request: TrainOptions, build: Callable[[], Any]) -> Any:
    return with_seeded_globals(build, request.seed, epoch=-1, index=0)


def _check_precision(request: TrainOptions, model: Any) -> None:
    """Training would find this only after the data is read, and after --fresh has deleted the checkpoints."""
    if request.precision not in learner_for(model, None).PRECISIONS:
        raise InputError(f"--precision {request.precision} needs a PyTorch model; leave it out")


def _prepare(request: TrainOptions, task: Dataset, hardware: Hardware) -> tuple[_Brief, tuple[Any, Any]]:
    earlier = output_folder.recall(request, task.digest)
    chosen = earlier or _choose(request, task, hardware)
    training, validation = task.loaders(chosen.description, chosen.feeding)
    training.batch(0, 0)  # so that options which can't work are refused before --fresh deletes anything
    if earlier is None:
        output_folder.begin(request, task.digest, chosen)
    output_folder.link_from(request.log_dir, request.out)
    if not request.quiet:
        note(f"training on {task.summary}, {len(task.values)} classes: {_told(chosen, request.model)}")
    pieces = ceil_div(chosen.feeding.batch_size, chosen.feeding.microbatch)
    if pieces < hardware.workers:
        note(f"a batch of {chosen.feeding.batch_size} keeps only {pieces} of {hardware.workers} devices busy")
    return _Brief(chosen, len(task.values), task.metric, validation is not None), (training, validation)


def _choose(request: TrainOptions, task: Dataset, hardware: Hardware) -> Chosen:
    description = task.describe(hardware.budget)
    size = _size(description)
    piece = min(max(hardware.budget.piece_voxels // math.prod(size), 2), LARGEST_PIECE)
    batch = request.batch_size or piece * max(2, hardware.workers)
    if (needed := batch * math.prod(size) * (task.volumes[0].channels + 2) * 4) > memory_limit():
        raise InputError(
            f"a batch of {batch:,} patches of {dimensions(size)} takes {needed / 1e9:,.0f} GB, "
            "more than the memory; give a smaller --patch or --batch-size"
        )
    feeding = BatchChoices(batch, min(piece, max(2, batch // 2)), task.mirror_axes(size))
    return Chosen(description, feeding, hardware.threads)


def _size(description: Description) -> tuple[int, ...]:
    return description.window or description.patch or ()


def _told(chosen: Chosen, source: str | None) -> str:
    description, axes = chosen.description, chosen.feeding.mirror_axes
    network = description.architecture
    return ", ".join(
        [
            f"{network.name} of widths {'-'.join(map(str, network.widths))}" if network else f"{source}",
            f"patch {dimensions(_size(description))}",
            f"batch {chosen.feeding.batch_size}",
            f"normalize {description.normalize or 'none'}",
            f"mirrored along axes {' '.join(map(str, axes))}" if axes else "not mirrored",
        ]
    )


def _fit(
    request: TrainOptions,
    hardware: Hardware,
    brief: _Brief,
    model: Any,
    framework: Any,
    loaders: tuple[Any, Any],
) -> History:
    loss = framework.segmentation_loss if brief.metric == "dice" else framework.classification_loss
    rate = request.lr or (USER_MODEL_RATE if request.model else BUILT_IN_RATE)
    # A user's own model may not bear half precision.
    precision = request.precision or ("fp32" if request.model else hardware.fastest_precision())
    with ExitStack() as stack:
        training, validation = (
            loader and stack.enter_context(prefetch(loader, hardware.loader_workers)) for loader in loaders
        )
        return train_multi(
            training,
            hardware.device_list,
            request.num_epoch,
            model=model,
            optimizer=(framework.optimizer if request.model else framework.built_in_optimizer)(model, rate),
            loss=partial(loss, brief.classes),
            validate=(validation or []) if brief.validated else None,
            metrics={brief.metric: partial(getattr(objectives, brief.metric), framework.counts)},
            monitor=brief.metric,
            maximize=True,
            microbatch=brief.chosen.feeding.microbatch,
            minutes=request.minutes,
            schedule=warm_cosine,
            clip_norm=12.0,
            precision=precision,
            seed=request.seed,
            threads=request.threads or brief.chosen.threads,
            run_dir=request.out,
            cluster=request.cluster,
            progress=not request.quiet,
        )


def warm_cosine(position: Position) -> float:
    return min(1.0, 0.1 + position.fraction / WARM_UP) * (1 + math.cos(math.pi * position.fraction)) / 2


def _score(request: TrainOptions, task: Dataset, hardware: Hardware, history: History) -> Scores:
    started, epoch = time.monotonic(), history.best_epoch
    model = Model(request.model, weights=request.out) if request.model else Model(request.out)
    record = history.records[-1 if epoch is None else epoch]
    scores = task.score(
        record, lambda image, box: infer(image, model, hardware.local, roi=box, progress=False)
    )
    output_folder.write_scores(request.out, scores)
    if not request.quiet:
        note(
            f"kept the weights of epoch {record['epoch']} ({len(history.records)} run, counted from 0), "
            f"and scored them in {duration(time.monotonic() - started)}"
        )
    return scores
