"""One volume's run, from its run directory to its finished result."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpujobs.errors import InputError, JobError
from gpujobs.inference.dispatch import Driver
from gpujobs.inference.manifest import KIND, Record
from gpujobs.inference.planning import choose_layout
from gpujobs.inference.planning.plan import GridPlan, Plan, PointPlan
from gpujobs.inference.planning.resource_estimate import Projection, project
from gpujobs.inference.preview import write_preview
from gpujobs.inference.request import InferOptions, Subject
from gpujobs.inference.results import Results, check_destination
from gpujobs.inference.session import Session, outcome
from gpujobs.inference.statistics import find_scalings
from gpujobs.inference.worker import inspect_model
from gpujobs.inference.worker.context import Task
from gpujobs.inference.worker.shards import ShardFolder
from gpujobs.loaders.volumes.normalize import NormalizedVolume, Scaling
from gpujobs.log.files import removed_afterwards, temporary_folder
from gpujobs.log.rundir import RunDir, open_run
from gpujobs.log.stored import result_stamp
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Done
from gpujobs.text import counted, dimensions, note

PREVIEW = "preview.png"
_AGAIN = "--fresh (fresh=True) starts over"


@contextmanager
def open_volume_run(
    session: Session, subject: Subject, request: InferOptions, out: Path | None, run_dir: Path | None
) -> Iterator["VolumeRun"]:
    """Without `run_dir`, scratch goes beside the result, where there is room and a cluster can see it."""
    with ExitStack() as stack:
        inside = out is not None and run_dir is not None and out.parent == run_dir
        if out is not None and not inside:
            check_destination(out, subject)
        if run_dir is None:
            beside = out.parent if out else Path.cwd() if session.cluster is not None else None
            run = RunDir(stack.enter_context(temporary_folder(beside)), KIND, temporary=True)
        else:
            run = stack.enter_context(open_run(run_dir, KIND))
        if out is not None and inside:
            check_destination(out, subject)
        inputs = [volume.path for volume in (subject.volume, subject.mask) if volume]
        session.start([*inputs, run.path, out and out.parent])
        yield VolumeRun(session, subject, request, out, run)


class VolumeRun:
    """Making one settles the plan, as that of an earlier attempt if it can be continued."""

    def __init__(
        self, session: Session, subject: Subject, request: InferOptions, out: Path | None, run: RunDir
    ) -> None:
        self._session, self._subject, self._request, self._run = session, subject, request, run
        fingerprint = "" if run.temporary else self._fingerprint(out)
        self._earlier = earlier = Record.read(run)
        if earlier and self._suits(earlier, fingerprint):
            self._record = earlier
            self.results = Results(subject, earlier.layout, out, run.path, earlier.token)
        if not (earlier and self._suits(earlier, fingerprint) and self._has_its_files(earlier)):
            self._record = self._new_record(fingerprint)
            self.results = Results(subject, self._record.layout, out, run.path, self._record.token)
        layout, volume, positions = self._record.layout, subject.volume, subject.positions
        self._plan: Plan = (
            GridPlan(layout, volume.shape, subject.region, volume.times or 1)
            if positions is None
            else PointPlan(layout, positions.voxels)
        )

    def _fingerprint(self, out: Path | None) -> str:
        session = self._session
        parts = (self._subject.fingerprint(), session.recipe.fingerprint, session.digest())
        return hashlib.sha256(repr((parts, out and os.path.realpath(out))).encode()).hexdigest()

    def _suits(self, record: Record, fingerprint: str) -> bool:
        request, layout = self._request, record.layout
        same = request.batch_size in (None, layout.batch) and request.threads in (None, layout.threads)
        return same and record.fingerprint == fingerprint and not request.fresh

    def _has_its_files(self, record: Record) -> bool:
        stamps = [result_stamp(path) for path in self.results.arrays]
        if record.finished is not None:
            return stamps == record.finished
        # An attempt that was killed while it renamed its results may have renamed some.
        pairs = zip(self.results.pending, stamps, record.replaced or stamps, strict=True)
        return all(result.exists() or now not in (None, before) for result, now, before in pairs)

    def _new_record(self, fingerprint: str) -> Record:
        subject, (traits, first) = self._subject, self._session.traits(self._subject)
        if first and traits.note:
            note(traits.note)
        layout = choose_layout.choose(
            traits,
            subject.volume.shape,
            subject.volume.channels,
            positions=len(subject.positions or ()),
            batch=self._request.batch_size,
            threads=self._session.threads,
        )
        work = choose_layout.overhead(layout, subject.volume.shape) if layout.method == "tiles" else 1
        if first and work > choose_layout.WASTEFUL and traits.spread is not None:
            note(f"halos make {work:.0f} times the work; a larger --tile, or --window, is quicker")
        return Record(fingerprint, layout, traits.spread)

    def projection(self) -> Projection:
        engine, results = self._session.engine, self.results
        return project(
            self._subject,
            self._record.layout,
            self._plan,
            workers=len(engine.workers),
            local=engine.local,
            scratch=self._run.path,
            staged=any(self._record.scratch(self._run).glob("volume-*.npy")),
            result_disk=[need for result in results.pending for need in result.disk_needs()],
            result_memory=sum(result.nbytes for result in results.pending) * results.in_memory,
        )

    def facts(self) -> dict[str, str]:
        volume, layout, plan = self._subject.volume, self._record.layout, self._plan
        shapes = [f"{dimensions(each.shape)} {each.dtype}" for each in self.results.pending]
        return {
            "Input": f"{volume.path or volume.name}: {dimensions(volume.source.shape)} "
            f"{volume.source.dtype.name}, axes {volume.axes}",
            "Model": self._session.recipe.name,
            "Tiling": layout.describe(),
            "Plan": f"{plan.items:,} in {plan.count:,} blocks, batch size {layout.batch}, "
            f"{counted(layout.threads, 'threads')} a worker",
            "Result": ", ".join(shapes),
        }

    def complete(self, show: bool | None) -> None:
        record, run = self._record, self._run
        if record.finished is not None:
            note(f"{self._subject.volume.name} is finished already, and all its work is reused; {_AGAIN}")
        elif record.replaced is not None:
            self._finish()
        else:
            projection = self.projection()
            projection.check()
            hidden = [path for result in self.results.pending for path in result.paths]
            with removed_afterwards(*hidden) if run.temporary and not self.results.in_memory else ExitStack():
                if record is self._earlier:
                    self._work(projection, show)
                else:
                    self._work_afresh(hidden, projection, show)
        self.results.write_tables()
        shutil.rmtree(record.scratch(run), ignore_errors=True)

    def _work_afresh(self, hidden: list[Path], projection: Projection, show: bool | None) -> None:
        if self._earlier:
            if not self._request.fresh and self._earlier.fingerprint != self._record.fingerprint:
                note(f"{self._subject.volume.name}: the input, model or options changed; starting afresh")
            self._earlier.abandon(self._run)
        self._record.pending = list(map(str, hidden))
        self._record.write(self._run)
        for result in self.results.pending:
            result.create()
        try:
            self._work(projection, show)
        except InputError:
            # Finished blocks stay, since the cause may pass: a file server that was away, say.
            if not self._record.progress(self._run)[0]:
                self._record.abandon(self._run)
            raise

    def _work(self, projection: Projection, show: bool | None) -> None:
        session, plan, task = self._session, self._plan, self._task()
        driver = Driver(session, self._run, self._record, plan, task)
        if driver.reused:
            note(f"{task.volume.name}: {driver.reused:,} of {plan.count:,} blocks are reused; {_AGAIN}")
        if show:
            note(f"{task.volume.name}: {task.layout.describe()}")
        workers = [worker.label for worker in session.engine.workers]
        with Tracker(
            self._run,
            task.volume.name,
            total=plan.count,
            unit="blocks",
            workers=workers,
            done=driver.reused,
            show=show,
        ) as tracker:
            tracker.facts(**self.facts())
            reporter = _Reporter(tracker, session.overall)
            try:
                driver.drive(self._scalings(task, reporter), projection.most_ahead(), reporter.job)
            except JobError as error:
                tracker.failure(error)
                raise
            self._preview(task)
            self._finish()
        if session.overall and reporter.last_worker:  # a volume counts for the worker that ended it
            session.overall.work(reporter.last_worker, 1, now := time.time(), now)

    def _task(self) -> Task:
        subject, record, scratch = self._subject, self._record, self._record.scratch(self._run)
        local = self._session.engine.local
        return Task(
            subject.volume.staged(scratch, local=local),
            subject.mask and subject.mask.staged(scratch, local=local),
            subject.region,
            record.layout,
            subject.finish,
            ShardFolder(scratch / "shards", len(record.layout.heads)),
            self.results.pending,
            self._session.digest(),
        )

    def _scalings(self, task: Task, reporter: "_Reporter") -> list[Scaling]:
        record = self._record
        if record.scalings is None:
            scalings = find_scalings(self._session, task.volume, reporter.reading)
            if record.spread is not None:
                scan = NormalizedVolume(task.volume, 0, scalings[0])
                outcome(self._session.submit(inspect_model.check_seam, scan, task.layout, record.spread))
            record.scalings = scalings
            record.write(self._run)
        return record.scalings

    def _finish(self) -> None:
        record, results = self._record, self.results
        if record.replaced is None:
            # A result's name must not reach the disk before its values do.
            for result in () if self._run.temporary and results.in_memory else results.pending:
                result.sync()
            record.replaced = [result_stamp(path) for path in results.arrays]
            record.write(self._run)
        for result in results.pending:
            result.finish()
        record.finished = [result_stamp(path) for path in results.arrays]
        record.write(self._run)

    def _preview(self, task: Task) -> None:
        if self._run.temporary:
            return
        positions, results = self._subject.positions, self.results
        voxels = None if positions is None else positions.voxels
        try:
            result = results.pending[0].peek()
            write_preview(self._run.path / PREVIEW, task.volume, result, results.specs[0], voxels)
        except Exception as error:  # the result is whole, and a picture is no reason to say otherwise
            note(f"no preview could be made: {error}")


class _Reporter:
    """Passes what jobs did to a volume's tracker, and to that of all volumes if there is one."""

    def __init__(self, tracker: Tracker, overall: Tracker | None) -> None:
        self._tracker, self._overall = tracker, overall
        self._said: set[str] = set()
        self.last_worker = ""

    def reading(self, done: Done) -> None:
        self._credit(done, 0, {"read": done.end - done.start})

    def job(self, done: Done, units: int) -> None:
        self._credit(done, units, done.value.seconds)
        self._tracker.advance(units)
        for text in done.value.notes:
            if text not in self._said:
                self._said.add(text)
                self._tracker.note(text)

    def _credit(self, done: Done, units: int, seconds: dict[str, float]) -> None:
        self.last_worker = done.worker
        self._tracker.work(done.worker, units, done.start, done.end, **seconds)
        if self._overall:
            self._overall.work(done.worker, 0, done.start, done.end, **seconds)
