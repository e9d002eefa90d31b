"""The workers of a Dask cluster as a crew.

    dispatcher ── send ──> a seat's coroutine ── Dask task ──> station ──> worker process
               <── poll ──  (on the client's event loop)  <── its events ──┘

Each seat has one task in flight at most, pinned to its Dask worker. The dispatcher decides who runs what,
as it does on one machine. A roll call notices the workers that have joined or died.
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
from queue import Empty, SimpleQueue
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError, InputError
from gpujobs.scheduler.dask.client import connect, inspector, station_caller, station_closer
from gpujobs.scheduler.dask.remote_worker import RemoteOptions
from gpujobs.scheduler.jobs.messages import Event, Joined, Left, Lost, RunJobs
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.text import note

ROLL_CALL = 0.5
STRAGGLERS = 5.0
"""How long the start waits for workers that are busy with other tasks. They join when they answer."""
CLOSE_SECONDS = 15.0
_NO_ORDER = pickle.dumps(None)


@dataclass
class _DaskWorker:
    address: str
    rank: int
    orders: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    task: asyncio.Task[None] | None = None
    station: str = ""
    placement: Placement | None = None
    unfit: str = ""
    expired: bool = False
    """Its station is gone, though a worker may still, or again, answer at its address."""


class DaskBackend:
    """It begins once a worker is fit to run. If all that are there are unfit, that is an error."""

    local = False

    def __init__(self, cluster: Any, terms: RemoteOptions, paths: Sequence[str | os.PathLike[str]]) -> None:
        self._per_worker, self._terms = terms.per_device, pickle.dumps(terms, protocol=5)
        self._paths = [os.path.abspath(path) for path in paths]
        self._seats: dict[int, _DaskWorker] = {}
        self._ranks = itertools.count()
        self._call = station_caller()
        self._news: SimpleQueue[tuple[int, Event | bytes] | None] = SimpleQueue()
        self._begun = threading.Event()
        self._error: GpujobsError | None = None
        self.placements: list[Placement] = []
        self._stack = ExitStack()
        self._client = self._stack.enter_context(connect(cluster))
        self._loop = self._client.loop.asyncio_loop
        self._stack.callback(self._close_stations)
        self._stack.callback(asyncio.run_coroutine_threadsafe(self._run(), self._loop).cancel)
        try:
            while not self._begun.wait(ROLL_CALL):
                self._check()
        except BaseException:
            self.close()
            raise

    def wake(self) -> None:
        self._news.put(None)

    def send(self, rank: int, order: RunJobs) -> None:
        if seat := self._seats.get(rank):
            self._loop.call_soon_threadsafe(seat.orders.put_nowait, pickle.dumps(order, protocol=5))

    def dismiss(self, rank: int) -> None:
        if (seat := self._seats.get(rank)) and seat.task:
            self._loop.call_soon_threadsafe(seat.task.cancel)

    def close(self) -> None:
        with suppress(RuntimeError):  # the client's loop has been closed
            self._stack.close()

    def poll(self) -> list[tuple[int, Event]]:
        try:
            news = self._news.get(timeout=ROLL_CALL)
        except Empty:
            news = None
        self._check()
        if news is None:
            return []
        rank, event = news
        return [(rank, each) for each in pickle.loads(event)] if isinstance(event, bytes) else [(rank, event)]

    def _check(self) -> None:
        if self._error:
            raise self._error
        if self._client.status != "running":  # its loop may have stopped, and could then tell us nothing
            raise GpujobsError("the connection to the Dask scheduler was lost")

    def _close_stations(self) -> None:
        """Wait until no job runs any more. A station that this doesn't reach ends with its lease."""
        seats = [seat for seat in list(self._seats.values()) if seat.station]
        if seats and self._client.status == "running":
            names, workers = [seat.station for seat in seats], list({seat.address for seat in seats})
            with suppress(Exception):
                self._client.run(
                    station_closer(),
                    names,
                    workers=workers,
                    on_error="ignore",
                    callback_timeout=CLOSE_SECONDS,
                )

    # The rest runs on the client's event loop.

    async def _run(self) -> None:
        try:
            while True:
                await self._await_workers()
                if not self._begun.is_set():
                    await self._begin()
                await asyncio.sleep(ROLL_CALL)
        except GpujobsError as error:
            self._error = error
        except Exception as error:
            self._error = GpujobsError(f"the connection to the Dask scheduler was lost: {error!r}")
        finally:
            for seat in self._seats.values():
                if seat.task:
                    seat.task.cancel()

    async def _await_workers(self) -> None:
        if await self._call_roll():
            return
        note("the Dask cluster has no workers; waiting for one")
        demand = self._submit(None, int)  # an adaptive cluster grows only for a task that waits
        try:
            while not await self._call_roll():
                await asyncio.sleep(ROLL_CALL)
        finally:
            demand.release()

    async def _call_roll(self) -> bool:
        """Seat the workers that are new, give up those that are gone, and say whether any is there."""
        present = await self._client.nthreads()
        for seat in list(self._seats.values()):
            if seat.expired or seat.address not in present:
                del self._seats[seat.rank]
                if seat.task:
                    seat.task.cancel()
        taken = Counter(seat.address for seat in self._seats.values())
        for address in present:
            for rank in itertools.islice(self._ranks, self._per_worker - taken[address]):
                seat = self._seats[rank] = _DaskWorker(address, rank)
                seat.task = asyncio.create_task(self._serve(seat))
        return bool(present)

    async def _begin(self) -> None:
        seats, deadline = list(self._seats.values()), self._loop.time() + STRAGGLERS
        while not all(seat.placement or seat.unfit for seat in seats) and self._loop.time() < deadline:
            await asyncio.sleep(0.005)
        unfit = list({seat.address: seat.unfit for seat in seats if seat.unfit}.values())
        if all(seat.unfit for seat in seats):
            others = f" (no other of the {len(unfit)} workers is fit either)" if unfit[1:] else ""
            raise InputError(f"{unfit[0]}{others}")
        if fit := [seat for seat in seats if seat.placement and not seat.expired]:
            for line in [*(f"{reason}; it is left out" for reason in unfit), *_remarks(fit)]:
                note(line)
            self.placements = [seat.placement for seat in fit if seat.placement]
            self._begun.set()

    def _submit(self, seat: _DaskWorker | None, function: Callable[..., Any], *args: Any) -> Any:
        workers = seat and [seat.address]
        return self._client.submit(function, *args, key=f"gpujobs-{secrets.token_hex(16)}", workers=workers)

    async def _ask(self, seat: _DaskWorker, function: Callable[..., Any], *args: Any) -> Any:
        future = self._submit(seat, function, *args)
        try:
            return await future
        finally:
            future.release()

    async def _serve(self, seat: _DaskWorker) -> None:
        with ExitStack() as leases:
            try:
                problem = await self._admit(seat, leases)
            except Exception as error:
                problem = f"could not be set up: {error!r}"
            if not problem:
                await self._work(seat)
                return
        seat.unfit = f"the Dask worker {seat.address} {problem}"
        if self._begun.is_set():
            note(f"{seat.unfit}; it is left out")

    async def _admit(self, seat: _DaskWorker, leases: ExitStack) -> str:
        """Open the seat's station, or say why not."""
        if problem := await self._ask(seat, inspector(), self._paths):
            return str(problem)
        lease = self._submit(seat, self._call, "open_station", seat.rank, self._terms)
        leases.callback(lease.release)
        answer = pickle.loads(await lease)
        if isinstance(answer, str):
            return answer
        seat.station, seat.placement = answer
        return ""

    async def _work(self, seat: _DaskWorker) -> None:
        from distributed import KilledWorker

        assert seat.placement
        order, failure = _NO_ORDER, None
        try:
            while not self._begun.is_set():
                await asyncio.sleep(0.005)
            if seat.placement not in self.placements:
                self._news.put((seat.rank, Joined(seat.placement)))
            while answer := await self._ask(seat, self._call, "exchange", seat.station, order):
                events, more = answer
                self._news.put((seat.rank, events))
                order = _NO_ORDER if more else await seat.orders.get()
            seat.expired = True
        except KilledWorker:
            seat.expired = True
        except Exception as error:
            failure = Failure.of(error, "Dask could not run its task")
        finally:
            if self._begun.is_set():
                self._news.put((seat.rank, Lost(None, Failure("its Dask worker died or left", lost=True))))
                self._news.put((seat.rank, Left(failure)))


def _remarks(seats: list[_DaskWorker]) -> list[str]:
    """What the user should know of the devices that the workers turned out to have."""
    by_address = {seat.address: seat.placement.gpu for seat in seats if seat.placement}
    gpus = [gpu for gpu in by_address.values() if gpu]
    remarks = []
    if without := len(by_address) - len(gpus):
        remarks.append(f"no GPU is visible to {without} of {len(by_address)} Dask workers; using their CPUs")
    if len(set(gpus)) < len(gpus):
        remarks.append("some Dask workers share a GPU; give each its own first in CUDA_VISIBLE_DEVICES")
    return remarks
