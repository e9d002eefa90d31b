"""The stages that handle the results' files: made empty under hidden names, and at last given the user's."""

import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpujobs.grouping import batched
from gpujobs.inference.manifest import Manifest
from gpujobs.inference.run_dirs import note_changed
from gpujobs.inference.stages.base import Stage, VolumeRun
from gpujobs.inference.stages.compute_blocks import SYNC_INTERVAL, ComputeBlocks
from gpujobs.loaders.volumes import Writer
from gpujobs.loaders.volumes.boxes import Box, extent
from gpujobs.loaders.volumes.resampling import pieces
from gpujobs.log.files import remove_partials
from gpujobs.log.rundir import MANIFEST, RunDir
from gpujobs.text import note

_ASSEMBLED_AT_ONCE = 4


@dataclass
class CreateResults(Stage):
    pending: list[str] = field(default_factory=list)
    """The hidden files. They are recorded before they exist, so that a later attempt can remove them."""

    def is_done(self) -> bool:
        return bool(self.pending)

    def run(self, run: VolumeRun) -> None:
        if run.superseded:
            if not run.domain.options.fresh and run.superseded.fingerprint != run.manifest.fingerprint:
                note_changed(run.domain.volume.name)
            remove_attempt(run.run_dir, run.superseded)
        self.pending = [str(path) for path in run.results.hidden] or [str(run.in_store)]
        run.save()
        for writer in run.results.writers:
            writer.create()


class FillBackground(Stage):
    """Where the model got nothing of the scan, the first class is certain."""

    def run(self, run: VolumeRun) -> None:
        for box in run.domain.background(run.grid):
            for writer, spec in zip(run.results.writers, run.results.specs, strict=True):
                for moment, piece in itertools.product(
                    range(spec.times or 1), pieces(box, 4 * (spec.channels or 1))
                ):
                    values = np.zeros((spec.channels or 1, *extent(piece)), writer.dtype)
                    values[0] = 1
                    writer.write(piece, values, moment)


@dataclass
class AssembleChunks(Stage):
    """In object storage the workers have written pieces, since they can't take turns on a chunk."""

    assembled: list[int] = field(default_factory=list)
    """For each result, how many of its boxes are done."""

    def run(self, run: VolumeRun) -> None:
        if not run.in_store:
            return
        writers = run.results.writers
        earlier = zip(writers, self.assembled or [0] * len(writers), strict=True)
        self.assembled = [count * writer.make_room(begun=count > 0) for writer, count in earlier]
        run.save()
        due = time.monotonic() + SYNC_INTERVAL
        for index, writer in enumerate(writers):
            boxes = itertools.islice(writer.boxes_to_assemble(), self.assembled[index], None)
            jobs = ((writer, group) for group in batched(boxes, _ASSEMBLED_AT_ONCE))
            for count in run.in_order("write", _assemble, jobs):
                self.assembled[index] += count
                if time.monotonic() > due:
                    run.save()
                    due = time.monotonic() + SYNC_INTERVAL
        run.stage(ComputeBlocks).pieces = 0


def _assemble(writer: Writer, boxes: list[Box]) -> int:
    """Side by side, since each mostly waits for the store."""
    with ThreadPoolExecutor(len(boxes), "gpujobs-assemble") as threads:
        return len(list(threads.map(writer.assemble, boxes)))


class BuildPyramid(Stage):
    """The smaller levels of an OME-Zarr result."""

    def run(self, run: VolumeRun) -> None:
        for writer in run.results.writers:
            build_pyramid(writer, lambda *jobs: list(run.in_order("write", *jobs)))


def build_pyramid(writer: Writer, on_workers: Callable[[Any, Iterable[tuple[Any, ...]]], object]) -> None:
    """Each level is made from the one before, so `on_workers` must return only when its jobs have ended."""
    for level, boxes in enumerate(writer.create_levels(), 1):
        on_workers(writer.downsample, ((level, box) for box in boxes))


class DrawPreview(Stage):
    def run(self, run: VolumeRun) -> None:
        if not run.run_dir.stays:
            return
        path, results = run.run_dir.path / "preview.png", run.results
        try:
            run.domain.write_preview(path, run.staged[0], results.writers[0], results.specs[0])
        except Exception as error:  # the result is whole, and a picture is no reason to say otherwise
            note(f"no preview could be made: {error}")


@dataclass
class SyncResults(Stage):
    """A result's name must not reach the disk before its values do."""

    replaced: list[Any] | None = None
    """The stamps of the older results that are about to be replaced."""

    def is_done(self) -> bool:
        return self.replaced is not None

    def is_intact(self, run: VolumeRun) -> bool:
        # An attempt that was killed while it renamed its results may have renamed some.
        files = zip(run.results.writers, run.results.stamps(), self.replaced or (), strict=True)
        return all(writer.can_finish() or now not in (None, before) for writer, now, before in files)

    def run(self, run: VolumeRun) -> None:
        for writer in () if run.run_dir.temporary and run.results.in_memory else run.results.writers:
            writer.sync()
        self.replaced = run.results.stamps()


@dataclass
class RenameResults(Stage):
    finished: list[Any] | None = None
    """The stamps of the results under their names."""
    contents: list[str] | None = None
    """The stamps of what is in those that are folders. The first release kept none."""

    def is_done(self) -> bool:
        return self.finished is not None

    def is_intact(self, run: VolumeRun) -> bool:
        if run.results.stamps() != self.finished:
            return False
        if self.contents is None:
            return not run.results.edited_since(run.run_dir.path / MANIFEST)
        return run.results.contents() == self.contents

    def run(self, run: VolumeRun) -> None:
        for writer in run.results.writers:
            writer.finish()
        self.finished = run.results.stamps()
        self.contents = None if run.run_dir.temporary else run.results.contents()


def remove_attempt(run_dir: RunDir, manifest: Manifest) -> None:
    """Remove an attempt's files. A finished result under the user's name is not one of them."""
    remove_partials(CreateResults.read(manifest.records).pending, manifest.token)
    run_dir.remove_attempt(manifest.token)
