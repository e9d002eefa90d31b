"""The workers of a Dask cluster as a dispatcher's backend.

    dispatcher ── send ──> a worker's coroutine ── Dask task ──> remote_worker ──> worker process
               <── poll ──  (on the client's event loop)  <── its events ──┘

Each worker has one task in flight at most, pinned to its Dask worker. The dispatcher decides who runs what,
as it does on one machine. Polling the scheduler shows which Dask workers have joined or died.
"""

import asyncio
import itertools
import os
import pickle
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError, InputError
from gpujobs.scheduler.dask.client import connect, remote_call, remote_check
from gpujobs.scheduler.dask.remote_worker import RemoteOptions, close_all
from gpujobs.scheduler.jobs.messages import Event, Joined, Left, Lost, RunJobs
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import note

POLL_SECONDS = 0.5
START_SECONDS = 5.0
"""How long the start waits for workers that are busy with other tasks. They join when they answer."""
CLOSE_SECONDS = 15.0
_NO_MESSAGE = pickle.dumps(None)


@dataclass
class _DaskWorker:
    address: str
    rank: int
    outbox: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    task: asyncio.Task[None] = field(init=False)
    name: str = ""
    """What its Dask worker knows its process by."""
    placement: Placement | None = None
    unfit: str = ""
    expired: bool = False
    """Its process is gone, though a Dask worker may still, or again, answer at its address."""


