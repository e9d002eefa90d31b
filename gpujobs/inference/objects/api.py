"""`label_objects` and `find_peaks`, and the run that `gpujobs objects` shares with them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.devices import DeviceList, device_words, free_count, place
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import InputError
from gpujobs.inference.objects import seams
from gpujobs.inference.objects.options import ObjectOptions
from gpujobs.inference.objects.run import ObjectRun, check_destinations
from gpujobs.inference.objects.search_setup import Intensity, check_searchable, finder_for, open_intensity
from gpujobs.inference.objects.table import Frame
from gpujobs.inference.options import as_path, as_place, check_storage_options
from gpujobs.inference.output_locks import OutputLocks
from gpujobs.inference.run_dirs import note_changed, note_finished, note_reuse, open_run_dir
from gpujobs.inference.stages.base import Reporter
from gpujobs.inference.uploads import Uploads, lazy_urls
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.label_group import folder_beside
from gpujobs.loaders.volumes.on_demand.run import on_demand
from gpujobs.loaders.volumes.urls import parsed, real_name
from gpujobs.log.rundir import RunDir
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Engine, open_engine
from gpujobs.scheduler.workers.signals import exit_on_sigterm
from gpujobs.text import dimensions, note

KIND = "objects"
IN_RUN_DIR = Path("labels.npy")
"""As the labels' path, it stands for that file in the run directory."""
PathLike = str | os.PathLike[str]
Size = int | Sequence[int]


