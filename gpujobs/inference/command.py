"""`gpujobs infer`: files in and files out, with runs kept under a log folder."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpujobs.devices import DeviceList
from gpujobs.errors import GpujobsError, InputError, JobError
from gpujobs.inference.output_paths import Places
from gpujobs.inference.request import InferOptions, Subject, open_subject
from gpujobs.inference.session import Session
from gpujobs.inference.tiling import Points
from gpujobs.inference.volume_run import open_volume_run
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources.resolve import resolve
from gpujobs.loaders.positions import read_table
from gpujobs.loaders.volumes import split_name
from gpujobs.log.rundir import open_run
from gpujobs.log.stored import key_of
from gpujobs.log.tracker import Tracker
from gpujobs.text import note

MOST_AT_ONCE = 16
"""Volumes in progress. Small ones have too few blocks to keep every device busy alone."""


@dataclass(frozen=True)
class Command:
    model: Model
    request: InferOptions
    out: str | None
    log_dir: Path
    devices: DeviceList = None
    cluster: Any = None
    show: bool = True
    dry_run: bool = False


def infer_files(names: Sequence[str], command: Command) -> int:
    """Run a command's volumes, print where each result is, and return how many failed."""
    request = command.request
    options = key_of((command.model, replace(request, fresh=False, threads=None, batch_size=None)))
    points = request.tiling if isinstance(request.tiling, Points) else None
    places = Places(names, command.out, command.log_dir, options, points.positions if points else None)
    request = replace(request, inputs=places.inputs)
    if points:  # read once, since one table may cover many scans
        request = replace(request, tiling=replace(points, positions=read_table(points.positions)))
    recipe = resolve(command.model, fingerprint=not command.dry_run)
    with Session(recipe, command.devices, command.cluster, request.threads) as session:
        runner = _Runner(session, places, replace(command, request=request))
        if places.several:
            return runner.run_all()
        print(*runner.run(places.sources[0], command.show), sep="\n")
        return 0


class _Runner:
    def __init__(self, session: Session, places: Places, command: Command) -> None:
        self._session, self._places, self._command = session, places, command

    def run(self, source: Path, show: bool) -> list[str]:
        """The lines for stdout."""
        session, places, request = self._session, self._places, self._command.request
        subject = open_subject(source, request, session.recipe, among_many=places.several)
        out, run_dir = places.of(source)
        if self._command.dry_run:
            return self._rehearse(subject, out)
        if places.folder:
            places.folder.mkdir(parents=True, exist_ok=True)
        with open_volume_run(session, subject, request, out, run_dir) as run:
            run.complete(show)
        return [_as_typed(path) for path in run.results.paths]

    def _rehearse(self, subject: Subject, out: Path) -> list[str]:
        if self._command.out is None or self._places.folder:  # a new folder will be on its parent's disk
            out = next(folder for folder in out.parents if folder.exists()) / f"planned{split_name(out)[1]}"
        with open_volume_run(self._session, subject, self._command.request, out, None) as run:
            projection = run.projection()
            lines = [f"{name.lower():<8} {text}" for name, text in run.facts().items()] + projection.lines()
            try:
                projection.check()
            except InputError:
                print(*lines, sep="\n")
                raise
            return lines

    def run_all(self) -> int:
        session, places, command = self._session, self._places, self._command
        with nullcontext() if command.dry_run else open_run(places.overall_run_dir(), "volumes") as run:
            session.start(
                [run.path if run else None, *(source for source in places.sources if source.exists())]
            )
            session.load_network()  # a model that can't be loaded is one error, and not one for each volume
            if run:
                run.write_manifest()
            count, workers = len(places.sources), [worker.label for worker in session.engine.workers]
            show = command.show and not command.dry_run
            with Tracker(run, "infer", total=count, unit="volumes", workers=workers, show=show) as tracker:
                session.overall = tracker
                errors = self._run_side_by_side(tracker, min(len(workers) + 1, MOST_AT_ONCE))
        if len(errors) == count and all(isinstance(error, InputError) for error in errors):
            raise InputError(f"none of the {count} volumes could be run")
        if errors:
            note(f"{len(errors)} of {count} volumes failed; the same command runs only those again")
        if places.folder and not command.dry_run:
            print(command.out)
        return len(errors)

    def _run_side_by_side(self, tracker: Tracker, at_once: int) -> list[Exception]:
        sources, errors = self._places.sources, list[Exception]()
        with ThreadPoolExecutor(at_once) as threads:
            futures = {threads.submit(self.run, source, False): index for index, source in enumerate(sources)}
            try:
                for future in as_completed(futures):
                    try:
                        print(*future.result(), sep="\n", flush=True)
                    except (GpujobsError, OSError) as error:
                        errors.append(error)
                        source = sources[index := futures[future]]
                        note(f"error: {source}: {error}")
                        failure = error if isinstance(error, JobError) else JobError(str(error), index)
                        tracker.failure(failure, str(source))
                    tracker.advance()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                self._session.engine.dispatcher.close(kill=True)
                raise
        return errors


def _as_typed(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
