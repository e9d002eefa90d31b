"""`infer` and `multi_inference`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpujobs.devices import DeviceList
from gpujobs.inference.domains import open_domain
from gpujobs.inference.model_pool import ModelPool
from gpujobs.inference.objects.options import ObjectOptions
from gpujobs.inference.options import InferOptions, as_path, as_place, check_storage_options
from gpujobs.inference.tiling import Points, Size, Tiling
from gpujobs.inference.volume_run import run_volume
from gpujobs.kernels.sources.resolve import resolve
from gpujobs.loaders.positions import read_positions
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.store_results import is_zarr_url
from gpujobs.loaders.volumes.urls import Url, is_url, parsed
from gpujobs.scheduler.workers.signals import exit_on_sigterm

PathLike = str | os.PathLike[str]


def infer(
    volume: Any,
    model: Any = "blobs",
    device_list: DeviceList = None,
    *,
    tiling: Tiling | None = None,
    out: PathLike | None = None,
    axes: str | None = None,
    mask: Any = None,
    roi: Sequence[slice] | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    run_dir: PathLike | None = None,
    cluster: Any = None,
    progress: bool | None = None,
    dataset: str | None = None,
    stack: bool = False,
    dtype: Any = None,
    fresh: bool = False,
    table: PathLike | None = None,
    threshold: float | None = None,
    min_size: int = 0,
    storage_options: dict[str, Any] | None = None,
) -> Any:
    """Run a model over a volume on all devices. The device list changes the speed, never the answer.

    Args:
        volume: an array, or the path of a file, a Zarr store or a DICOM series, or a Zarr store's URL.
        model: a `Model`, or anything that can be its source.
        device_list: GPU numbers or "cpu", one for each worker. By default, every GPU.
        tiling: `Windows`, `Tiles` or `Points`. By default `Tiles()`, or a trained model's own windows.
        out: the file or URL to write. It appears only when it is whole.
        axes: a letter of TCZYX for each axis. By default the file's own, or YX, ZYX or CZYX by rank.
        mask: an array or file of the volume's shape. Work outside it is skipped, and the result there is 0.
        roi: a slice for each axis. The result has its shape.
        batch_size: windows, tiles or patches in one call of the model. By default, by their size.
        threads: for each worker. By default, an even share of the cores.
        run_dir: keeps the run, so that the same call continues it.
        cluster: a Dask client, scheduler address or scheduler file, whose workers do the work.
        progress: show a progress bar and a summary on stderr.
        dataset: the array to read, of a file that holds several.
        stack: take a folder or a list of 2-D images as the slices of one volume, in the order of their names.
        dtype: of the result. Whole numbers are rounded and clipped.
        fresh: ignore what `run_dir` holds.
        table: a .csv or .parquet file or URL for the result's objects. For it, `threshold` and `min_size`
            are as in `label_objects`. The latter also applies to a model that numbers objects.
        storage_options: fsspec's, for all that is given by a URL.

    Returns:
        `(K, *volume)`, without the first axis for one channel or argmax; for `Points`, a row for each
        position. With `out` the array is lazy. A model that returns a dict or tuple gives one of arrays.
    """
    positions = getattr(tiling, "positions", None)
    check_storage_options(storage_options, volume, mask, positions, out, table)
    volume, mask = parsed(volume, storage_options), parsed(mask, storage_options)
    if isinstance(tiling, Points) and is_url(positions):
        tiling = replace(tiling, positions=parsed(positions, storage_options))
    place, table_place = as_place("out", out, storage_options), as_place("table", table, storage_options)
    resolved = resolve(model, fingerprint=run_dir is not None or is_zarr_url(place))
    objects = ObjectOptions(threshold, min_size=min_size, table=table_place).if_wanted(
        resolved.options.instances
    )
    options = InferOptions(
        tiling, axes, dataset, mask, roi, dtype, batch_size, threads, fresh, stack=stack, objects=objects
    )
    domain = open_domain(volume, options, resolved)
    with (
        exit_on_sigterm(),
        ModelPool(resolved, device_list, cluster, options.threads) as pool,
        run_volume(pool, domain, place, as_path("run_dir", run_dir), progress) as results,
    ):
        return results.value()


def multi_inference(
    img: Any,
    pos: Any,
    checkpoint: Any,
    device_list: DeviceList = None,
    *,
    patch: Size | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Run any model on a patch around each position, and return `(predictions, pos)` in the same order.

    `patch` can be left out for a model that states its size. If `pos` is a table's path, the voxels that it
    names are returned. Other options are those of `infer`.
    """
    storage_options = options.get("storage_options")
    img, pos = parsed(img, storage_options), parsed(pos, storage_options)
    img = open_volume(
        img, **{name: options.pop(name) for name in ("axes", "dataset", "stack") if name in options}
    )
    predictions = infer(img, checkpoint, device_list, tiling=Points(pos, patch), **options)
    return predictions, read_positions(pos, img).voxels if isinstance(pos, str | os.PathLike | Url) else pos
