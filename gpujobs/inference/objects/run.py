"""One search for objects, from labelling its blocks to its finished files.

It is part of a run of its own or of a model's, and keeps its record beside that run's manifest.
"""

import itertools
import platform
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import batched
from gpujobs.inference.model_pool import outcome
from gpujobs.inference.objects import fragments
from gpujobs.inference.objects.block_grid import BlockGrid, default_block
from gpujobs.inference.objects.finders import Finder
from gpujobs.inference.objects.fragments import Search
from gpujobs.inference.objects.instances import TOO_LARGE, disputed_note
from gpujobs.inference.objects.merge import Merged, merge
from gpujobs.inference.objects.options import ObjectOptions, for_each_axis
from gpujobs.inference.objects.seams import match_seams
from gpujobs.inference.objects.summary import draw_preview, report_sizes
from gpujobs.inference.objects.table import Frame, object_table, peak_table
from gpujobs.inference.objects.table_file import TABLE, check_table_path, pending_table, write_table
from gpujobs.inference.stages.base import Reporter
from gpujobs.inference.stages.result_files import build_pyramid
from gpujobs.loaders.volumes import ResultSpec, Volume, Writer, plan_result
from gpujobs.loaders.volumes.destination import refuse_overwriting
from gpujobs.loaders.volumes.volume import check_stores, store_stamps
from gpujobs.log.files import (
    TOKEN,
    atomic_file,
    boot_id,
    new_token,
    read_json,
    remove_partials,
    removed_afterwards,
    write_json,
)
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import check_format, folder_stamp, read_record, result_stamp
from gpujobs.scheduler.jobs.engine import Done, Engine
from gpujobs.scheduler.workers.waiting import first_ended
from gpujobs.text import counted, note

FORMAT, RECORD = 1, "objects.json"
Sources = Callable[[Path], tuple[Finder, Volume | None]]
"""Given a scratch folder: the finder and the intensities, as workers can read them."""
_LABEL_TYPES = (("int32", 2**31), ("int64", 2**63), ("uint16", 2**16), ("float32", 2**24))
"""The first that the format has is taken, if it holds that many ids."""
_MATCHED_AT_ONCE = 8


@dataclass
class _Record:
    key: str = ""
    block: list[int] = field(default_factory=list)
    token: str = field(default_factory=new_token)
    hidden: list[str] = field(default_factory=list)
    """The labels' files while they grow."""
    painted: int = 0
    """The blocks before this one are in there, unless the host has restarted since `boot`."""
    boot: str = ""
    finished: list[Any] | None = None
    """The stamps of the table in the run directory, and of the labels."""
    notes: list[str] = field(default_factory=list)
    machine: str = field(default_factory=platform.machine)
    """The fragments hold long doubles, which each kind of processor lays out in its own way."""
    objects_format: int = FORMAT


def check_destinations(options: ObjectOptions, frame: Frame, shape: tuple[int, ...], inputs: Any) -> None:
    for path in filter(None, (options.labels, options.table)):
        refuse_overwriting(path, inputs)
    if options.table:
        check_table_path(options.table)
    if options.labels:
        writer = _labels_writer(options.labels, frame, shape, 0, "check")
        for path in writer.beside:
            refuse_overwriting(path, inputs)
        if lost := writer.lost_geometry():
            note(f"{options.labels.name} can't keep {frame.like.name}'s {lost}")


def _labels_writer(path: Path, frame: Frame, shape: tuple[int, ...], count: int, token: str) -> Writer:
    errors = []
    for dtype in (dtype for dtype, limit in _LABEL_TYPES if count < limit):
        try:
            return plan_result(
                path, ResultSpec(shape, dtype, origin=frame.origin, whole=True), frame.like, token
            )
        except InputError as error:
            errors.append(error)
    raise errors[0]


