"""`map_batches`"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gpujobs.devices import Device, DeviceList
from gpujobs.errors import JobError
from gpujobs.inference.options import as_path, as_place, check_storage_options
from gpujobs.inference.rows.files import bad_rows_file, open_rows
from gpujobs.inference.rows.run import RunOptions, check_out, run_rows
from gpujobs.inference.rows.task import Task
from gpujobs.inference.uploads import Uploads
from gpujobs.loaders.volumes.urls import Url
from gpujobs.scheduler.jobs.job_reader import collects_errors
from gpujobs.scheduler.jobs.random_draws import warn_of_draws
from gpujobs.scheduler.workers.preload import frameworks_in


def map_batches(
    f: Callable[..., Any],
    rows: Any,
    device_list: DeviceList = None,
    *,
    out: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    setup: Callable[[Device], Any] | None = None,
    prepare: Callable[..., Any] | None = None,
    sort_by: Callable[..., Any] | None = None,
    batch_length: float | None = None,
    keep: str | Sequence[str] = (),
    on_error: Literal["raise", "collect"] | Callable[[JobError], object] = "raise",
    seed: int | None = None,
    threads: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    cluster: Any = None,
    progress: bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Call `f` on batches of rows on all devices, and join what it returns in the order of the rows.

    Args:
        f: gives one row for each row of its batch: an array, a tensor, a list, or a dict of those. Like
            `prepare` and `sort_by`, it gets `state=` and `device=` if it has those parameters.
        rows: a sequence, an array, a table, a map-style data set or a generator; or the path of a JSONL, CSV,
            text, Parquet or .npy file, of a folder, or a pattern.
        out: a .npy, .parquet or .jsonl file, or its URL.
        batch_size: the most rows in a batch. The default is 32.
        setup: runs once in each worker, and its result is `state`.
        prepare: runs on a batch in another thread while `f` works on the one before. `f` gets its result.
        sort_by: a row's length. Rows of like length then share a batch.
        batch_length: with `sort_by`, the most that a batch's rows times its longest may come to.
        keep: columns of the input to put beside the outputs.
        on_error: `"collect"`, or a function that gets each bad row's `JobError`, goes on past bad rows.
        seed: for the global random streams, which then follow from it and the rows' place.
        run_dir: keeps finished rows, so that a repeated call does only the rest, unless `fresh`.
        storage_options: fsspec's, for that URL.

    Returns:
        An array, a list or a dict of those; for .npy, memory maps; for a table, its path.
    """
    names = (keep,) if isinstance(keep, str) else tuple(dict.fromkeys(keep))
    task = Task(f, setup, prepare, sort_by, batch_size, batch_length, names, seed)
    check_storage_options(storage_options, out)
    check_out(place := as_place("out", out, storage_options), task)
    on_bad_row = on_error if callable(on_error) else (lambda _: None) if collects_errors(on_error) else None
    warn_of_draws(f, task.seed, setup)
    label = getattr(getattr(f, "func", f), "__name__", type(f).__name__)
    preload = frameworks_in(f, setup, prepare, rows)
    with Uploads(as_path("run_dir", run_dir), cluster) as uploads:
        path = uploads.on_disk(place)
        options = RunOptions(
            label, device_list, path, run_dir, on_bad_row, threads, cluster, progress, fresh, preload
        )
        finished = run_rows(task, open_rows(rows, path, run_dir), options)
        if path is None:
            return finished.value
        uploads.send(finished.paths.values(), [bad_rows_file(path)])
        if path.suffix.lower() != ".npy":
            return str(place) if isinstance(place, Url) else path
        maps = {key: np.load(file, "r") for key, file in finished.paths.items()}
        return maps.get(None, maps)