class DaskBackend:
    """It begins once a worker is fit to run. If all that are there are unfit, that is an error."""

    local, capacity = False, 0

    def __init__(self, cluster: Any, options: RemoteOptions, paths: Sequence[str | os.PathLike[str]]) -> None:
        self._per_worker, self._options = options.per_device, pickle.dumps(options, protocol=5)
        self._paths = [os.path.abspath(path) for path in paths]
        self._workers: dict[int, _DaskWorker] = {}
        self._ranks, self._call = itertools.count(), remote_call()
        self._events: SimpleQueue[tuple[int, list[Event] | bytes]] = SimpleQueue()
        self._begun = threading.Event()
        self._error: GpujobsError | None = None
        self.placements: list[Placement] = []
        self._stack = ExitStack()
        self._client = self._stack.enter_context(connect(cluster, options.gpus_per_job, self._fail))
        self._loop = self._client.loop.asyncio_loop
        self._stack.callback(self._close_processes)
        self._stack.callback(asyncio.run_coroutine_threadsafe(self._run(), self._loop).cancel)
        try:
            while not self._begun.wait(POLL_SECONDS):
                self._check()
        except BaseException:
            self.close()
            raise

    def wake(self) -> None:
        self._events.put((0, []))

    def send(self, rank: int, message: RunJobs) -> None:
        if worker := self._workers.get(rank):
            self._loop.call_soon_threadsafe(worker.outbox.put_nowait, pickle.dumps(message, protocol=5))

    def dismiss(self, rank: int) -> None:
        if worker := self._workers.get(rank):
            self._loop.call_soon_threadsafe(worker.task.cancel)

    def admits(self, rank: int) -> bool:
        return True

    def interrupt(self, rank: int) -> None:
        """Its process ends with its lease, and the Dask worker then joins again under another rank."""
        if worker := self._workers.get(rank):
            worker.expired = True
            self.dismiss(rank)

    def close(self) -> None:
        with suppress(RuntimeError):  # the client's loop has been closed
            self._stack.close()

    def poll(self, unserved: int = 0) -> list[tuple[int, Event]]:
        try:
            rank, events = self._events.get(timeout=POLL_SECONDS)
        except Empty:
            rank, events = 0, []
        self._check()
        return [(rank, event) for event in (pickle.loads(events) if isinstance(events, bytes) else events)]

    def _fail(self, error: GpujobsError) -> None:
        self._error = error

    def _check(self) -> None:
        if self._error:
            raise self._error
        if self._client.status != "running":  # its loop may have stopped, and could then tell us nothing
            raise GpujobsError("the connection to the Dask scheduler was lost")

    def _close_processes(self) -> None:
        """Wait until no job runs any more. A process that this doesn't reach ends with its lease."""
        addresses = {each.name: each.address for each in list(self._workers.values()) if each.name}
        if addresses and self._client.status == "running":
            run = partial(self._client.run, on_error="ignore", callback_timeout=CLOSE_SECONDS)
            with suppress(Exception):
                run(close_all, list(addresses), workers=list(set(addresses.values())))

    # The rest runs on the client's event loop.

    async def _run(self) -> None:
        try:
            while True:
                await self._await_workers()
                if not self._begun.is_set():
                    await self._begin()
                await asyncio.sleep(POLL_SECONDS)
        except GpujobsError as error:
            self._error = error
        except Exception as error:
            self._error = GpujobsError(f"the connection to the Dask scheduler was lost: {error!r}")
        finally:
            for worker in self._workers.values():
                worker.task.cancel()

    async def _await_workers(self) -> None:
        if await self._update_workers():
            return
        note("the Dask cluster has no workers; waiting for one")
        demand = self._submit(None, int)  # an adaptive cluster grows only for a task that waits
        try:
            while not await self._update_workers():
                await asyncio.sleep(POLL_SECONDS)
        finally:
            demand.release()

    async def _update_workers(self) -> bool:
        """Add the workers that are new, drop those that are gone, and say whether any is there."""
        present = await self._client.nthreads()
        for worker in list(self._workers.values()):
            if worker.expired or worker.address not in present:
                del self._workers[worker.rank]
                worker.task.cancel()
        taken = Counter(worker.address for worker in self._workers.values())
        for address in present:
            for rank in itertools.islice(self._ranks, self._per_worker - taken[address]):
                worker = _DaskWorker(address, rank)
                worker.task = asyncio.create_task(self._serve(worker))
                self._workers[rank] = worker
        return bool(present)

    async def _begin(self) -> None:
        workers, deadline = list(self._workers.values()), self._loop.time() + START_SECONDS
        while not all(each.placement or each.unfit for each in workers) and self._loop.time() < deadline:
            await asyncio.sleep(0.005)
        unfit = list({worker.address: worker.unfit for worker in workers if worker.unfit}.values())
        if all(worker.unfit for worker in workers):
            others = f" (no other of the {len(unfit)} workers is fit either)" if unfit[1:] else ""
            raise InputError(f"{unfit[0]}{others}")
        if fit := [worker for worker in workers if worker.placement and not worker.expired]:
            for reason in unfit:
                note(f"{reason}; it is left out")
            _warn_of_devices(fit)
            self.placements = [worker.placement for worker in fit if worker.placement]
            self._begun.set()

    def _submit(self, worker: _DaskWorker | None, function: Callable[..., Any], *args: Any) -> Any:
        pinned = worker and [worker.address]
        return self._client.submit(function, *args, key=f"gpujobs-{secrets.token_hex(16)}", workers=pinned)

    async def _ask(self, worker: _DaskWorker, function: Callable[..., Any], *args: Any) -> Any:
        future = self._submit(worker, function, *args)
        try:
            return await future
        finally:
            future.release()

    async def _serve(self, worker: _DaskWorker) -> None:
        with ExitStack() as leases:
            try:
                problem = await self._start_process(worker, leases)
            except Exception as error:
                problem = f"could not be set up: {error!r}"
            if not problem:
                await self._work(worker)
                return
        worker.unfit = f"the Dask worker {worker.address} {problem}"
        if self._begun.is_set():
            note(f"{worker.unfit}; it is left out")

    async def _start_process(self, worker: _DaskWorker, leases: ExitStack) -> str:
        """Start the worker's process, or say why that can't be done."""
        if problem := await self._ask(worker, remote_check(), self._paths):
            return str(problem)
        lease = self._submit(worker, self._call, "start", worker.rank, self._options)
        leases.callback(lease.release)
        answer = pickle.loads(await lease)
        if isinstance(answer, str):
            return answer
        worker.name, worker.placement = answer
        return ""

    async def _work(self, worker: _DaskWorker) -> None:
        from distributed import KilledWorker

        assert worker.placement
        message, failure = _NO_MESSAGE, None
        try:
            while not self._begun.is_set():
                await asyncio.sleep(0.005)
            if worker.placement not in self.placements:
                self._events.put((worker.rank, [Joined(worker.placement)]))
            while answer := await self._ask(worker, self._call, "exchange", worker.name, message):
                events, more = answer
                self._events.put((worker.rank, events))
                message = _NO_MESSAGE if more else await worker.outbox.get()
            worker.expired = True
        except KilledWorker:
            worker.expired = True
        except Exception as error:
            failure = Failure.of(error, "Dask could not run its task")
        finally:
            if self._begun.is_set():
                lost = Lost(None, Failure("its Dask worker died or left", lost=True))
                self._events.put((worker.rank, [lost, Left(failure)]))


def _warn_of_devices(workers: list[_DaskWorker]) -> None:
    by_address = {worker.address: worker.placement.gpu for worker in workers if worker.placement}
    gpus = [gpu for gpu in by_address.values() if gpu]
    if without := len(by_address) - len(gpus):
        note(f"no GPU is visible to {without} of {len(by_address)} Dask workers; using their CPUs")
    if len(set(gpus)) < len(gpus):
        note("some Dask workers share a GPU; give each its own first in CUDA_VISIBLE_DEVICES")