class ObjectRun:
    """`key` changes whenever the searched values, or the intensities, may have."""

    def __init__(
        self,
        run_dir: RunDir,
        options: ObjectOptions,
        frame: Frame,
        shape: tuple[int, ...],
        key: str,
        fresh: bool,
    ) -> None:
        self._run_dir, self._options, self._frame, self._shape = run_dir, options, frame, shape
        key = f"{key} {options.key()}"
        self._earlier = earlier = _read_record(run_dir.path)
        block = for_each_axis("block", options.block, len(shape)) if options.block else None
        continues = (
            not fresh and earlier.key == key and (earlier.finished or block in (None, tuple(earlier.block)))
        )
        self.is_superseding = not fresh and earlier.key not in ("", key)
        self.is_finished = bool(continues) and earlier.finished == self._stamps()
        if continues and (
            self.is_finished or (not earlier.finished and earlier.machine == platform.machine())
        ):
            self._record = earlier
        else:
            self._record = _Record(key, list(block or default_block(shape, frame.like.source.fortran)))
        self.grid = BlockGrid(shape, tuple(self._record.block))
        self._scratch = run_dir.path / f"objects-{self._record.token}"
        blocks = () if self.is_finished else range(self.grid.count)
        is_new = not self._scratch.exists()
        self._todo = [index for index in blocks if is_new or not fragments.is_whole(self._scratch, index)]
        self.total = self.grid.count * (1 + bool(options.labels))
        if self._todo or self._record.boot != boot_id():
            self._record.painted = 0
        self.left = len(self._todo) + len(blocks[self._record.painted :]) * bool(options.labels)

    def run(self, engine: Engine, sources: Sources, reporter: Reporter) -> None:
        """Finish what is left, and write the table even if that is nothing."""
        self._engine, self._reporter, options = engine, reporter, self._options
        if not self.is_finished:
            self._search(sources)
        elif options.table:
            write_table(options.table, {None: self.table()})
        for text in self._record.notes:
            reporter.tracker.note(text)
        report_sizes(reporter.tracker, self.table(), is_peaks=bool(options.min_distance))
        shutil.rmtree(self._scratch, ignore_errors=True)

    def table(self) -> np.memmap[Any, Any]:
        return np.load(self._run_dir.path / TABLE, "r")

    def summary(self) -> str:
        return counted(len(self.table()), "peaks" if self._options.min_distance else "objects")

    def labels(self) -> Any:
        assert self._options.labels
        return self._writer(len(self.table())).open_finished()

    def beside(self) -> list[Path]:
        """The data file of labels with a detached header."""
        labels = self._options.labels
        return _labels_writer(labels, self._frame, self._shape, 0, "check").beside if labels else []

    def _search(self, sources: Sources) -> None:
        options, record = self._options, self._record
        if record is not self._earlier:
            _remove_attempt(self._run_dir.path, self._earlier)
            self._save()
        finder, intensity = sources(self._scratch)
        search = Search(finder, self.grid, options.min_size, intensity, self._scratch)
        stores = store_stamps(filter(None, (finder.volume, intensity)))
        for _ in self._on_workers(fragments.label_block, ((index, search, index) for index in self._todo)):
            pass
        check_stores(stores)
        jobs = ((group[0], search, group) for group in batched(range(self.grid.count), _MATCHED_AT_ONCE))
        matched = self._on_workers(match_seams, jobs, "exchange")
        merged = merge(search, (match for _, matches in matched for match in matches))
        record.notes = [TOO_LARGE] * merged.any_marked
        if len(merged.disputed):
            record.notes.append(disputed_note(merged.disputed))
        with ExitStack() as stack:
            # It is named last, so that a new table never describes an earlier run's labels.
            export = stack.enter_context(pending_table(options.table)) if options.table else None
            # The caller would only wait while the workers paint.
            tabulating = stack.enter_context(ThreadPoolExecutor(1, "gpujobs-table")).submit(
                self._tabulate, search, merged, export
            )
            if options.labels:
                writer = self._writer(merged.count)
                if self._run_dir.temporary:
                    stack.enter_context(removed_afterwards(*writer.paths))
                self._paint(merged, writer)
                build_pyramid(
                    writer, lambda f, jobs: list(self._on_workers(f, ((0, *job) for job in jobs), "write"))
                )
                if not (self._run_dir.temporary and writer.out.parent == self._run_dir.path):
                    writer.sync()
                tabulating.result()
                writer.finish()
            tabulating.result()
        record.finished = self._stamps()
        self._save()

    def _tabulate(self, search: Search, merged: Merged, export: Callable[..., None] | None) -> None:
        options, frame, run_dir = self._options, self._frame, self._run_dir
        if options.min_distance:
            table = peak_table(
                search, merged, frame, for_each_axis("min_distance", options.min_distance, len(frame.origin))
            )
        else:
            table = object_table(search, merged, frame)
        with atomic_file(run_dir.path / TABLE, durable=not run_dir.temporary) as file:
            np.save(file, table)
        if export:
            export({None: table})
        if run_dir.stays:
            draw_preview(run_dir.path, search, merged, frame, table if options.min_distance else None)

    def _paint(self, merged: Merged, writer: Writer) -> None:
        record, hidden = self._record, [*map(str, writer.paths)]
        if not (record.painted and record.hidden == hidden and writer.exists()):
            self._reporter.tracker.advance(-record.painted)
            remove_partials(record.hidden, record.token)
            record.hidden, record.painted, record.boot = hidden, 0, boot_id()
            self._save()
            writer.create()
        blocks, done = range(record.painted, self.grid.count), set()
        jobs = ((n, self._scratch, n, self.grid.box(n), merged.of_block(n), writer) for n in blocks)
        for index, _ in self._on_workers(fragments.paint_block, jobs):
            done.add(index)
            while record.painted in done:
                done.remove(record.painted)
                record.painted += 1
            self._save(durable=False)

    def _on_workers(
        self, function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], phase: str = ""
    ) -> Iterator[tuple[int, Any]]:
        """Each job is a block's number and the arguments. Yields that number and its value as each ends.

        With a `phase`, a job's whole time counts for that, and it doesn't count as a block.
        """
        waiting, running = iter(jobs), dict[Future[Done], int]()
        try:
            while True:
                room = 2 * max(1, len(self._engine.workers)) - len(running)
                running |= {
                    self._engine.submit_unit(function, *args): index
                    for index, *args in itertools.islice(waiting, max(0, room))
                }
                if not running:
                    return
                for future in first_ended(running):
                    index = running.pop(future)
                    done = outcome(future, f"block {index} of {self._frame.like.name}", index)
                    if phase:
                        self._reporter.credit(done, 0, {phase: done.end - done.start})
                    else:
                        self._reporter.blocks(done, 1)
                    yield index, done.value
        finally:
            if running:  # so that nothing writes after the run has ended
                self._engine.dispatcher.stop(lambda job: getattr(job, "future", None) in running)

    def _writer(self, count: int) -> Writer:
        assert self._options.labels
        return _labels_writer(self._options.labels, self._frame, self.grid.shape, count, self._record.token)

    def _stamps(self) -> list[Any]:
        stamps: list[Any] = [result_stamp(self._run_dir.path / TABLE)]
        if (labels := self._options.labels) and not self._run_dir.temporary:
            stamps += [
                str(labels),
                *map(result_stamp, [labels, *self.beside()]),
                labels.is_dir() and folder_stamp(labels)[0],
            ]
        return stamps

    def _save(self, durable: bool = True) -> None:
        if not self._run_dir.temporary:
            write_json(self._run_dir.path / RECORD, asdict(self._record), durable=durable)


def _read_record(folder: Path) -> _Record:
    """A blank one, if it is missing or damaged."""
    record = _Record()
    with suppress(ValueError, TypeError):
        record = read_record(_Record, read_json(folder / RECORD))
    check_format(record.objects_format, FORMAT, folder)
    return record if re.fullmatch(TOKEN, record.token) else _Record()


def _remove_attempt(folder: Path, record: _Record) -> None:
    remove_partials(record.hidden, record.token)
    for scratch in folder.glob(f"objects-{TOKEN}"):
        shutil.rmtree(scratch)