def label_objects(
    volume: Any,
    device_list: DeviceList = None,
    *,
    threshold: float | None = None,
    connectivity: int = 1,
    min_size: int = 0,
    intensity: Any = None,
    out: PathLike | None = None,
    table: PathLike | None = None,
    block: Size | None = None,
    run_dir: PathLike | None = None,
    cluster: Any = None,
    progress: bool | None = None,
    channel: int | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    intensity_dataset: str | None = None,
    fresh: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> tuple[Any, np.ndarray]:
    """Number a volume's connected objects as `scipy.ndimage.label` would, and measure them.

    Args:
        volume: an array or a file, as for `infer`, which also explains `axes`, `dataset` and URLs.
        device_list: one worker for each entry. They all compute on the CPU. By default, one for each core.
        threshold: the foreground is `volume > threshold`. Without it, each value but 0 is a class.
        connectivity: from 1, for faces only, to the number of axes, for corners too.
        min_size: the fewest voxels that an object keeps.
        intensity: a volume on the same grid, whose mean, spread and range are measured in each object.
        out: the labels' file. With it, the labels that are returned are lazy.
        table: a .csv or .parquet file.
        block: the size of a unit of work.
        run_dir: keeps the run, so that the same call continues it, unless `fresh`.
        channel: the one to search, of several.
        intensity_dataset: the array of `intensity` to read, if that file holds several.

    Returns:
        The labels, and a structured array with a row for each object.
    """
    check_storage_options(storage_options, volume, intensity, out, table)
    labels, table_place = as_place("out", out, storage_options), as_place("table", table, storage_options)
    options = ObjectOptions(
        threshold, connectivity, min_size, None, channel, block, labels or IN_RUN_DIR, table_place
    )
    opened = open_volume(parsed(volume, storage_options), axes=axes, dataset=dataset)
    if intensity is not None:
        intensity = open_intensity(parsed(intensity, storage_options), opened, intensity_dataset)
    with search_volume(
        opened, options, intensity, device_list, cluster, as_path("run_dir", run_dir), progress, fresh
    ) as (run, uploads):
        found = np.array(run.labels()) if out is None else uploads.outlasting(run.labels())
        return found, np.array(run.table())


def find_peaks(
    volume: Any,
    device_list: DeviceList = None,
    *,
    threshold: float,
    min_distance: Size = 1,
    table: PathLike | None = None,
    block: Size | None = None,
    run_dir: PathLike | None = None,
    cluster: Any = None,
    progress: bool | None = None,
    channel: int | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    fresh: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> np.ndarray:
    """The voxels above `threshold` with no higher one within `min_distance` along each axis, as a table.

    A flat top is one peak, at its middle. The other options are those of `label_objects`.
    """
    distance = np.atleast_1d(min_distance).tolist() or [0]
    check_storage_options(storage_options, volume, table)
    table_place = as_place("table", table, storage_options)
    options = ObjectOptions(threshold, 1, 0, distance, channel, block, None, table_place)
    opened = open_volume(parsed(volume, storage_options), axes=axes, dataset=dataset)
    with search_volume(
        opened, options, None, device_list, cluster, as_path("run_dir", run_dir), progress, fresh
    ) as (run, _):
        return np.array(run.table())


@contextmanager
def search_volume(
    volume: Volume,
    options: ObjectOptions,
    intensity: Volume | None,
    device_list: DeviceList,
    cluster: Any,
    run_path: Path | None,
    show: bool | None,
    fresh: bool,
) -> Iterator[tuple[ObjectRun, Uploads]]:
    """Yield the finished run. What lies in a temporary run directory must be read before leaving."""
    if options.min_distance and (options.threshold is None or intensity is not None):
        raise InputError("peaks need a threshold, and have no intensities but their own")
    volume = volume.as_labels() if options.threshold is None else volume
    check_searchable(volume.name, len(volume.shape), volume.channels, volume.times, options)
    second = None if intensity is None else Intensity(intensity, volume)
    volumes, frame = [volume, *([second.volume] if second else [])], Frame(volume, (0,) * len(volume.shape))
    with exit_on_sigterm(), ExitStack() as stack:
        inputs = {real_name(name) for each in volumes for name in (*each.files, each.url) if name}
        inputs |= lazy_urls(volumes, options.labels)
        options = options.on_disk(uploads := stack.enter_context(Uploads(run_path, cluster, inputs)))
        named = options.labels if options.labels != IN_RUN_DIR else None
        run_dir = stack.enter_context(open_run_dir(run_path, KIND, named, shared=cluster is not None))
        options = replace(options, labels=options.labels and run_dir.path / options.labels)
        check_destinations(options, frame, volume.shape, inputs)
        stack.enter_context(OutputLocks()).take(options.labels, options.table)
        paths = [*(each.path for each in volumes), run_dir.path, named and folder_beside(named)]
        engine = stack.enter_context(_open_engine(device_list, cluster, [*filter(None, paths)]))
        import_module("scipy.sparse.csgraph")  # for the merge, while the workers start
        stack.enter_context(on_demand(volumes, run_dir, engine, fresh))
        key = "" if run_dir.temporary else " ".join(each.fingerprint() for each in volumes)
        if not run_dir.temporary:
            run_dir.write_manifest()
        run = ObjectRun(run_dir, options, frame, volume.shape, key, fresh)

        def sources(scratch: Path) -> Any:
            first, *others = (each.staged(scratch, local=engine.local) for each in volumes)
            return finder_for(first, options), second and second.on_the_scan(others[0])

        with tracked(run, run_dir, engine, volume, show) as tracker:
            run.run(engine, sources, Reporter(tracker, None))
        uploads.send([options.labels, options.table], run.beside())
        yield run, uploads


@contextmanager
def tracked(
    run: ObjectRun, run_dir: RunDir, engine: Engine, volume: Volume, show: bool | None
) -> Iterator[Tracker]:
    if (reused := run.total - run.left) and run.is_finished:
        note_finished(volume.name)
    elif reused:
        note_reuse(f"{volume.name} has {reused:,} blocks that are reused")
    elif run.is_superseding:
        note_changed(volume.name)
    workers = engine.labels
    with Tracker(
        run_dir, volume.name, total=run.total, unit="blocks", workers=workers, done=reused, show=show
    ) as tracker:
        described = f"{dimensions(volume.source.shape)} {volume.source.dtype.name}, axes {volume.axes}"
        tracker.facts(Input=f"{volume.location}: {described}", Blocks=dimensions(run.grid.block))
        yield tracker
    if show:
        note(f"{volume.name} has {run.summary()}")


def _open_engine(device_list: DeviceList, cluster: Any, paths: list[Path]) -> Engine:
    """No GPU is used, so none is waited for or kept from others."""
    words = device_words(device_list)
    if cluster is None:
        count = free_count(words)
        words = ["cpu"] * (
            len(place(words)) if words is not None and count is None else count or usable_cores()
        )
    preload = [seams.__name__, "scipy.ndimage"]
    return open_engine(words, cluster=cluster, threads=1, preload=preload, paths=paths)
