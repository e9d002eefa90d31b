"""Objects as part of `infer`: in the model's finished result, or numbered by the model itself."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.domains import Domain
from gpujobs.inference.model_pool import ModelPool, outcome
from gpujobs.inference.objects import instances
from gpujobs.inference.objects.api import IN_RUN_DIR, KIND, tracked
from gpujobs.inference.objects.options import ObjectOptions, for_each_axis
from gpujobs.inference.objects.run import ObjectRun, check_destinations
from gpujobs.inference.objects.search_setup import bit_histogram, check_searchable, finder_for, spot_threshold
from gpujobs.inference.objects.table import Frame
from gpujobs.inference.output_locks import OutputLocks
from gpujobs.inference.run_dirs import open_run_dir
from gpujobs.inference.stages.base import Reporter, Stage, VolumeRun
from gpujobs.inference.stages.statistics import GatherStatistics, ToMeasure
from gpujobs.inference.tiling import Tiles
from gpujobs.loaders.volumes import Volume, open_volume
from gpujobs.loaders.volumes.boxes import blocks, box_at
from gpujobs.loaders.volumes.geometry import Geometry
from gpujobs.loaders.volumes.label_group import folder_beside
from gpujobs.loaders.volumes.on_demand.run import on_demand
from gpujobs.loaders.volumes.source import Header
from gpujobs.loaders.volumes.urls import real_name
from gpujobs.loaders.volumes.views import region_of
from gpujobs.log.files import temporary_folder
from gpujobs.log.stored import key_of
from gpujobs.text import note

MEASURED_CHANNELS = 4
"""The scan's intensities are measured if it has no more channels."""


@dataclass
class FindObjects(Stage):
    """It comes last, so that other options for objects reuse the model's result. It has its own record."""

    def prepare(self, run: VolumeRun) -> int:
        domain, (spec, *others) = run.domain, run.results.specs
        if others:
            raise InputError("the model has several outputs; choose that with the objects by --output-key")
        self._options = options = _with_defaults(run)
        check_searchable("the model's result", len(spec.shape), spec.channels or 1, spec.times, options)
        self._frame = frame = Frame(domain.volume, spec.origin)
        check_destinations(options, frame, spec.shape, domain.inputs | {*map(real_name, run.results.paths)})
        self.search = ObjectRun(run.run_dir, options, frame, spec.shape, run.manifest.token, False)
        return self.search.left

    def blocks(self) -> int:
        return self.search.total

    def run(self, run: VolumeRun) -> None:
        def sources(scratch: Path) -> Any:
            writer, local, options = run.results.writers[0], run.pool.engine.local, self._options
            result = replace(open_volume(writer.open_finished(), axes=writer.axes), name="the model's result")
            result = replace(result.staged(scratch, local=local), header=Header())
            if options.threshold is None and result.dtype.kind == "f" and not run.results.specs[0].whole:
                jobs = ((result, options.channel or 0, box) for box in blocks(result.shape, 4))
                threshold = spot_threshold(sum(done.value for done in run.pool.in_order(bit_histogram, jobs)))
                run.reporter.tracker.note(
                    f"spots are where the result is above {threshold:g}; --threshold sets another"
                )
                options = replace(options, threshold=threshold)
            region = box_at(self._frame.origin, result.shape)
            return finder_for(result, options), _measured(region_of(run.staged[0], region))

        self.search.run(run.pool.engine, sources, run.reporter)
        run.results.beside_labels = self.search.beside()
        if run.reporter.tracker.show:
            note(f"{run.domain.volume.name} has {self.search.summary()}")


def _with_defaults(run: VolumeRun) -> ObjectOptions:
    """Probabilities count from a half, and of two classes' the second's."""
    options, spec, activation = (
        run.domain.options.objects,
        run.results.specs[0],
        run.domain.postprocess.activation,
    )
    if options.channel is None and activation == "softmax" and spec.channels == 2:
        options = replace(options, channel=1)
    if options.threshold is not None or (spec.whole and not options.min_distance):
        return options
    if activation in ("softmax", "sigmoid"):
        return replace(options, threshold=0.5)
    if run.pool.model.name != "blobs" or np.dtype(spec.dtype).kind != "f":
        raise InputError("say with --threshold above which of the model's values there is an object")
    return options


def _measured(scan: Volume) -> Volume | None:
    return scan if scan.channels <= MEASURED_CHANNELS else None


