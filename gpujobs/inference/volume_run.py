"""One volume's run, from its run directory to its finished result."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpujobs.errors import InputError, JobError
from gpujobs.inference.domains import Domain
from gpujobs.inference.manifest import KIND, Manifest
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.options import InferOptions
from gpujobs.inference.output_locks import OutputLocks
from gpujobs.inference.resource_estimate import ResourceEstimate
from gpujobs.inference.results import Results, check_destination
from gpujobs.inference.run_dirs import note_finished, note_reuse, open_run_dir
from gpujobs.inference.stages.base import Reporter, Stage, VolumeRun
from gpujobs.inference.stages.compute_blocks import ComputeBlocks
from gpujobs.inference.stages.result_files import (
    AssembleChunks,
    BuildPyramid,
    CreateResults,
    DrawPreview,
    FillBackground,
    RenameResults,
    SyncResults,
    remove_attempt,
)
from gpujobs.inference.stages.statistics import GatherStatistics
from gpujobs.inference.store_run_dir import StoreRunDir
from gpujobs.inference.tiling import Points
from gpujobs.inference.uploads import Uploads, lazy_urls
from gpujobs.inference.worker.seams import SeamError
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.intensity import Normalization
from gpujobs.loaders.volumes.label_group import folder_beside
from gpujobs.loaders.volumes.on_demand.run import on_demand
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.orientation import orientation_of
from gpujobs.loaders.volumes.store_results import Claim, is_zarr_url
from gpujobs.loaders.volumes.urls import Place, Url
from gpujobs.loaders.volumes.volume import Volume, check_stores, store_stamps
from gpujobs.log.files import removed_afterwards
from gpujobs.log.rundir import MANIFEST, RunDir
from gpujobs.log.tracker import Tracker
from gpujobs.text import counted, dimensions, note

STAGES = (
    CreateResults,
    GatherStatistics,
    ComputeBlocks,
    FillBackground,
    AssembleChunks,
    BuildPyramid,
    DrawPreview,
    SyncResults,
    RenameResults,
)
"""A continued run begins after the last one that is done."""


class Finished(NamedTuple):
    places: list[Place]
    """The results, and then the objects' labels and table."""
    value: Callable[[], Any]


@contextmanager
def run_volume(
    pool: ModelPool, domain: Domain, out: Place | None, run_path: Path | None, show: bool | None
) -> Iterator[Finished]:
    """Results that the caller gets in memory must be read before leaving."""
    objects, claim = domain.options.objects, _claim(pool, domain, out)
    domain.inputs |= lazy_urls(domain.volumes, out, objects and objects.labels)
    with Uploads(run_path, pool.cluster, domain.inputs | ({str(out)} if claim else set())) as uploads:
        objects = objects and objects.on_disk(uploads)
        domain.options = replace(domain.options, objects=objects)
        run: Any = _run_grid_or_points
        if pool.model.options.instances:
            from gpujobs.inference.objects.stage import run_instances as run
        with run(pool, domain, claim or uploads.on_disk(out), run_path, show) as results:
            shown = [*results.paths, *((objects.labels, objects.table) if objects else ())]
            places = uploads.send(shown, [*results.beside, *results.beside_labels])
            yield Finished(places, lambda: uploads.outlasting(results.value()))


def _claim(pool: ModelPool, domain: Domain, out: Place | None) -> Claim | None:
    """For a result that the workers write into object storage themselves."""
    is_map = not (pool.model.options.instances or isinstance(domain.options.tiling, Points))
    return Claim(out) if is_map and isinstance(out, Url) and is_zarr_url(out) else None


