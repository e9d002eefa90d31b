"""The workers of a Dask cluster as a dispatcher's backend.

    dispatcher ── send ──> a worker's coroutine ── stream ──> remote_worker ──> worker process
               <── poll ──  (on the client's event loop)  <── its events ──┘

The dispatcher decides who runs what, as it does on one machine. Polling the scheduler shows which Dask
workers have joined or died.
"""

import asyncio
import itertools
import os
import pickle
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError, InputError
from gpujobs.scheduler.dask.client import connect, remote_greeting, remote_hold
from gpujobs.scheduler.dask.host_copies import CopySender, copies_in
from gpujobs.scheduler.dask.remote_worker import RemoteOptions
from gpujobs.scheduler.dask.shared_paths import lies_in, problem_with
from gpujobs.scheduler.dask.streams import Stream, StreamClosedError, Switchboard
from gpujobs.scheduler.jobs.messages import Event, Joined, Left, Lost, RunJobs
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.shared_memory import Address
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import note

POLL_SECONDS = 0.5
START_SECONDS = 5.0
"""How long the start waits for workers that are busy with other tasks. They join when they answer."""
CLOSE_SECONDS = 15.0
LEAVE_SECONDS = 2.0
"""How much later than its stream closes the scheduler may drop a worker that has died."""
_SHARE = "use a file system that all workers share"


@dataclass(eq=False)
class _DaskWorker:
    address: str
    rank: int
    outbox: asyncio.Queue[RunJobs | Callable[[], object]] = field(default_factory=asyncio.Queue)
    """Batches, and what must not overtake one whose large arguments are still on their way."""
    task: asyncio.Task[None] = field(init=False)
    stream: Stream = field(init=False)
    memory: str = ""
    """The same for the workers that can share an argument."""
    placement: Placement | None = None
    unfit: str = ""
    expired: bool = False
    """Its process is gone, though a Dask worker may still, or again, answer at its address."""