@dataclass
class InstanceResults:
    """What `run_volume` gives, for a model that numbers objects."""

    search: ObjectRun
    paths: list[Path]
    in_memory: bool
    beside: tuple[()] = ()

    @property
    def beside_labels(self) -> list[Path]:
        return self.search.beside()

    def value(self) -> Any:
        return np.load(self.paths[0]) if self.in_memory else self.search.labels()


@contextmanager
def run_instances(
    pool: ModelPool, domain: Domain, out: Path | None, run_path: Path | None, show: bool | None
) -> Iterator[InstanceResults]:
    volume, rank = domain.volume, len(domain.volume.shape)
    options, halo = _instance_options(pool, domain)
    frame = Frame(volume, (0,) * rank)
    with (
        open_run_dir(run_path, KIND, out, shared=pool.cluster is not None) as run_dir,
        OutputLocks() as locks,
    ):
        options = replace(options, labels=(labels := out or run_dir.path / IN_RUN_DIR))
        check_destinations(options, frame, volume.shape, domain.inputs)
        locks.take(labels, options.table)
        pool.start([volume.path, run_dir.path, folder_beside(labels)])
        if not run_dir.temporary:
            run_dir.write_manifest()
        with (
            temporary_folder(run_dir.path) as scratch,
            on_demand([volume], run_dir, pool.engine, domain.options.fresh),
        ):
            staged = volume.staged(scratch, local=pool.engine.local)
            statistics = GatherStatistics()
            statistics.gather(scan := ToMeasure.plain(staged, pool, scratch))
            finder = instances.Instances(staged, statistics.scalings_of(scan)[0], halo, pool.threads)
            key = "" if run_dir.temporary else _instances_key(pool, volume, finder, options)
            search = ObjectRun(run_dir, options, frame, volume.shape, key, domain.options.fresh)
            with tracked(search, run_dir, pool.engine, volume, show) as tracker:
                reporter = Reporter(tracker, pool.overall)
                search.run(pool.engine, lambda _: (finder, _measured(staged)), reporter)
            reporter.volume_done()
        yield InstanceResults(search, [labels], out is None)


def _instance_options(pool: ModelPool, domain: Domain) -> tuple[ObjectOptions, tuple[int, ...]]:
    """With the tiles as the blocks, and their halo."""
    volume, given, model = domain.volume, domain.options, pool.model
    options, tiling, rank = given.objects or ObjectOptions(), given.tiling or Tiles(), len(volume.shape)
    unfit = {
        "windows or positions": not isinstance(tiling, Tiles),
        "--align": getattr(tiling, "align", None),
        "a mask or a roi": given.mask is not None or given.roi is not None,
        "--dtype": given.dtype,
        "an activation": model.options.activation,
        "mirror images or an ensemble": model.options.tta or len(model.members) > 1,
        "an orientation or a spacing": model.geometry != Geometry(),
        "--threshold, --peaks, --channel or --labels": options.threshold is not None
        or options.min_distance
        or options.channel is not None
        or options.labels,
    }
    if reason := next((name for name, applies in unfit.items() if applies), None):
        raise InputError(f"a model that numbers objects (instances) can't be used with {reason}")
    assert isinstance(tiling, Tiles)
    check_searchable(volume.name, rank, 1, volume.times, options)
    size, halo = (
        for_each_axis(
            name, tuple(np.ravel(np.array(default[rank] if value is None else value)).tolist()), rank
        )
        for name, value, default in (
            ("the tile", tiling.size, instances.TILE),
            ("the halo", tiling.halo, instances.HALO),
        )
    )
    if any(not width and side < length for width, side, length in zip(halo, size, volume.shape, strict=True)):
        raise InputError(
            "without a halo, nothing shows which objects cross a seam; give one as large as they are"
        )
    return replace(options, block=size), halo


def _instances_key(
    pool: ModelPool, volume: Volume, finder: instances.Instances, options: ObjectOptions
) -> str:
    tile = tuple(size + 2 * halo for size, halo in zip(options.block, finder.halo, strict=True))
    sample = outcome(pool.submit(instances.sample_digest, finder, tile)).value
    parts = volume.fingerprint(), pool.model.fingerprint, pool.digest(), options.block, finder.halo, sample
    return hashlib.sha256(key_of(parts).encode()).hexdigest()
