"""Our side of a Dask worker: a worker process like any local one, fed by Dask tasks.

Jobs don't run in Dask's own process. So they can be timed out and cancelled, a crash doesn't cost the
cluster a worker, and a job that holds the GIL doesn't silence the worker's heartbeat.
"""

import asyncio
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpujobs.devices import Device, Placement, gpu_required
from gpujobs.devices.gpus import gpu_uuid, visible_gpus
from gpujobs.errors import DeviceError
from gpujobs.scheduler.jobs.local_backend import LocalBackend
from gpujobs.scheduler.jobs.messages import Event, JobResults, Left, Ready, RunJobs
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.script_state import ScriptState, script_state
from gpujobs.scheduler.workers.startup import CallerState

BATCH_LIMIT = 0.5
LEASE_INTERVAL = 0.25
_ENDING = ("closing", "closed", "failed")

_remotes: dict[str, "_RemoteWorker"] = {}


def _own_path() -> list[str]:
    """The entries of `sys.path` that aren't installed libraries, such as the script's folder."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return [entry for entry in map(os.path.abspath, sys.path) if not entry.startswith(installed)]


@dataclass(frozen=True)
class RemoteOptions:
    setup: Packed | None
    preload: Sequence[str]
    threads: int | None
    per_device: int
    gpus_per_job: int
    grace: float = 0.0
    needs_gpu: bool = field(default_factory=gpu_required)
    directory: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=_own_path)
    script: ScriptState = field(default_factory=script_state)


class _RemoteWorker:
    def __init__(self, placement: Placement, options: RemoteOptions) -> None:
        # The Dask worker's environment, with the client's directory and modules where it sees them.
        directory = options.directory if os.path.isdir(options.directory) else os.getcwd()
        path = [*options.path, *map(os.path.abspath, sys.path)]
        caller = CallerState(directory=directory, path=path, script=options.script)
        self._events: list[Event] = []
        self._backend = LocalBackend(
            [placement],
            options.setup,
            options.preload,
            BATCH_LIMIT,
            caller,
            self._events.append,
            options.grace,
        )
        self._rank = placement.rank
        self.shares_worker = options.per_device > 1
        self._using = threading.Lock()
        self._closed = False

    def exchange(self, message: RunJobs | None) -> list[Event]:
        """Pass on a message, if any, and wait for events. There are none once this is closed."""
        with self._using:
            if message and not self._closed:
                self._backend.send(self._rank, message)
            while not self._closed:
                self._events.extend([event for _, event in self._backend.poll()])  # after any log records
                if events := self._events[:]:
                    self._events.clear()
                    return events
            return []

    def close(self) -> None:
        self._closed = True
        self._backend.wake()
        with self._using:
            self._backend.close()


def start(rank: int, packed_options: bytes) -> bytes:
    """A Dask task whose result is the lease: the process lasts while the client holds that future."""
    from distributed import get_worker

    worker, options = get_worker(), pickle.loads(packed_options)
    try:
        placement, gpu = _place(rank, options, worker.state.nthreads)
    except DeviceError as error:
        return pickle.dumps(str(error))
    name, lease = secrets.token_hex(8), worker.get_current_task()
    _remotes[name] = _RemoteWorker(placement, options)

    def close_with_lease() -> None:
        # The scheduler drops a client's futures when it disconnects, so this also follows a SIGKILL.
        while name in _remotes and lease in worker.state.tasks and worker.status.name not in _ENDING:
            time.sleep(LEASE_INTERVAL)
        _close(name)

    threading.Thread(target=close_with_lease, name="gpujobs-lease", daemon=True).start()
    return pickle.dumps((name, replace(placement, gpu=gpu, host=socket.gethostname())))


def _place(rank: int, options: RemoteOptions, dask_threads: int) -> tuple[Placement, str]:
    """The placement, and its GPU's name across the cluster: under Slurm, every GPU is number 0."""
    threads = options.threads or max(1, dask_threads // options.per_device)
    visible = visible_gpus()
    if not visible and not options.needs_gpu:
        return Placement(rank, Device(rank), "", threads), ""
    if len(visible) < options.gpus_per_job:
        raise DeviceError(f"sees {len(visible)} GPUs, and needs {options.gpus_per_job}")
    # dask-cuda shows each worker every GPU, with its own first.
    gpus = visible[: options.gpus_per_job]
    device = Device(int(gpus[0]) if gpus[0].isdecimal() else 0, is_gpu=True)
    return Placement(rank, device, ",".join(gpus), threads), ",".join(map(gpu_uuid, gpus))


def exchange(name: str, packed_message: bytes) -> tuple[bytes, bool] | None:
    """A Dask task: the worker's next events, and whether more will follow. None if it is gone."""
    remote = _remotes.get(name)
    if remote and remote.shares_worker:
        from distributed import secede

        secede()  # or a worker with one thread would serve its processes in turn
    events = remote.exchange(pickle.loads(packed_message)) if remote else []
    if not events:
        return None
    finished = isinstance(event := events[-1], JobResults) and event.last and not event.restarting
    return pickle.dumps(events, protocol=5), not (finished or isinstance(event, Ready | Left))


async def close_all(names: Sequence[str]) -> None:
    """For `Client.run`, which needs no free thread on the worker."""
    for name in names:
        await asyncio.to_thread(_close, name)


def _close(name: str) -> None:
    if remote := _remotes.get(name):
        remote.close()
        _remotes.pop(name, None)