@contextmanager
def _run_grid_or_points(
    pool: ModelPool, domain: Domain, out: Path | Claim | None, run_path: Path | None, show: bool | None
) -> Iterator[Results]:
    with _open_run_dir(pool, domain, out, run_path) as run_dir, OutputLocks() as locks:
        objects, file = domain.options.objects, out if isinstance(out, Path) else None
        locks.take(file, objects and objects.table, objects and objects.labels)
        if isinstance(out, Claim):
            if run_dir.temporary and any(isinstance(each.source, OnDemand) for each in domain.volumes):
                note(
                    "only a run_dir can tell whether a lazy array has changed, so this run can't be continued"
                )
            out.take()
            on_disk = Manifest.read(run_dir)
            run_dir = StoreRunDir(run_dir.path, KIND, claim=out, on_disk=run_dir)
            if on_disk and on_disk.token != (run_dir.manifest() or {}).get("token"):
                remove_attempt(run_dir.on_disk, on_disk)
        stores = _store_stamps(domain, run_dir)
        run, stages = _continued_or_new(pool, domain, out, run_dir)
        locks.take(*run.results.paths if file else ())  # a model with several outputs has a file for each
        if stages:
            _run_stages(run, stages, show, stores)
        else:
            note_finished(domain.volume.name)
        # Even after a finished run, since a table's other columns may have changed.
        for path, writer in zip(run.results.paths, run.results.writers, strict=True):
            domain.export(path, writer)
        shutil.rmtree(run.scratch, ignore_errors=True)
        if isinstance(out, Claim):
            out.clear(MANIFEST)
        yield run.results


@contextmanager
def _open_run_dir(
    pool: ModelPool, domain: Domain, out: Path | Claim | None, path: Path | None
) -> Iterator[RunDir]:
    """Check the destination, lock the run directory, and only then start the workers."""
    with ExitStack() as stack:
        file = out if isinstance(out, Path) else None
        lies_within = file is not None and file.parent == path
        if out is not None and not lies_within:
            check_destination(out, domain)
        is_shared = not isinstance(out, Claim) or needs_disk(pool, domain.options, domain.volumes)
        run_dir = stack.enter_context(
            open_run_dir(path, KIND, file, shared=pool.cluster is not None and is_shared)
        )
        if file and lies_within:  # whose folder exists only now
            check_destination(file, domain)
        folders = [run_dir.path if is_shared else None, file and folder_beside(file)]
        pool.start([*(volume.path for volume in domain.volumes), *folders])
        stack.enter_context(on_demand(domain.volumes, run_dir, pool.engine, domain.options.fresh))
        yield run_dir


def needs_disk(pool: ModelPool, options: InferOptions, volumes: Iterable[Volume] = ()) -> bool:
    """Whether workers use the run directory's files even if the result is in object storage."""
    steps = pool.model.options.normalize
    keeps_tables = isinstance(steps, Normalization) and (steps.needs_body or steps.is_per_slice)
    return bool(options.objects) or keeps_tables or not all(each.source.direct for each in volumes)


def _continued_or_new(
    pool: ModelPool, domain: Domain, out: Path | Claim | None, run_dir: RunDir
) -> tuple[VolumeRun, list[Stage]]:
    """The run, and the stages that it has left. A continued run keeps its layout."""
    fingerprint = ""
    if not run_dir.temporary:
        parts = (domain.key(), pool.model.fingerprint, pool.digest())
        name = str(out.result) if isinstance(out, Claim) else out and os.path.realpath(out)
        fingerprint = hashlib.sha256(repr((parts, name)).encode()).hexdigest()
    earlier = Manifest.read(run_dir)
    if earlier and earlier.fingerprint == fingerprint and _may_continue(domain, earlier):
        run = VolumeRun(pool, domain, out, run_dir, earlier, _stages(domain))
        done = [index for index, stage in enumerate(run.stages) if stage.is_done()]
        intact = done and run.stages[done[-1]].is_intact(run) and run.stage(ComputeBlocks).is_as_left(run)
        if intact and _same_model(pool, domain, earlier):
            return run, run.stages[done[-1] + 1 :]
    layout, profile = domain.choose_layout(pool)
    run = VolumeRun(
        pool, domain, out, run_dir, Manifest(fingerprint, layout, profile.reference), _stages(domain)
    )
    run.superseded = earlier
    return run, run.stages


def _stages(domain: Domain) -> tuple[type[Stage], ...]:
    if domain.options.objects is None:
        return STAGES
    from gpujobs.inference.objects.stage import FindObjects  # which few runs need

    return (*STAGES, FindObjects)


def _may_continue(domain: Domain, earlier: Manifest) -> bool:
    """The batch size and threads change the last bits, so one result never mixes two of them."""
    options, layout = domain.options, earlier.layout
    same = options.batch_size in (None, layout.batch) and options.threads in (None, layout.threads)
    return same and not options.fresh


def _same_model(pool: ModelPool, domain: Domain, earlier: Manifest) -> bool:
    if earlier.reference is None or pool.gives(earlier.reference, earlier.layout.threads):
        return True
    note(f"{domain.volume.name}: the model's output is not what it was in the earlier run; starting afresh")
    return False


