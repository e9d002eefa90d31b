"""One run over rows, from its run directory to its finished result."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gpujobs.devices import DeviceList
from gpujobs.errors import InputError, JobError
from gpujobs.inference.rows.array_results import InMemory, NpyResult
from gpujobs.inference.rows.columns import Bad, Good
from gpujobs.inference.rows.dispatch import RowDispatcher, outcome
from gpujobs.inference.rows.files import bad_rows_file
from gpujobs.inference.rows.kept_work import KIND, SAMPLE_ROWS, KeptWork, Pieces
from gpujobs.inference.rows.results import Destination, Result
from gpujobs.inference.rows.sources import Rows
from gpujobs.inference.rows.stored_columns import in_memory
from gpujobs.inference.rows.table_results import JsonLinesResult, ParquetResult
from gpujobs.inference.rows.task import Task
from gpujobs.inference.rows.worker import Job, RowWorker, run_job
from gpujobs.inference.run_dirs import note_finished, note_reuse
from gpujobs.loaders.volumes.urls import Place
from gpujobs.log.files import temporary_folder
from gpujobs.log.rundir import open_run
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Engine, open_engine
from gpujobs.scheduler.jobs.file_use import Watched
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.signals import exit_on_sigterm
from gpujobs.text import counted, listed, note, printable

FORMATS: dict[str, Any] = {".npy": NpyResult, ".parquet": ParquetResult, ".jsonl": JsonLinesResult}
NAMED_ROWS, HOPELESS = 10, 500
"""So many bad rows are named on stderr. If so many at the start are all bad, the fault isn't theirs."""


@dataclass(frozen=True)
class RunOptions:
    label: str
    devices: DeviceList = None
    out: Path | None = None
    run_dir: Any = None
    on_bad_row: Callable[[JobError], object] | None = None
    """Without it, the first bad row ends the run."""
    threads: int | None = None
    cluster: Any = None
    show: bool | None = None
    fresh: bool = False
    preload: Sequence[str] = ()
    facts: dict[str, str] = field(default_factory=dict)
    model_files: Sequence[Path] = ()


@dataclass
class Finished:
    value: Any = None
    """Of a result in memory."""
    paths: dict[Any, Any] = field(default_factory=dict)
    bad_rows: int = 0


def check_out(out: Place | None, task: Task) -> None:
    if out and out.suffix.lower() not in FORMATS:
        raise InputError(f"can't write {out.name}: the result's formats are {listed(list(FORMATS))}")
    if out and task.keep and out.suffix.lower() == ".npy":
        raise InputError("a .npy file has no place for kept columns; write to .parquet or .jsonl")


def run_rows(task: Task, rows: Rows, options: RunOptions) -> Finished:
    out = options.out
    with exit_on_sigterm(), ExitStack() as stack:
        destination = stack.enter_context(Destination(out, rows)) if out else None
        result = FORMATS[out.suffix.lower()](destination, rows) if out else InMemory(rows.count)
        run = None if options.run_dir is None else stack.enter_context(open_run(options.run_dir, KIND))
        kept = stack.enter_context(KeptWork(run, task, rows, options.threads, options.fresh)) if run else None
        engine = stack.enter_context(_open_engine(task, rows, options, kept))
        on_gpu = any(worker.device.is_gpu for worker in engine.workers)
        layout = (kept and kept.manifest.layout) or task.layout(on_gpu)
        first = Job(0, 0, layout, task.seed, options.on_bad_row is not None)
        threads = engine.threads
        if kept:
            kept.begin(layout, threads, _sample(engine, rows, first))
            if out and (paths := kept.finished_files(out)):
                note_finished(out.name)
                return Finished(paths=paths)
        if out and isinstance(result, NpyResult) and not engine.local:
            folder = kept.folder if kept else stack.enter_context(temporary_folder(out.parent))
            folder.mkdir(exist_ok=True)
            first = first._replace(folder=folder)
        reused = sum(stop - start for start, stop in kept.ranges.items()) if kept and rows.count else 0
        if reused:
            note_reuse(f"reusing {reused:,} of {rows.count:,} rows")
        workers = engine.labels
        with Tracker(
            run, options.label, total=rows.count, unit="rows", workers=workers, done=reused, show=options.show
        ) as tracker:
            engine.dispatcher.note = tracker.note
            plan = f"batches of up to {layout.batch_size}, {counted(threads, 'threads')} a worker"
            tracker.facts(Input=rows.name, **options.facts, Plan=plan, Result=out or "in memory")
            bad_rows = _BadRows(rows, options, tracker, destination)
            try:
                _write(RowDispatcher(engine, rows, first, kept, tracker).parts(), result, bad_rows)
            except JobError as error:
                tracker.failure(error)
                if kept:
                    kept.retry_bad_rows()
                raise
            if kept:
                kept.retry_bad_rows()
            finished = Finished(result.finish(), bad_rows=bad_rows.count)
            if isinstance(result, NpyResult):
                result.fill_holes(engine)
            if destination:
                bad_rows.finish()
                destination.rename_all()
                finished.paths = result.paths if isinstance(result, NpyResult) else {None: destination.out}
                if kept and not bad_rows.count:
                    kept.finish(destination.out, finished.paths)
        return finished


