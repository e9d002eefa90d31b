"""Ranks on this machine, and their mailbox: a pipe for each, which all the others write to.

The kernel keeps a small write whole, so there is no lock that could die with its holder. The pipes
have no names, so runs never collide.
"""

import os
import select
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpujobs.comm.group import World
from gpujobs.comm.mailbox import Mailbox, RankGone
from gpujobs.comm.shared_memory import SharedMemoryTransport
from gpujobs.devices import Placement, current_device
from gpujobs.errors import InputError
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.preload import Preload
from gpujobs.scheduler.workers.process import GRACE, Worker, stop

RankMain = Callable[[Channel, World], None]
_HEADER = struct.Struct("HHB")  # sender, length, kind
_MORE = 255
"""The kind of a fragment that another follows."""
_FRAGMENT = select.PIPE_BUF - _HEADER.size
_PIPE_CAPACITY = 1 << 16
SPIN = 1e-3
"""How long to look for a message before sleeping: ranks within one collective are seldom further apart."""


class LocalRanks:
    """One worker for each placement, which runs `main(channel, world)`."""

    def __init__(self, placements: Sequence[Placement], main: RankMain, preload: Preload) -> None:
        # Each rank's inbox, and last the pipe of `abort_waits`. They must stay open while the ranks run.
        self._fds = [fd for _ in range(len(placements) + 1) for fd in os.pipe()]
        paths = [f"/proc/{os.getpid()}/fd/{fd}" for fd in self._fds[1::2]]
        self.workers: list[Worker] = []
        args = (paths, [placement.gpu for placement in placements], main)
        try:
            for placement in placements:
                self.workers.append(Worker(placement, _connect, (placement.rank, *args), preload=preload))
        except BaseException:
            self.close(grace=0)
            raise

    def abort_waits(self) -> None:
        """End every wait, now and later, with `RankGone`."""
        os.write(self._fds[-1], b"!")

    def close(self, grace: float = GRACE) -> None:
        try:
            stop(self.workers, grace)
        finally:
            while self._fds:
                os.close(self._fds.pop())


class PipeMailbox(Mailbox):
    def __init__(self, rank: int, paths: list[str]) -> None:
        *self._pipes, self._abort = (os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in paths)
        super().__init__(rank, len(self._pipes))
        self._inbox = self._pipes[rank]
        self._stream = bytearray()
        self._fragments = [bytearray() for _ in range(self.size)]

    def _send(self, rank: int, kind: int, message: bytes) -> None:
        for start in range(0, max(len(message), 1), _FRAGMENT):
            part = message[start : start + _FRAGMENT]
            last = start + _FRAGMENT >= len(message)
            self._write(rank, _HEADER.pack(self.rank, len(part), kind if last else _MORE) + part)

    def _write(self, rank: int, fragment: bytes) -> None:
        while rank not in self.exits:
            try:
                os.write(self._pipes[rank], fragment)
                return
            except BlockingIOError:  # keep reading meanwhile: that rank may be stuck writing to us
                if not self._read():
                    self._sleep(until_writable=self._pipes[rank])

    def _receive(self) -> None:
        deadline = time.perf_counter() + SPIN
        while not self._read():
            if time.perf_counter() > deadline:
                self._sleep()
            else:
                os.sched_yield()  # the sender may be waiting for this core

    def _read(self) -> bool:
        try:
            self._stream += os.read(self._inbox, _PIPE_CAPACITY)
        except BlockingIOError:
            return False
        while len(self._stream) >= _HEADER.size:
            sender, length, kind = _HEADER.unpack_from(self._stream)
            if len(self._stream) < (end := _HEADER.size + length):
                break
            self._fragments[sender] += self._stream[_HEADER.size : end]
            del self._stream[:end]
            if kind != _MORE:
                self._store(sender, kind, bytes(self._fragments[sender]))
                self._fragments[sender].clear()
        return True

    def _sleep(self, until_writable: int | None = None) -> None:
        poller = select.poll()
        poller.register(self._inbox, select.POLLIN)
        poller.register(self._abort, select.POLLIN)
        if until_writable is not None:
            poller.register(until_writable, select.POLLOUT)
        if [fd for fd, _ in poller.poll()] == [self._abort]:
            raise RankGone("a rank has died")


def _connect(channel: Channel, rank: int, paths: list[str], gpus: list[str], main: RankMain) -> None:
    main(channel, World(PipeMailbox(rank, paths), current_device(), gpus, SharedMemoryTransport))


def uses_mpi(cluster: Any) -> bool:
    """Check the `cluster` option of a call whose workers talk to each other."""
    if cluster is not None and cluster != "mpi":
        raise InputError(
            f"cluster must be 'mpi' or None here, not {cluster!r}; Dask runs jobs and volumes only"
        )
    return cluster is not None
