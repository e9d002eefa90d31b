"""Our side of a Dask worker: a worker process like any local one, fed by Dask tasks.

Jobs don't run in Dask's own process. So they can be timed out and cancelled, a crash doesn't cost the
cluster a worker, and a job that holds the GIL doesn't silence the worker's heartbeat.
"""

import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from gpujobs.devices import Device, Placement, gpu_required
from gpujobs.devices.gpus import gpu_states, visible_gpus
from gpujobs.errors import DeviceError, whole_number
from gpujobs.scheduler.jobs.local_backend import LocalBackend
from gpujobs.scheduler.jobs.messages import Event, JobResults, Left, Ready, RunJobs
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.startup import CallerState

PATIENCE = 0.5
LEASE_INTERVAL = 0.25

_stations: dict[str, "_RemoteWorker"] = {}


@dataclass(frozen=True)
class RemoteOptions:
    """What a client asks of every station."""

    setup: Packed | None
    preload: tuple[str, ...]
    threads: int | None
    per_device: int
    gpus_per_job: int
    needs_gpu: bool
    directory: str
    path: list[str]
    """The client's own entries of `sys.path`, such as its script's folder."""

    @classmethod
    def checked(
        cls, setup: Packed | None, preload: Sequence[str], threads: Any, per_device: Any, gpus_per_job: Any
    ) -> Self:
        installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
        return cls(
            setup,
            tuple(preload),
            None if threads is None else whole_number("threads", threads),
            whole_number("per_device", per_device),
            whole_number("gpus_per_job", gpus_per_job),
            gpu_required(),
            os.getcwd(),
            [entry for entry in map(os.path.abspath, sys.path) if not entry.startswith(installed)],
        )

    def surroundings(self) -> CallerState:
        """The Dask worker's environment, with the client's directory and modules where it sees them."""
        directory = self.directory if os.path.isdir(self.directory) else os.getcwd()
        return CallerState(directory=directory, path=[*self.path, *map(os.path.abspath, sys.path)])


class _RemoteWorker:
    def __init__(self, placement: Placement, terms: RemoteOptions) -> None:
        self._crew = LocalBackend([placement], terms.setup, terms.preload, PATIENCE, terms.surroundings())
        self._rank = placement.rank
        self.shares_worker = terms.per_device > 1
        self._using = threading.Lock()
        self._closed = False

    def exchange(self, order: RunJobs | None) -> list[Event]:
        """Pass on an order, if any, and wait for news. There is none once the station is closed."""
        with self._using:
            if order and not self._closed:
                self._crew.send(self._rank, order)
            while not self._closed:
                if heard := self._crew.poll():
                    return [event for _, event in heard]
            return []

    def close(self) -> None:
        self._closed = True
        self._crew.wake()
        with self._using:
            self._crew.close()


def open_station(rank: int, packed_terms: bytes) -> bytes:
    """A Dask task whose result is the lease: the station lasts while the client holds that future."""
    from distributed import get_worker

    worker, terms = get_worker(), pickle.loads(packed_terms)
    try:
        placement, gpu = _place(rank, terms, worker.state.nthreads)
    except DeviceError as error:
        return pickle.dumps(str(error))
    name, lease = secrets.token_hex(8), worker.get_current_task()
    _stations[name] = _RemoteWorker(placement, terms)

    def held() -> bool:
        return lease in worker.state.tasks and worker.status.name not in ("closing", "closed", "failed")

    threading.Thread(target=_close_unless, args=(held, name), name="gpujobs-lease", daemon=True).start()
    return pickle.dumps((name, replace(placement, gpu=gpu, host=socket.gethostname())))


def _place(rank: int, terms: RemoteOptions, dask_threads: int) -> tuple[Placement, str]:
    """The placement, and its GPU's name across the cluster: under Slurm, every GPU is number 0."""
    threads = terms.threads or max(1, dask_threads // terms.per_device)
    visible = visible_gpus()
    if not visible and not terms.needs_gpu:
        return Placement(rank, Device(rank), "", threads), ""
    if len(visible) < terms.gpus_per_job:
        raise DeviceError(f"sees {len(visible)} GPUs, and needs {terms.gpus_per_job}")
    # dask-cuda shows each worker every GPU, with its own first.
    gpus = visible[: terms.gpus_per_job]
    device = Device(int(gpus[0]) if gpus[0].isdecimal() else 0, is_gpu=True)
    uuids = [state.uuid for state in gpu_states()[: len(gpus)]]
    return Placement(rank, device, ",".join(gpus), threads), ",".join(uuids)


def _close_unless(held: Callable[[], bool], name: str) -> None:
    # The scheduler drops a client's futures when it disconnects, so this also follows a SIGKILL.
    while name in _stations and held():
        time.sleep(LEASE_INTERVAL)
    close_stations([name])


def exchange(name: str, packed_order: bytes) -> tuple[bytes, bool] | None:
    """A Dask task: the station's next events, and whether more will follow. None if it is gone."""
    station = _stations.get(name)
    if station and station.shares_worker:
        from distributed import secede

        secede()  # or a worker with one thread would serve its stations in turn
    events = station.exchange(pickle.loads(packed_order)) if station else []
    return (pickle.dumps(events, protocol=5), not _is_at_rest(events[-1])) if events else None


def _is_at_rest(event: Event) -> bool:
    return isinstance(event, Ready | Left) or (
        isinstance(event, JobResults) and event.last and not event.spoiled
    )


def close_stations(names: Sequence[str]) -> None:
    for name in names:
        if station := _stations.get(name):
            station.close()
            _stations.pop(name, None)