def _open_engine(task: Task, rows: Rows, options: RunOptions, kept: KeptWork | None) -> Engine:
    setup = partial(RowWorker, task, rows if rows.in_workers else None, rows.lone_column)
    return open_engine(
        options.devices,
        cluster=options.cluster,
        threads=options.threads or (kept.manifest.threads if kept else None),
        preload=[*options.preload, RowWorker.__module__],
        paths=[*rows.needed_paths(), *options.model_files],
        setup=Watched(setup) if kept else setup,
        seed=task.seed or 0,  # every worker must build the same model, even if `setup` draws its weights
        elastic=True,
    )


def _sample(engine: Engine, rows: Rows, first: Job) -> Any:
    """The first batch, always with the same seed."""
    stop = min(first.layout.batch_size, SAMPLE_ROWS)
    sent = None if rows.in_workers else rows.read(0, stop)
    stop = min(stop, rows.count or 0) if sent is None else len(sent)
    job = first._replace(stop=stop, seed=0, goes_on=True, rows=sent)
    return outcome(engine.submit_unit(run_job, job), rows, 0, stop).value


class _BadRows:
    def __init__(
        self, rows: Rows, options: RunOptions, tracker: Tracker, destination: Destination | None
    ) -> None:
        self._rows, self._tell = rows, options.on_bad_row
        self._tracker, self._destination = tracker, destination
        self.count = 0
        self._file: Any = None
        self._first: JobError | None = None

    def add(self, index: int, row: Bad, worker: str) -> None:
        place = self._rows.place(index)
        error = Failure(row.reason, row.traceback, row.cause).error(index, worker, printable(place))
        self._first = self._first or error
        if self._tell is None:
            raise error.like_its_cause()
        self.count += 1
        if self.count == index + 1 and self.count in (HOPELESS, self._rows.count) and self.count > 1:
            note(f"the first {self.count:,} rows all fail, so the run ends")
            raise self._first.like_its_cause()
        self._tracker.failure(error)
        if self.count <= NAMED_ROWS:
            note(str(error))
        if self._destination:
            self._file = self._file or self._destination.open(bad_rows_file(self._destination.out))
            self._file.write(f"{json.dumps({'row': index, 'place': place, 'error': row.reason})}\n".encode())
        self._tell(error)

    def finish(self) -> None:
        assert self._destination
        if self._file:
            self._file.flush()
            note(f"{counted(self.count, 'rows')} failed; see {bad_rows_file(self._destination.out)}")
        else:
            bad_rows_file(self._destination.out).unlink(missing_ok=True)


def _write(parts: Iterable[tuple[Pieces, str]], result: Result, bad_rows: _BadRows) -> None:
    index = 0
    for pieces, worker in parts:
        for piece in pieces:
            if not isinstance(piece, Good):
                bad_rows.add(index, piece, worker)
            elif not isinstance(result, NpyResult):  # an earlier run may have written a .npy file
                piece = in_memory(piece)
            result.add(piece)
            index += piece.length
    if bad_rows.count > NAMED_ROWS:
        note(f"{bad_rows.count - NAMED_ROWS:,} more rows failed")