def _store_stamps(domain: Domain, run_dir: RunDir) -> dict[Volume, str]:
    """They take a `stat` a chunk, which is too much for a quick look."""
    if run_dir.temporary and (domain.options.roi is not None or isinstance(domain.options.tiling, Points)):
        return {}
    return store_stamps(domain.volumes)


def _run_stages(run: VolumeRun, stages: list[Stage], show: bool | None, stores: dict[Volume, str]) -> None:
    name, workers = run.domain.volume.name, run.pool.engine.labels
    left = sum(stage.prepare(run) for stage in stages)
    total = run.plan.count + sum(stage.blocks() for stage in stages)
    reused = total - left
    if run.stage(RenameResults).is_done():  # only its objects are left
        note_reuse(f"{name}: the model's result is reused")
    elif reused:
        note_reuse(f"{name}: {reused:,} of {total:,} blocks are reused")
    if show:
        note(f"{name}: {'; '.join(filter(None, [_model_grid(run), run.manifest.layout.describe()]))}")
    tracker = Tracker(run.run_dir, name, total=total, unit="blocks", workers=workers, done=reused, show=show)
    run.reporter = Reporter(tracker, run.pool.overall)
    nobody_continues = run.run_dir.temporary and not run.results.in_memory
    with removed_afterwards(*run.results.hidden) if nobody_continues else nullcontext(), tracker:
        tracker.facts(**_facts(run))
        try:
            for stage in stages:
                stage.run(run)
                check_stores(stores if isinstance(stage, ComputeBlocks) else {})
                run.save()
        except SeamError as error:
            remove_attempt(run.run_dir, run.manifest)
            raise InputError(*error.args) from None
        except InputError:
            # Finished blocks stay, since the cause may pass: a file server that was away, say.
            has_ended = run.stage(RenameResults).is_done()
            if stages is run.stages and not (has_ended or any(run.stage(ComputeBlocks).progress(run)[:2])):
                remove_attempt(run.run_dir, run.manifest)
            raise
        except JobError as error:
            tracker.failure(error)
            raise
    run.reporter.volume_done()


def _model_grid(run: VolumeRun) -> str:
    """What is done to the scan for the model, if anything."""
    volume, grid = run.domain.volume, run.grid
    own, turned = orientation_of(volume), orientation_of(grid.turn.view(volume))
    steps = {
        f"turned from {own} to {turned}": own != turned,
        f"cropped to {dimensions(grid.turn.shape)}": grid.turn.bounds != whole(volume.shape),
        f"resampled to {dimensions(grid.shape)}": not grid.forward.is_identity,
    }
    return ", ".join(text for text, applies in steps.items() if applies)


def _facts(run: VolumeRun) -> dict[str, str]:
    volume, layout, plan = run.domain.volume, run.manifest.layout, run.plan
    return {
        "Input": f"{volume.location}: {dimensions(volume.source.shape)} "
        f"{volume.source.dtype.name}, axes {volume.axes}",
        "Model": run.pool.model.name,
        **({"Grid": grid} if (grid := _model_grid(run)) else {}),
        "Tiling": layout.describe(),
        "Plan": f"{plan.items:,} in {plan.count:,} blocks, batch size {layout.batch}, "
        f"{counted(layout.threads, 'threads')} a worker",
        "Result": ", ".join(f"{dimensions(each.shape)} {each.dtype}" for each in run.results.writers),
    }


@contextmanager
def dry_run(pool: ModelPool, domain: Domain, out: Place) -> Iterator[list[str]]:
    """Yield lines on the plan and its needs, and then refuse it if a run would."""
    if pool.model.options.instances:
        raise InputError("--dry-run has no plan for a model that numbers objects (instances)")
    with ExitStack() as stack:
        uploads = stack.enter_context(Uploads(None, pool.cluster, domain.inputs))
        planned = _claim(pool, domain, out) or uploads.on_disk(out)
        run_dir = stack.enter_context(_open_run_dir(pool, domain, planned, None))
        run, _ = _continued_or_new(pool, domain, planned, run_dir)
        estimate = ResourceEstimate(run)
        yield [f"{name.lower():<8} {text}" for name, text in _facts(run).items()] + estimate.lines()
        estimate.check()
