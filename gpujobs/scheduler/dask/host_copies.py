"""Large arguments on a cluster: each crosses the network once for a host, whose workers share its memory.

A copy is known by its address in the caller. Every Dask worker that uses it holds its own descriptor of the
host's copy, so that it outlasts the worker that received it.
"""

import asyncio
import os
import pickle
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from gpujobs.log.files import boot_id
from gpujobs.scheduler.dask.streams import PIECE, Stream
from gpujobs.scheduler.large_arguments import SharedCopy, load_relocated
from gpujobs.scheduler.pickling import Call, Packed
from gpujobs.scheduler.shared_memory import Address, is_held, write_all

PIECES_ON_THE_WAY = 4
"""Dask's connections take whatever they are given, and would hold a whole model for each host."""
_Holders = dict[Stream, asyncio.Future[Address | None]]


class CopySender:
    """The caller's side, on the client's event loop."""

    def __init__(self) -> None:
        self._holders: dict[Address, dict[str, _Holders]] = {}
        """By copy and host: the workers that have it or are getting it, and where it then lies."""

    async def share(self, copies: Iterable[SharedCopy], stream: Stream, host: str) -> None:
        """The worker has them before whatever it is sent next."""
        for copy in copies:
            if copy.address not in self._holders:
                self._holders[copy.address] = {}
                loop = asyncio.get_running_loop()
                weakref.finalize(copy, self._forget_soon, loop, copy.address).atexit = False
            holders = self._holders[copy.address].setdefault(host, {})
            if stream not in holders and not await _borrow(copy, stream, holders):
                holders[stream] = stored = asyncio.get_running_loop().create_future()
                await _send(copy, stream, stored)

    def _forget_soon(self, loop: asyncio.AbstractEventLoop, key: Address) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(self._forget, key)

    def _forget(self, key: Address) -> None:
        for holders in self._holders.pop(key).values():
            for stream in holders:
                stream.tell("drop", key)


async def _borrow(copy: SharedCopy, stream: Stream, holders: _Holders) -> bool:
    tried: set[Stream] = set()
    while other := next((each for each in holders if each not in tried and not each.closed.is_set()), None):
        tried.add(other)
        if address := await asyncio.shield(holders[other]):
            borrowed = stream.ask("borrow", copy.address, address)
            if await borrowed:
                holders[stream] = borrowed
                return True
    return False


async def _send(copy: SharedCopy, stream: Stream, stored: asyncio.Future[Address | None]) -> None:
    """It doesn't wait for the last answers, since each job may bring an array of its own."""
    answers: deque[asyncio.Future[Any]] = deque()
    step = PIECE - 1024
    try:
        for start in range(0, len(copy.content), step):
            if len(answers) == PIECES_ON_THE_WAY and not await answers.popleft():
                break
            part = pickle.PickleBuffer(copy.content[start : start + step])
            answers.append(stream.ask("store", copy.address, copy.size, start, part))
        else:
            answers[-1].add_done_callback(lambda last: stored.set_result(last.result()))
            return
    except BaseException:
        stored.set_result(None)
        raise
    stored.set_result(None)


class HeldCopies:
    """A Dask worker's side."""

    def __init__(self) -> None:
        self._held: dict[Address, Address] = {}

    def store(self, key: Address, size: int, start: int, part: bytes) -> Address:
        if not start:
            os.ftruncate(self._hold(key, os.memfd_create("gpujobs"))[1], size)
        write_all(self._held[key][1], part, start)
        return self._held[key]

    def borrow(self, key: Address, address: Address) -> Address | None:
        """None if the other worker is out of reach, or has just died."""
        pid, fd, inode = address
        with suppress(OSError):
            if is_held(address):
                if self._hold(key, os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR))[2] == inode:
                    return self._held[key]
                self.drop(key)
        return None

    def drop(self, key: Address) -> None:
        if address := self._held.pop(key, None):
            os.close(address[1])

    def close(self) -> None:
        for key in list(self._held):
            self.drop(key)

    def relocated(self, value: Any, keys: list[Address]) -> Any:
        """A job or a function that finds those copies here."""
        if not keys:
            return value
        places = {key: self._held[key] for key in keys}
        return Packed(pickle.dumps(Call(load_relocated, bytes(value.data), places)))

    def _hold(self, key: Address, fd: int) -> Address:
        self._held[key] = os.getpid(), fd, os.fstat(fd).st_ino
        return self._held[key]


def copies_in(value: Any) -> Sequence[SharedCopy]:
    return value.copies if type(value) is Packed else ()


def memory_name() -> str:
    """Processes with the same name can open each other's shared memory. Containers may share a host name."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
