"""`DevicePool`: an executor with one warm worker for each entry of a device list."""

import atexit
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Literal, TypeVar

from gpujobs.devices import Device, DeviceList
from gpujobs.errors import InputError, check_function, whole_number
from gpujobs.scheduler.jobs.dispatcher import Dispatcher
from gpujobs.scheduler.jobs.engine import open_engine
from gpujobs.scheduler.jobs.job_reader import JobReader, check_jobs, collects_errors, is_fixed
from gpujobs.scheduler.jobs.random_draws import warn_of_draws
from gpujobs.scheduler.jobs.submission import JobOptions, SingleJob
from gpujobs.scheduler.workers.preload import frameworks_in

T = TypeVar("T")

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class DevicePool(Executor):
    """A `concurrent.futures.Executor` whose workers each have a device. The options are `task_parallel`'s.

    A failed job's future holds a `JobError`. Leaving a `with` block by an exception stops the running
    jobs rather than waiting for them. `max_workers` takes only the first so many workers of the device list.
    """

    def __init__(
        self,
        device_list: DeviceList = None,
        *,
        setup: Callable[[Device], Any] | None = None,
        timeout: float | None = None,
        retries: int = 0,
        per_device: int = 1,
        threads: int | None = None,
        seed: int | None = None,
        cluster: Any = None,
        max_workers: int | None = None,
    ) -> None:
        if max_workers is not None and cluster is not None:
            raise InputError("max_workers can't limit a cluster, where each Dask worker takes jobs")
        self._options = JobOptions.checked(timeout, retries, seed)
        self._engine = open_engine(
            device_list,
            cluster=cluster,
            threads=threads,
            per_device=per_device,
            setup=setup,
            seed=self._options.seed,
            preload=frameworks_in(setup),
            elastic=True,
            most_workers=None if max_workers is None else whole_number("max_workers", max_workers),
        )
        self._dispatcher = self._engine.dispatcher
        self._setup = setup
        self._checked: set[object] = set()
        _dispatchers.add(self._dispatcher)
        weakref.finalize(self, self._dispatcher.close, wait=False).atexit = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Run `fn(*args, **kwargs)` with the arguments as they are now."""
        self._check("fn", fn)
        return self._engine.submit(partial(fn, **kwargs) if kwargs else fn, args, self._options)

    def imap(
        self, f: Callable[..., Any], jobs: Iterable[Any], *, on_error: Literal["raise", "collect"] = "raise"
    ) -> Iterator[Any]:
        """The results of `f` in job order, reading at most 20,000 jobs ahead of the one asked for."""
        self._check("f", f, jobs)
        check_jobs(jobs)
        reader = JobReader(self._engine, f, enumerate(jobs), self._options, is_fixed(jobs))
        return self._while_alive(reader.in_order(collects_errors(on_error)))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """As any executor's, but tiny jobs are batched by themselves, so `chunksize` is ignored."""
        self._check("fn", fn)
        jobs = enumerate(zip(*iterables, strict=False))
        reader = JobReader(self._engine, fn, jobs, self._options, all(map(is_fixed, iterables)))
        reader.deadline = None if timeout is None else time.monotonic() + timeout
        reader.read_all()
        return self._while_alive(reader.in_order(collect=False))

    @property
    def max_workers(self) -> int:
        """How many jobs can run at a time."""
        return self._dispatcher.capacity or len(self._dispatcher.workers)

    def stop(self, futures: Future[Any] | Iterable[Future[Any]] | None = None) -> None:
        """End these jobs, or all, even if they are running. Their results raise `CancelledError`.

        A running job's worker is killed with all that it started, and replaced. The pool stays open.
        """
        chosen = None if futures is None else {futures} if isinstance(futures, Future) else set(futures)
        self._dispatcher.stop(
            lambda each: chosen is None or (isinstance(each, SingleJob) and each.future in chosen)
        )

    def _check(self, name: str, f: Any, jobs: Any = None) -> None:
        check_function(name, f)
        if (code := getattr(getattr(f, "func", f), "__code__", None)) not in self._checked:
            self._checked.add(code)
            warn_of_draws(f, self._options.seed, self._setup, jobs)

    def _while_alive(self, results: Iterator[Any]) -> Iterator[Any]:
        yield from results  # this frame holds the pool, which the caller may have let go of

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._dispatcher.withdraw()
        self._dispatcher.close(wait=wait)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._dispatcher.close(kill=error is not None)


@atexit.register
def _finish_at_exit() -> None:
    # As with the standard executors, jobs that were submitted still run when the program reaches its end.
    for dispatcher in list(_dispatchers):
        dispatcher.close(kill=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
