"""`task_parallel`: one function, many jobs, all the devices."""

import os
from collections.abc import Callable, Iterable, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from gpujobs.devices import Device, DeviceList, device_words, listed_gpus
from gpujobs.errors import JobError, check_function
from gpujobs.log.rundir import RunDir, open_run
from gpujobs.log.tracker import Tracker
from gpujobs.scheduler.jobs.engine import Engine, open_engine
from gpujobs.scheduler.jobs.file_use import Watched
from gpujobs.scheduler.jobs.job_reader import JobReader, check_jobs, collects_errors, is_fixed
from gpujobs.scheduler.jobs.random_draws import warn_of_draws
from gpujobs.scheduler.jobs.submission import JobOptions, Outcomes
from gpujobs.scheduler.workers.preload import frameworks_in
from gpujobs.scheduler.workers.signals import exit_on_sigterm
from gpujobs.text import counted, note


def task_parallel(
    f: Callable[..., Any],
    jobs: Iterable[Any],
    device_list: DeviceList = None,
    *,
    setup: Callable[[Device], Any] | None = None,
    timeout: float | None = None,
    retries: int = 0,
    on_error: Literal["raise", "collect"] = "raise",
    per_device: int = 1,
    threads: int | None = None,
    seed: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    cluster: Any = None,
    progress: bool | None = None,
) -> list[Any]:
    """Run `f` on each job, with one worker per entry of `device_list`, and return the results in order.

    A job that is a plain tuple or list is `f`'s positional arguments, a plain dict its keywords, and
    anything else its one argument. `f` also gets `device=` if it has that parameter, and `state=`, the
    result of `setup(device)` in its worker.

    `retries` counts reruns after an exception or after `timeout` seconds. A job whose worker died is
    rerun twice in any case, so a job may run more than once. The first failure raises `JobError`, unless
    `on_error="collect"` puts it in the job's place. With `seed`, each job's random streams follow from
    the seed and its index. With `run_dir`, results are kept there, and a repeated call does only the rest.
    """
    check_function("f", f)
    check_jobs(jobs)
    options, collect = JobOptions.checked(timeout, retries, seed), collects_errors(on_error)
    warn_of_draws(f, options.seed, setup, jobs)
    total = len(jobs) if isinstance(jobs, Sized) else None
    results = _Results()
    with exit_on_sigterm(), ExitStack() as stack:
        run = None if run_dir is None else stack.enter_context(open_run(run_dir, "jobs"))
        todo: Iterable[tuple[int, Any]] = enumerate(jobs)
        preload, label = frameworks_in(f, setup), _name(f)
        if run:
            device_list = device_words(device_list)
            gpus = listed_gpus(device_list) if cluster is None else []
            todo = results.reuse(stack, run, gpus, jobs, f, setup, options.seed)
            f, setup = Watched(f), Watched(setup) if callable(setup) else setup
        workers = {"cluster": cluster, "threads": threads, "per_device": per_device, "setup": setup}
        engine = stack.enter_context(
            open_engine(device_list, preload=preload, seed=options.seed, elastic=True, **workers)
        )
        reader = JobReader(engine, f, todo, options, is_fixed(jobs))
        with track(engine, run, label, total, len(results.values), progress) as results.tracker:
            results.gather(reader, collect)
    return [results.values[index] for index in range(len(results.values))]


def track(
    engine: Engine, run: RunDir | None, label: str, total: int | None, done: int, show: bool | None
) -> Tracker:
    """A tracker for jobs, which also records the engine's warnings."""
    workers = engine.labels
    tracker = Tracker(run, label, total=total, unit="jobs", workers=workers, done=done, show=show)
    engine.dispatcher.note = tracker.note
    return tracker


def track_outcomes(tracker: Tracker, outcomes: Outcomes, detail: str = "") -> None:
    for error in outcomes.errors:
        tracker.failure(error, detail)
    if outcomes.end:
        tracker.work(outcomes.worker, len(outcomes.indices), outcomes.start, outcomes.end)
    tracker.advance(len(outcomes.indices))


class _Results:
    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.tracker: Tracker | None = None
        self._save: Callable[[Outcomes], Outcomes] = lambda outcomes: outcomes
        self._failed: set[int] = set()
        self._reused = 0

    def reuse(
        self,
        stack: ExitStack,
        run: RunDir,
        gpus: list[str],
        jobs: Iterable[Any],
        f: Any,
        setup: Any,
        seed: int | None,
    ) -> Iterable[tuple[int, Any]]:
        """Take over what an earlier call finished, and return the other jobs, numbered."""
        from gpujobs.scheduler.jobs.job_inputs import NamedFiles
        from gpujobs.scheduler.jobs.result_store import ResultStore, open_result_file

        records = stack.enter_context(open_result_file(run, gpus))
        store = ResultStore(records, NamedFiles(run.path), f, setup, seed, is_fixed(jobs))
        stack.callback(store.close)
        self._save = store.save
        remaining = store.unfinished(jobs, self._take_stored)
        if not is_fixed(jobs):  # the count is known only at the end, which a failure may bring early
            stack.callback(self._note_reuse, run)
            return remaining
        todo = list(remaining)
        self._note_reuse(run)
        return todo

    def _note_reuse(self, run: RunDir) -> None:
        if self._reused:
            count = counted(self._reused, "finished jobs")
            note(f"reusing {count} from {run.path}; delete that folder to run them again")

    def _take_stored(self, index: int, value: Any) -> None:
        self.values[index] = value
        self._reused += 1
        if self.tracker:
            self.tracker.advance()

    def gather(self, reader: JobReader, collect: bool) -> None:
        try:
            reader.drain(self._take, collect=collect)
        except JobError as error:
            error.results = {index: self.values[index] for index in sorted(self.values.keys() - self._failed)}
            raise

    def _take(self, outcomes: Outcomes) -> None:
        outcomes = self._save(outcomes)
        self.values.update(zip(outcomes.indices, outcomes.values, strict=True))
        self._failed.update(error.index for error in outcomes.errors)
        if self.tracker:
            track_outcomes(self.tracker, outcomes)


def _name(f: Any) -> str:
    return _name(f.func) if isinstance(f, partial) else str(getattr(f, "__name__", type(f).__name__))