class DaskBackend:
    """It begins once a worker is fit to run. If all that are there are unfit, that is an error."""

    local, capacity = False, 0

    def __init__(
        self,
        cluster: Any,
        options: RemoteOptions,
        setup: Packed | None,
        paths: Sequence[str | os.PathLike[str]],
    ) -> None:
        self._per_worker, self._options = options.per_device, pickle.dumps(options, protocol=5)
        self._setup, self._paths = setup, [*dict.fromkeys(map(os.path.abspath, paths))]
        self._directory: str | None = None if options.directory in self._paths else options.directory
        """None once there is nothing more to say of it."""
        self._workers: dict[int, _DaskWorker] = {}
        self._ranks, self._switchboard, self._copies = itertools.count(), Switchboard(), CopySender()
        self._events: SimpleQueue[tuple[int, list[Event] | bytes]] = SimpleQueue()
        self._begun, self._requiring = threading.Event(), threading.Lock()
        self._error: GpujobsError | None = None
        self.placements: list[Placement] = []
        self._stack = ExitStack()
        self._client = self._stack.enter_context(connect(cluster, options.gpus_per_job, self._fail))
        self._loop = self._client.loop.asyncio_loop
        for coroutine in (self._switchboard.run(self._client), self._run()):
            self._stack.callback(
                asyncio.run_coroutine_threadsafe(self._guarded(coroutine), self._loop).cancel
            )
        self._stack.callback(lambda: self._wait_for(self._close_processes()))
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
            self._loop.call_soon_threadsafe(worker.outbox.put_nowait, message)

    def recall(self, rank: int) -> None:
        if worker := self._workers.get(rank):
            self._loop.call_soon_threadsafe(worker.outbox.put_nowait, lambda: worker.stream.tell("recall"))

    def dismiss(self, rank: int) -> None:
        if worker := self._workers.get(rank):
            self._loop.call_soon_threadsafe(worker.task.cancel)

    def admits(self, rank: int) -> bool:
        return True

    def interrupt(self, batches: Mapping[int, list[int]]) -> None:
        if batches:
            self._wait_for(self._stop(batches))

    def require(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        with self._requiring:
            known = set(self._paths)
            if new := [
                path for path in dict.fromkeys(map(os.path.abspath, paths)) if not lies_in(path, known)
            ]:
                self._wait_for(self._require(new))
                self._check()

    def close(self) -> None:
        with suppress(RuntimeError):  # the client's loop has been closed
            self._stack.close()

    def poll(self, unserved: int = 0) -> list[tuple[int, Event]]:
        arrived = []
        with suppress(Empty):
            arrived.append(self._events.get(timeout=POLL_SECONDS))
        arrived += [self._events.get() for _ in range(self._events.qsize())]
        if not any(events for _, events in arrived):  # results that have come are worth keeping
            self._check()
        loaded = ((rank, pickle.loads(each) if isinstance(each, bytes) else each) for rank, each in arrived)
        return [(rank, event) for rank, events in loaded for event in events]

    def _fail(self, error: GpujobsError) -> None:
        self._error = self._error or error

    def _check(self) -> None:
        if self._client.status != "running":  # its loop may have stopped, and could then tell us nothing
            self._fail(GpujobsError("the connection to the Dask scheduler was lost"))
        if self._error:
            raise self._error

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Unless the scheduler is lost first, which ends every process too."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            while not wait([future], POLL_SECONDS).done:
                if self._error or self._client.status != "running":
                    return
            future.result()
        finally:
            future.cancel()

    # The rest runs on the client's event loop.

    async def _guarded(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except GpujobsError as error:
            self._fail(error)
        except Exception as error:
            self._fail(GpujobsError(f"the connection to the Dask scheduler was lost: {error!r}"))

    async def _run(self) -> None:
        try:
            while True:
                await self._await_workers()
                if not self._begun.is_set():
                    await self._begin()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            for worker in self._workers.values():
                worker.task.cancel()

    def _working(self) -> list[_DaskWorker]:
        return [each for each in self._workers.values() if each.placement and not each.task.done()]

    async def _close_processes(self) -> None:
        """Wait until no job runs any more. A process that this doesn't reach ends with its stream."""
        if answers := [worker.stream.ask("close") for worker in self._working()]:
            await asyncio.wait(answers, timeout=CLOSE_SECONDS)

    async def _stop(self, batches: Mapping[int, list[int]]) -> None:
        async def stop(worker: _DaskWorker) -> None:
            asked: asyncio.Future[Any] = self._loop.create_future()
            worker.outbox.put_nowait(
                lambda: asked.set_result(worker.stream.ask("stop", batches[worker.rank]))
            )
            await asyncio.wait([asked, worker.task], return_when=asyncio.FIRST_COMPLETED)
            if asked.done():
                await asked.result()

        if stops := [asyncio.create_task(stop(each)) for each in self._working() if each.rank in batches]:
            await asyncio.wait(stops, timeout=CLOSE_SECONDS)

    async def _require(self, paths: list[str]) -> None:
        problems: dict[_DaskWorker, str] = {}

        async def check(worker: _DaskWorker) -> None:
            problems[worker] = ""
            with suppress(StreamClosedError):
                problems[worker] = await problem_with(paths, worker.stream.answer)

        while unchecked := [worker for worker in self._working() if worker not in problems]:
            await asyncio.gather(*map(check, unchecked))
        unfit = {
            each: f"the Dask worker {each.address} {why}; {_SHARE}" for each, why in problems.items() if why
        }
        if unfit and len(unfit) == len(problems):
            raise InputError(next(iter(unfit.values())))
        self._paths += paths
        for each, reason in unfit.items():
            each.unfit = reason
            note(f"{reason}; it is left out")
            each.task.cancel()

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
        while (
            not all(each.placement or each.task.done() for each in workers) and self._loop.time() < deadline
        ):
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

    async def _serve(self, worker: _DaskWorker) -> None:
        with ExitStack() as stack:
            try:
                problem = await self._examine(worker, stack)
            except Exception as error:
                if isinstance(error, StreamClosedError) and await self._has_left(worker):
                    worker.expired = True
                    return
                problem = f"could not be set up: {error!r}"
            if not problem:
                await self._work(worker)
                return
        worker.unfit = f"the Dask worker {worker.address} {problem}"
        if self._begun.is_set():
            note(f"{worker.unfit}; it is left out")

    async def _has_left(self, worker: _DaskWorker) -> bool:
        deadline = self._loop.time() + LEAVE_SECONDS
        while (present := worker.address in await self._client.nthreads()) and self._loop.time() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        return not present

    async def _examine(self, worker: _DaskWorker, stack: ExitStack) -> str:
        """Open the worker's stream and give it its placement, or say why that can't be done."""
        stack.callback((greeting := self._submit(worker, remote_greeting())).release)
        if problem := await greeting:
            return str(problem)
        worker.stream = stream = self._switchboard.open(
            worker.rank, worker.address, lambda events: self._events.put((worker.rank, events))
        )
        stack.callback(stream.close)
        await stream.opened.wait()
        if isinstance(answer := await stream.answer("place", worker.rank, self._options), str):
            return answer
        placement, name, worker.memory = answer
        stack.callback(self._submit(worker, remote_hold(), name).release)
        greeting.release()
        directory, checked = self._directory, 0
        is_elsewhere = directory and await problem_with([directory], stream.answer)
        while paths := self._paths[checked:]:
            checked += len(paths)
            # A volume that is finished has taken its scratch folder along.
            paths = [*filter(os.path.exists, paths)] if self._begun.is_set() else paths
            if problem := await problem_with(paths, stream.answer):
                return f"{problem}; {_SHARE}"
        if is_elsewhere and self._directory:
            self._directory = None
            note(f"the Dask worker {worker.address} {is_elsewhere}; relative paths mean its own files")
        worker.placement = placement
        return ""

    async def _work(self, worker: _DaskWorker) -> None:
        assert worker.placement
        sending, failure = None, None
        try:
            while not self._begun.is_set():
                await asyncio.sleep(0.005)
            if worker.placement not in self.placements:
                self._events.put((worker.rank, [Joined(worker.placement)]))
            sending = asyncio.create_task(self._keep_sending(worker))
            sending.add_done_callback(lambda _: worker.stream.close())
            await worker.stream.closed.wait()
            if sending.done() and (error := sending.exception()):
                failure = Failure.of(error, "its jobs could not be sent")
            worker.expired = not failure
        finally:
            if sending:
                sending.cancel()
            if self._begun.is_set():
                worker.stream.close()  # no event may follow these
                lost = (
                    [] if worker.unfit else [Lost(None, Failure("its Dask worker died or left", lost=True))]
                )
                self._events.put((worker.rank, [*lost, Left(failure)]))

    async def _keep_sending(self, worker: _DaskWorker) -> None:
        worker.stream.tell("start", self._setup, *await self._share(worker, [self._setup]))
        while True:
            await self._send(worker, await worker.outbox.get())

    async def _send(self, worker: _DaskWorker, item: RunJobs | Callable[[], object]) -> None:
        if isinstance(item, RunJobs):
            worker.stream.tell("run", item, await self._share(worker, [item.function, *item.jobs]))
        else:
            item()

    async def _share(self, worker: _DaskWorker, values: list[Any]) -> list[list[Address]]:
        """Get their large arguments to the worker, and name those of each."""
        copies = [*map(copies_in, values)]
        await self._copies.share(itertools.chain(*copies), worker.stream, worker.memory)
        return [[copy.address for copy in each] for each in copies]


def _warn_of_devices(workers: list[_DaskWorker]) -> None:
    by_address = {worker.address: worker.placement.gpu for worker in workers if worker.placement}
    gpus = [gpu for gpu in by_address.values() if gpu]
    if without := len(by_address) - len(gpus):
        note(f"no GPU is visible to {without} of {len(by_address)} Dask workers; using their CPUs")
    if len(set(gpus)) < len(gpus):
        note("some Dask workers share a GPU; give each its own first in CUDA_VISIBLE_DEVICES")
