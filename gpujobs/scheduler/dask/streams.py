"""A stream of messages to each worker, over Dask's own connections and with their TLS.

    Stream ──┐                                   ┌── remote_worker
    Stream ──┴─ Switchboard ─── relay, in the ───┴── remote_worker
                                scheduler

A Dask task for each batch would cost the client and the scheduler several times as much. The streams pass
through the scheduler because a client can't always reach the workers.
"""

import asyncio
import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gpujobs.errors import InputError

RELAY, STREAM = "gpujobs-relay-1", "gpujobs-stream"
"""Handlers' names. Clients of several versions may share a scheduler, so a changed relay needs a new one."""
PIECE = 4 << 20
EVENTS = 0
"""The number of a message that answers no question, or that wants no answer."""
Piece = tuple[int, bytes, bool]
"""A message's number, some of its pickle, and whether that is the last of it."""


class StreamClosedError(ConnectionError):
    pass


def pieces(number: int, value: Any) -> Iterator[Piece]:
    """Dask's format has no room for 2 GB in one piece."""
    data = pickle.dumps(value, protocol=5)
    for start in range(0, len(data), PIECE):
        yield number, data[start : start + PIECE], start + PIECE >= len(data)


class Joiner:
    def __init__(self, on_message: Callable[[int, bytes], object]) -> None:
        self._on_message, self._parts = on_message, list[bytes]()

    def add(self, number: int, part: bytes, is_last: bool) -> None:
        self._parts.append(part)
        if is_last:
            data, self._parts = b"".join(self._parts), []
            self._on_message(number, data)


async def keep_writing(comm: Any, outbox: asyncio.Queue[Any]) -> None:
    """Whatever has gathered goes as one message, so the cost of each falls as the load grows."""
    try:
        with suppress(OSError):
            while True:
                items = [await outbox.get()]
                while not outbox.empty() and len(items) < 64:
                    items.append(outbox.get_nowait())
                await comm.write(items)
                del items
    finally:
        comm.abort()  # or both ends would wait for what was lost


def without_threads(comm: Any) -> Any:
    """Dask gives large messages to a thread pool, which refuses them while jobs finish at exit."""
    comm.allow_offload = False
    return comm


class Stream:
    """The client's end. It calls methods of a `remote_worker.Session`, in order."""

    def __init__(self, send: Callable[[Any], None], on_events: Callable[[bytes], None]) -> None:
        self._send, self._on_events = send, on_events
        self._numbers, self._joiner = itertools.count(EVENTS + 1), Joiner(self._on_message)
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self.opened, self.closed = asyncio.Event(), asyncio.Event()
        self.reason = "it was closed"

    def tell(self, method: str, *args: Any, number: int = EVENTS) -> None:
        for piece in () if self.closed.is_set() else pieces(number, (method, args)):
            self._send(piece)

    def ask(self, method: str, *args: Any) -> asyncio.Future[Any]:
        """The question leaves at once. If the stream closes first, the answer is None."""
        answer = asyncio.get_running_loop().create_future()
        if self.closed.is_set():
            answer.set_result(None)
        else:
            self._answers[number := next(self._numbers)] = answer
            self.tell(method, *args, number=number)
        return answer

    async def answer(self, method: str, *args: Any) -> Any:
        if (value := await self.ask(method, *args)) is None:
            raise StreamClosedError(self.reason)
        return value

    def close(self) -> None:
        """The worker's process ends with it."""
        if not self.closed.is_set():
            self._send(None)
            self.receive(self.reason)

    def receive(self, item: Piece | str | None) -> None:
        """The relay says None once it has reached the worker, and why if it no longer does."""
        if item is None:
            self.opened.set()
        elif isinstance(item, str):
            self.reason = item
            self.opened.set()
            self.closed.set()
            for number in list(self._answers):
                self._settle(number, None)
        elif not self.closed.is_set():
            self._joiner.add(*item)

    def _on_message(self, number: int, data: bytes) -> None:
        if number == EVENTS:
            self._on_events(data)
        else:
            self._settle(number, pickle.loads(data))

    def _settle(self, number: int, value: Any) -> None:
        if not (answer := self._answers.pop(number)).done():
            answer.set_result(value)


class Switchboard:
    """One connection to the scheduler for all streams. Once that breaks, every worker's process ends."""

    def __init__(self) -> None:
        self._outbox: asyncio.Queue[tuple[int, Piece | str | None]] = asyncio.Queue()
        self._streams: dict[int, Stream] = {}

    def open(self, rank: int, address: str, on_events: Callable[[bytes], None]) -> Stream:
        self._outbox.put_nowait((rank, address))
        self._streams[rank] = Stream(lambda item: self._outbox.put_nowait((rank, item)), on_events)
        return self._streams[rank]

    async def run(self, client: Any) -> None:
        """It ends only with an error."""
        from distributed.comm import connect

        try:
            await client.run_on_scheduler(_relay_installer())
        except OSError:
            raise
        except Exception as error:
            raise InputError(f"the Dask scheduler doesn't accept gpujobs' relay: {error!r}") from None
        comm = without_threads(await connect(client.scheduler.address, **client.connection_args))
        try:
            await comm.write({"op": RELAY, "reply": False})
            writing = asyncio.create_task(keep_writing(comm, self._outbox))
            try:
                while True:
                    for rank, item in await comm.read():
                        self._streams[rank].receive(item)
            finally:
                writing.cancel()
        finally:
            comm.abort()


def _relay_installer() -> Callable[[Any], None]:
    """Inner functions are pickled by value, so the scheduler needs no gpujobs."""

    def install(dask_scheduler: Any) -> None:
        from distributed.comm import connect

        async def relay(comm: Any) -> None:
            comm.allow_offload = False  # as in `without_threads`, for a scheduler in the client's process
            outbox: asyncio.Queue[Any] = asyncio.Queue()
            comms: dict[int, Any] = {}
            tasks: dict[int, asyncio.Task[None]] = {}

            async def from_worker(rank: int, address: str) -> None:
                try:
                    known = dask_scheduler.workers[address].address  # it dials nobody else
                    comms[rank] = await connect(known, **dask_scheduler.connection_args)
                    comms[rank].allow_offload = False
                    await comms[rank].write({"op": STREAM, "reply": False})
                    outbox.put_nowait((rank, None))
                    while True:
                        for piece in await comms[rank].read():
                            outbox.put_nowait((rank, piece))
                except Exception as error:
                    outbox.put_nowait((rank, repr(error)))
                finally:
                    if rank in comms:
                        comms.pop(rank).abort()

            async def to_client() -> None:
                with suppress(OSError):
                    while True:
                        first = await outbox.get()
                        await comm.write(
                            [first, *(outbox.get_nowait() for _ in range(min(63, outbox.qsize())))]
                        )

            tasks[-1] = asyncio.create_task(to_client())
            tasks[-1].add_done_callback(lambda _: comm.abort())
            try:
                with suppress(OSError):
                    while True:
                        for rank, item in await comm.read():
                            if isinstance(item, str):
                                tasks[rank] = asyncio.create_task(from_worker(rank, item))
                            elif item is None:
                                tasks.pop(rank).cancel()
                            elif rank in comms:
                                with suppress(OSError):
                                    await comms[rank].write([item])
            finally:
                comm.abort()
                for task in tasks.values():
                    task.cancel()

        dask_scheduler.handlers[RELAY] = relay

    return install
