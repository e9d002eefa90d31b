"""`gpujobs infer`: files in and files out, with runs kept under a log folder."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpujobs.devices import DeviceList
from gpujobs.errors import GpujobsError, InputError
from gpujobs.inference.request import Request, open_subject
from gpujobs.inference.session import Session
from gpujobs.inference.tiling import Points
from gpujobs.inference.volume_run import open_volume_run
from gpujobs.kernels.model import Model
from gpujobs.kernels.sources import resolve
from gpujobs.loaders.positions import read_table
from gpujobs.loaders.volumes import is_volume_file, split_name
from gpujobs.log.progress import note
from gpujobs.log.tracker import Tracker

MOST_AT_ONCE = 16
"""Volumes in progress. Small ones have too few blocks to keep every device busy alone."""


@dataclass(frozen=True)
class Command:
    model: Model
    request: Request
    out: str | None
    log_dir: Path
    devices: DeviceList = None
    cluster: Any = None
    show: bool = True
    dry_run: bool = False


def infer_files(names: Sequence[str], command: Command, say: Callable[[object], None] = print) -> int:
    """Run a command's volumes, `say` where each result is, and return how many failed."""
    sources = _volumes(names)
    several = len(sources) > 1 or sources != [Path(name) for name in names]
    runner = _Runner(command, sources, several)
    with Session(runner.recipe, command.devices, command.cluster, command.request.threads) as session:
        if not several:
            for line in runner.run(session, sources[0], command.show):
                say(line)
            return 0
        failed = _run_all(runner, session, sources, say)
    if runner.folder and not command.dry_run:
        say(command.out)
    return failed


class _Runner:
    def __init__(self, command: Command, sources: list[Path], several: bool) -> None:
        self.command, self._several, request = command, several, command.request
        self._identity = repr((command.model, replace(request, fresh=False, threads=None, batch_size=None)))
        self.recipe = resolve(command.model, fingerprint=not command.dry_run)
        self._inputs = {os.path.realpath(path) for path in sources}
        if isinstance(request.tiling, Points):
            self._inputs.add(os.path.realpath(request.tiling.positions))
            request = replace(
                request, tiling=replace(request.tiling, positions=read_table(request.tiling.positions))
            )
        self._request = request
        self.folder = self._folder(sources)

    def _folder(self, sources: list[Path]) -> Path | None:
        """The folder that results go into under their inputs' names, if `-o` is one."""
        if (out := self.command.out) is None:
            return None
        path = Path(out).expanduser().absolute()
        names_a_file = is_volume_file(path) or path.suffix.lower() in (".csv", ".tsv")
        if not self._several and not out.endswith("/") and (names_a_file or not path.is_dir()):
            return None
        if names_a_file or path.is_file():
            raise InputError(f"with several volumes -o is a folder, and {out} names a file")
        name, count = Counter(map(self._result_name, sources)).most_common(1)[0]
        if count > 1:
            raise InputError(
                f"{count} results would be called {name}; run those volumes into separate folders"
            )
        if not self.command.dry_run:
            path.mkdir(parents=True, exist_ok=True)
        return path

    def _result_name(self, source: Path) -> str:
        stem, suffix = split_name(source.absolute())
        if isinstance(self._request.tiling, Points) and suffix.lower() != ".npy":
            return f"{stem}.csv"
        return stem + (suffix if is_volume_file(f"a{suffix}") else ".zarr")

    def _places(self, source: Path) -> tuple[Path, Path]:
        """The result and the run directory. A result has one run, so two commands can't both write it."""
        name, given = self._result_name(source), self.command.out
        out = (
            None
            if given is None
            else self.folder / name
            if self.folder
            else Path(given).expanduser().absolute()
        )
        key = os.path.realpath(out) if out else f"{os.path.realpath(source)} {self._identity}"
        stem = re.sub(r"[^\w.-]", "_", split_name(out or name)[0])[:40]
        run_dir = (
            self.command.log_dir.absolute()
            / f"infer-{stem}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
        )
        if out and os.path.realpath(out) in self._inputs:
            raise InputError(f"writing {out} would overwrite an input: choose another name")
        return out or run_dir / f"result{split_name(name)[1]}", run_dir

    def run(self, session: Session, source: Path, show: bool) -> list[str]:
        """The lines for stdout."""
        subject = open_subject(source, self._request, self.recipe, among_many=self._several)
        out, run_dir = self._places(source)
        if self.command.dry_run:
            return self._rehearse(session, subject, out)
        with open_volume_run(session, subject, self._request, out, run_dir) as run:
            run.complete(show)
        return [_as_typed(path) for path in run.results.paths]

    def _rehearse(self, session: Session, subject: Any, out: Path) -> list[str]:
        # A folder that doesn't exist yet will be on its parent's disk.
        if self.command.out is None or self.folder:
            out = next(folder for folder in out.parents if folder.exists()) / f"planned{split_name(out)[1]}"
        with open_volume_run(session, subject, self._request, out, None) as run:
            projection = run.projection()
            lines = [f"{name.lower():<8} {text}" for name, text in run.facts().items()]
            try:
                projection.check()
            except InputError:
                print(*lines, sep="\n")
                raise
            return lines + projection.lines()


def _run_all(runner: _Runner, session: Session, sources: list[Path], say: Callable[[object], None]) -> int:
    command, errors = runner.command, []
    session.start([runner.folder if not command.dry_run else None, *(s for s in sources if s.exists())])
    session.load_network()  # a model that can't be loaded is one error, and not one for each volume
    workers = [worker.label for worker in session.engine.workers]
    tracker = Tracker(None, "infer", total=len(sources), unit="volumes", workers=workers, show=command.show)
    with tracker as session.overall, ThreadPoolExecutor(min(len(workers) + 1, MOST_AT_ONCE)) as threads:
        futures = {threads.submit(runner.run, session, source, False): source for source in sources}
        try:
            for future in as_completed(futures):
                try:
                    for line in future.result():
                        say(line)
                except (GpujobsError, OSError) as error:
                    errors.append(error)
                    note(f"error: {futures[future]}: {error}")
                tracker.advance()
        except BaseException:
            threads.shutdown(wait=False, cancel_futures=True)
            session.engine.dispatcher.close(kill=True)
            raise
    if len(errors) == len(sources) and all(isinstance(error, InputError) for error in errors):
        raise InputError(f"none of the {len(sources)} volumes could be run")
    if errors:
        note(f"{len(errors)} of {len(sources)} volumes failed; the same command runs only those again")
    return len(errors)


def _volumes(names: Sequence[str]) -> list[Path]:
    """A folder stands for the volumes in it."""
    sources = []
    for path in map(Path, names):
        inside = sorted(filter(is_volume_file, path.iterdir())) if _is_folder(path) else [path]
        if not inside:
            raise InputError(f"there is no volume in the folder {path}")
        sources += inside
    return list({os.path.realpath(path): path for path in sources}.values())


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not is_volume_file(path)


def _as_typed(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
