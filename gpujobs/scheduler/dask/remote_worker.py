"""Our side of a Dask worker: a worker process like any local one, fed by a stream.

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
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

from gpujobs.devices import Device, Placement, gpu_required
from gpujobs.devices.gpus import gpu_uuid, visible_gpus
from gpujobs.errors import DeviceError
from gpujobs.scheduler.dask import shared_paths
from gpujobs.scheduler.dask.host_copies import HeldCopies, memory_name
from gpujobs.scheduler.dask.remote_queue import RemoteQueue
from gpujobs.scheduler.dask.streams import (
    EVENTS,
    STREAM,
    Joiner,
    Piece,
    keep_writing,
    pieces,
    without_threads,
)
from gpujobs.scheduler.jobs.local_backend import LocalBackend
from gpujobs.scheduler.jobs.messages import Event, Left, RunJobs
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.shared_memory import Address
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.script_state import ScriptState, script_state
from gpujobs.scheduler.workers.startup import CallerState

BATCH_LIMIT = 0.5

_ended: dict[str, threading.Event] = {}
"""By the names of the sessions that have not."""


def _own_path() -> list[str]:
    """The entries of `sys.path` that aren't installed libraries, such as the script's folder."""
    installed = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return [entry for entry in map(os.path.abspath, sys.path) if not entry.startswith(installed)]


@dataclass(frozen=True)
class RemoteOptions:
    preload: Sequence[str]
    threads: int | None
    per_device: int
    gpus_per_job: int
    grace: float = 0.0
    needs_gpu: bool = field(default_factory=gpu_required)
    directory: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=_own_path)
    script: ScriptState = field(default_factory=script_state)


class Session:
    """One stream's worker. A thread of its own calls the methods that the client names, and `_serve`."""

    look, listing = staticmethod(shared_paths.look), staticmethod(shared_paths.listing)

    def __init__(
        self, dask_threads: int, send: Callable[[list[Piece]], object], hang_up: Callable[[], object]
    ) -> None:
        self._dask_threads, self._name = dask_threads, secrets.token_hex(8)
        self._send, self._hang_up = send, hang_up
        self._inbox: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._backend: LocalBackend | None = None
        self._events: list[Event] = []
        self._queue, self._copies = RemoteQueue(self._feed, self._events.append), HeldCopies()
        self.store, self.borrow, self.drop = self._copies.store, self._copies.borrow, self._copies.drop
        self.recall = self._queue.recall
        _ended[self._name] = threading.Event()
        threading.Thread(target=self._serve, name="gpujobs-session", daemon=True).start()

    def deliver(self, request: tuple[int, bytes] | None) -> None:
        """From the event loop. None ends the session."""
        self._inbox.put(request)
        if backend := self._backend:
            backend.wake()

    def place(self, rank: int, packed_options: bytes) -> tuple[Placement, str, str] | str:
        """Its placement, and the names of the session and of its host's memory; or what makes it unfit."""
        try:
            self._options = pickle.loads(packed_options)
            self._placement, gpu = _place(rank, self._options, self._dask_threads)
        except Exception as error:
            return str(error) if isinstance(error, DeviceError) else f"could not be set up: {error!r}"
        return replace(self._placement, gpu=gpu, host=socket.gethostname()), self._name, memory_name()

    def start(self, setup: Packed | None, keys: list[Address]) -> None:
        # The Dask worker's environment, with the client's directory and modules where it sees them.
        options, setup = self._options, self._copies.relocated(setup, keys)
        directory = options.directory if os.path.isdir(options.directory) else os.getcwd()
        path = [*options.path, *map(os.path.abspath, sys.path)]
        caller = CallerState(directory=directory, path=path, script=options.script)
        self._backend = LocalBackend(
            [self._placement], setup, options.preload, BATCH_LIMIT, caller, self._events.append, options.grace
        )

    def run(self, message: RunJobs, keys: list[list[Address]]) -> None:
        """`keys` name the copies that the function and each job use."""
        function, *jobs = map(self._copies.relocated, [message.function, *message.jobs], keys)
        self._queue.add(message._replace(function=function, jobs=jobs))

    def stop(self, serials: list[int]) -> None:
        if self._queue.stop(serials) and self._backend:
            self._backend.interrupt({self._placement.rank: serials})

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def _feed(self, message: RunJobs) -> None:
        assert self._backend
        self._backend.send(self._placement.rank, message)

    def _serve(self) -> None:
        with ExitStack() as stack:
            stack.callback(lambda: _ended.pop(self._name).set())
            stack.callback(self._hang_up)  # if this thread fails, the client must not wait for it
            stack.callback(self._copies.close)
            stack.callback(self.close)
            while self._step():
                if self._events:
                    self._send([*pieces(EVENTS, self._events)])
                    self._events.clear()

    def _step(self) -> bool:
        number, answer = EVENTS, None
        try:
            if self._backend and self._inbox.empty():
                for _, event in self._backend.poll():
                    self._queue.handle(event)
            elif request := self._inbox.get():
                number, data = request
                method, args = pickle.loads(data)
                answer = getattr(self, method)(*args)
            else:
                return False
        except Exception as error:
            self.close()
            self._queue.handle(Left(Failure.of(error, "its Dask worker could not serve it")))
        if number != EVENTS:
            self._send([*pieces(number, answer)])
        return True


def listen() -> None:
    """In a Dask task: have its worker accept streams."""
    from distributed import get_worker

    async def on_stream(comm: Any) -> None:
        await _serve_stream(without_threads(comm), worker.state.nthreads)

    worker = get_worker()
    worker.handlers[STREAM] = on_stream


async def _serve_stream(comm: Any, dask_threads: int) -> None:
    """The process lasts as long as the stream, so it also ends if the client is killed or cut off."""
    loop, outbox = asyncio.get_running_loop(), asyncio.Queue[Piece]()

    def on_loop(action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the Dask worker has ended
            loop.call_soon_threadsafe(action)

    def send(parts: list[Piece]) -> None:
        on_loop(lambda: [*map(outbox.put_nowait, parts)])

    session = Session(dask_threads, send, lambda: on_loop(comm.abort))
    writing = asyncio.create_task(keep_writing(comm, outbox))
    joiner = Joiner(lambda number, data: session.deliver((number, data)))
    try:
        with suppress(OSError):
            while True:
                for piece in await comm.read():
                    joiner.add(*piece)
    finally:
        session.deliver(None)
        writing.cancel()
        comm.abort()


def hold(name: str) -> None:
    """A Dask task that lasts as long as a session, or Dask would take the cluster for idle and close it."""
    from distributed import secede

    if ended := _ended.get(name):
        secede()  # which leaves its thread to other tasks
        ended.wait()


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
