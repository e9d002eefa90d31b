"""`gpujobs infer`: files in and files out, with runs kept under a log folder."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import GpujobsError, InputError, JobError
from gpujobs.inference.domains import open_domain
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.objects.options import ObjectOptions
from gpujobs.inference.objects.table_file import TABLE, Tables, check_table_path, write_table
from gpujobs.inference.options import InferOptions
from gpujobs.inference.output_paths import OutputPaths
from gpujobs.inference.tiling import Points
from gpujobs.inference.uploads import Uploads
from gpujobs.inference.volume_run import dry_run, needs_disk, run_volume
from gpujobs.inference.worker_shares import MOST_AT_ONCE
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.kernels.sources.resolve import ResolvedModel, resolve
from gpujobs.loaders.positions import read_table
from gpujobs.loaders.volumes import open_volume, split_name
from gpujobs.loaders.volumes.destination import refuse_overwriting
from gpujobs.loaders.volumes.urls import as_typed
from gpujobs.log.rundir import open_run
from gpujobs.log.stored import key_of
from gpujobs.log.tracker import Tracker
from gpujobs.nested import one_or_many
from gpujobs.scheduler.workers.waiting import as_they_end
from gpujobs.text import counted, note


def infer_files(model: Model, options: InferOptions, args: Namespace) -> int:
    """Run the volumes of a parsed command line, print where each result is, and return how many failed."""
    key = key_of((model, replace(options, fresh=False, threads=None, batch_size=None)))
    table = getattr(options.tiling, "positions", None)
    described = cache(partial(resolve, model, fingerprint=False))
    are_channels, as_png = partial(_are_channels, described, options), partial(_as_png, described, options)
    known = [options.mask, *(str(name).partition(":")[0] for name in _each(model.source, model.weights))]
    paths = OutputPaths(
        args.volumes,
        args.out,
        args.log_dir,
        key,
        table,
        are_channels,
        known,
        stack=options.stack,
        as_png=as_png,
    )
    options = replace(options, inputs=paths.inputs)
    if isinstance(options.tiling, Points):  # read once, since one table may cover many volumes
        options = replace(options, tiling=replace(options.tiling, positions=read_table(table)))
    resolved = resolve(model, fingerprint=not args.dry_run)
    with ModelPool(resolved, args.devices, args.cluster, options.threads) as pool:
        if not paths.several:
            _infer_one(pool, paths, options, args, paths.sources[0])
            return 0
        with Uploads(None, None, paths.inputs) as uploads:
            objects = options.objects
            joined = objects and uploads.on_disk(objects.table)
            options = replace(options, objects=objects and _for_each_volume(objects, joined, paths))
            failed = _infer_several(pool, paths, options, args)
            if joined and not (failed or args.dry_run):
                _join_tables(joined, paths)
                _print(map(as_typed, uploads.send([joined])))
    return failed


def _for_each_volume(objects: ObjectOptions, joined: Path | None, paths: OutputPaths) -> ObjectOptions:
    if objects.labels:
        raise InputError("--labels names one file; for several volumes, run gpujobs objects on each result")
    if joined:
        refuse_overwriting(joined, paths.inputs)
        check_table_path(joined)
    return replace(objects, table=None)


def _join_tables(path: Path, paths: OutputPaths) -> None:
    """Each volume's table lies in its run directory."""
    tables: Tables = {
        paths.name(source): np.load(paths.of(source)[1] / TABLE, "r") for source in paths.sources
    }
    write_table(path, tables)


def _each(*values: Any) -> list[Any]:
    return [one for value in values if value for one in one_or_many(value)]


