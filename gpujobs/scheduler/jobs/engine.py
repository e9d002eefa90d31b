"""An engine runs units of work on warm workers: processes of this machine, or those of a Dask cluster."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from gpujobs.devices import DeviceList, Placement, free_count
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.reservations import reserved, words_to_reserve
from gpujobs.errors import InputError, check_function, whole_number
from gpujobs.scheduler.jobs.dispatcher import Dispatcher
from gpujobs.scheduler.jobs.job_queue import JobBatch
from gpujobs.scheduler.jobs.local_backend import LocalBackend
from gpujobs.scheduler.jobs.messages import Backend
from gpujobs.scheduler.jobs.submission import Done as Done
from gpujobs.scheduler.jobs.submission import JobOptions, SingleJob
from gpujobs.scheduler.large_arguments import SharedCopies
from gpujobs.scheduler.pickling import Packed, pack_job
from gpujobs.scheduler.seeding import seeded_setup
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.script_state import ScriptState, ScriptWatcher
from gpujobs.text import note

BATCH_SECONDS = 0.008
CLUSTER_BATCH_SECONDS = 0.2


class Engine:
    """Any thread may submit. Leaving a `with` block waits for the work, unless there is an exception."""

    def __init__(self, backend: Backend) -> None:
        self.local = backend.local
        """Whether the workers are on this host."""
        self.script = ScriptWatcher()
        self.dispatcher = Dispatcher(backend, BATCH_SECONDS if backend.local else CLUSTER_BATCH_SECONDS)
        self.shared = SharedCopies(backend.local)
        self._backend = backend
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.dispatcher.close(kill=error is not None)

    @property
    def workers(self) -> Sequence[Placement]:
        """The current workers. Those of a bad GPU are retired, and on a cluster they come and go."""
        return self.dispatcher.workers

    def require(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        """More of `open_engine`'s `paths`. If no worker sees them, that is an `InputError`."""
        self._backend.require(paths)

    @property
    def labels(self) -> list[str]:
        return [worker.label for worker in self.workers]

    @property
    def threads(self) -> int:
        """The fewest that a worker has."""
        return min((worker.threads for worker in self.workers), default=1)

    def submit_unit(
        self, f: Callable[..., Any], *args: Any, rank: int | None = None, light: bool = False
    ) -> Future[Done]:
        """Run `f(*args)` on whichever worker is free first. A failure is a `JobError` on the future.

        With a `rank` the job waits for that worker. It runs on any other if that one dies or leaves.
        """
        return self.submit(f, args, JobOptions(light=light), timed=True, rank=rank)

    def submit(
        self,
        f: Any,
        args: tuple[Any, ...],
        options: JobOptions,
        timed: bool = False,
        rank: int | None = None,
        script: ScriptState | None = None,
    ) -> Future[Any]:
        index, moment = next(self._numbers), object()
        try:
            packed, job = pack_job(f, self.shared, moment), pack_job(args, self.shared, moment)
        except Exception as error:
            refused: Future[Any] = Future()
            refused.set_exception(Failure.of(error, "it could not be pickled").error(index, ""))
            return refused
        single = SingleJob(packed, options, None if timed else script or self.script.now(), timed)
        self.dispatcher.add(JobBatch(single, [index], [job]), rank)
        return single.future


def open_engine(
    device_list: DeviceList,
    *,
    cluster: Any = None,
    threads: int | None = None,
    per_device: int = 1,
    gpus_per_job: int = 1,
    preload: Sequence[str] = (),
    paths: Sequence[str | os.PathLike[str]] = (),
    setup: Callable[..., Any] | None = None,
    seed: int | None = None,
    grace: float = 0.0,
    elastic: bool = False,
    most_workers: int | None = None,
) -> Engine:
    """An engine whose workers are starting.

    `preload` names the frameworks that they will use, and modules of ours. `paths` are what a cluster's
    workers must be able to see. An `elastic` engine takes and leaves `free` cards as it goes.
    """
    packed = None
    if setup is not None:
        check_function("setup", setup)
        setup = setup if seed is None else partial(seeded_setup, setup, seed)
        packed = pack_function("setup", setup, SharedCopies(cluster is None))
    if cluster is None:
        words, options = words_to_reserve(device_list), {"setup": packed, "preload": preload, "grace": grace}
        sizes = {"threads": threads, "per_device": per_device, "gpus_per_job": gpus_per_job}
        return Engine(_local_backend(words, elastic, most_workers, sizes, options))
    from gpujobs.scheduler.dask.backend import DaskBackend
    from gpujobs.scheduler.dask.remote_worker import RemoteOptions

    threads = None if threads is None else whole_number("threads", threads)
    counts = whole_number("per_device", per_device), whole_number("gpus_per_job", gpus_per_job)
    if device_list is not None:
        note("the device list is ignored on a cluster, where each Dask worker has its own device")
    return Engine(DaskBackend(cluster, RemoteOptions(preload, threads, *counts, grace), packed, paths))


def _local_backend(
    words: list[str] | None, elastic: bool, most: int | None, sizes: dict[str, Any], options: dict[str, Any]
) -> Backend:
    if elastic and free_count(words) == 0 and (gpus := visible_gpus()):
        from gpujobs.scheduler.jobs.free_backend import FreeBackend

        return FreeBackend(gpus, most, **sizes, **options)
    with ExitStack() as stack:
        placements = stack.enter_context(reserved(words, most_workers=most, **sizes))
        backend = LocalBackend(placements, **options)
        backend.on_close.push(stack.pop_all())
    return backend


def pack_function(name: str, function: Any, shared: SharedCopies) -> Packed:
    try:
        return pack_job(function, shared, object())
    except Exception as error:
        raise InputError(f"{name} can't be sent to the workers: {error}") from error