def _are_channels(model: Callable[[], ResolvedModel], options: InferOptions, files: list[Path]) -> bool:
    """Frames are numbered in the same way, so only if the model is known to need just that many.

    A lone `_0000` only loses that ending from its result's name, which published models' tools leave out.
    """
    trained = model().description
    if len(files) == 1:
        return isinstance(trained, Recipe) and trained.channels is not None
    if not (trained and trained.channels == len(files)):
        if isinstance(trained, Recipe) and trained.channels:
            takes = counted(trained.channels, "channels")
            note(f"{files[0].name} to {files[-1].name} are separate scans, since the model takes {takes}")
        return False
    try:
        return (
            open_volume(files[0], axes=options.axes, dataset=options.dataset, stack=options.stack).channels
            == 1
        )
    except InputError:  # which is reported in its turn
        return True


def _as_png(model: Callable[[], ResolvedModel], options: InferOptions) -> bool:
    """Names are chosen before the model has run, and only labels are sure to be one channel of integers."""
    postprocess = model().postprocess(options.dtype)
    fits = options.dtype in (None, "uint8", "uint16") and all(
        0 <= n < 2**16 for n in postprocess.labels or ()
    )
    return fits and postprocess.channels(2) == 1


def _infer_one(
    pool: ModelPool, paths: OutputPaths, options: InferOptions, args: Namespace, source: Path
) -> None:
    domain = open_domain(paths.to_open(source), options, pool.model, among_many=paths.several)
    out, run_dir = paths.of(source)
    if args.dry_run:
        if isinstance(out, Path) and (args.out is None or paths.folder):
            # A new folder will be on its parent's disk.
            out = next(folder for folder in out.parents if folder.exists()) / f"planned{split_name(out)[1]}"
        with dry_run(pool, domain, out) as lines:
            _print(lines)
        return
    if isinstance(paths.folder, Path):
        paths.folder.mkdir(parents=True, exist_ok=True)
    with run_volume(pool, domain, out, run_dir, not (args.quiet or paths.several)) as finished:
        _print(map(as_typed, finished.places))


def _infer_several(pool: ModelPool, paths: OutputPaths, options: InferOptions, args: Namespace) -> int:
    infer_one = partial(_infer_one, pool, paths, options, args)
    is_shared = needs_disk(pool, options) or options.mask or not paths.all_in_stores
    with nullcontext() if args.dry_run else open_run(paths.overall_run_dir(), "volumes") as run:
        pool.start(
            [
                run.path if run and is_shared else None,
                *(source for source in paths.sources if source.exists()),
            ]
        )
        pool.load_model()  # a model that can't be loaded is one error, and not one for each volume
        if run:
            run.write_manifest()
        count, workers, show = len(paths.sources), pool.engine.labels, not (args.quiet or args.dry_run)
        with Tracker(run, "infer", total=count, unit="volumes", workers=workers, show=show) as tracker:
            pool.overall = tracker
            errors = _side_by_side(pool, infer_one, paths, tracker)
    if len(errors) == count and all(isinstance(error, InputError) for error in errors):
        raise InputError(f"none of the {count} volumes could be run")
    if errors:
        note(f"{len(errors)} of {count} volumes failed; the same command runs only those again")
    if paths.folder and not args.dry_run:
        print(args.out)
    return len(errors)


def _side_by_side(
    pool: ModelPool, infer_one: Callable[[Path], None], paths: OutputPaths, tracker: Tracker
) -> list[Exception]:
    """One volume's failure doesn't stop the others."""
    errors: list[Exception] = []
    with ThreadPoolExecutor(min(len(pool.engine.workers) + 1, MOST_AT_ONCE)) as threads:
        futures = {threads.submit(infer_one, source): index for index, source in enumerate(paths.sources)}
        try:
            for future in as_they_end(futures):
                try:
                    future.result()
                except (GpujobsError, OSError) as error:
                    errors.append(error)
                    source = paths.name(paths.sources[index := futures[future]])
                    note(f"error: {source}: {error}")
                    failure = error if isinstance(error, JobError) else JobError(str(error), index)
                    tracker.failure(failure, source)
                tracker.advance()
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            pool.engine.dispatcher.close(kill=True)
            raise
    return errors


def _print(lines: Iterable[str]) -> None:
    """In one write, so that the lines of volumes in other threads don't come between."""
    print("".join(f"{line}\n" for line in lines), end="", flush=True)
