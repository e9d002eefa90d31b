"""Worker processes: start one, wait for the messages and deaths of several, and stop them."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.workers import startup
from gpujobs.scheduler.workers.channel import Channel, readable
from gpujobs.scheduler.workers.forkserver import Child
from gpujobs.scheduler.workers.log_records import Logged
from gpujobs.scheduler.workers.orphans import kill_with_group
from gpujobs.scheduler.workers.preload import Preload
from gpujobs.scheduler.workers.termination import ending
from gpujobs.scheduler.workers.waiting import LONGEST_WAIT

GRACE = 2.0
KILL_WAIT = 10.0
"""How long to wait for a killed process. One that is stuck in a driver is given up on."""

_RECORDS_AT_ONCE = 100
_NOTHING = object()

_death_pipes: set[int] = set()
"""Our ends of the pipes whose closing makes the kernel kill a worker's process group."""


@dataclass(frozen=True)
class Death:
    """How a process ended. As text, it reads "was killed by SIGSEGV" or "exited with code 3"."""

    code: int | None
    """Minus a signal's number, or None if even SIGKILL did not end the process."""

    def __str__(self) -> str:
        return "stopped answering" if self.code is None else ending(self.code)


class Worker:
    """A process that runs `main(channel, *args)` on a placement.

    It and its children end with the parent, even by SIGKILL. What `main` raises is printed, and ends it.
    """

    def __init__(
        self,
        placement: Placement,
        main: Callable[..., None],
        args: tuple[Any, ...] = (),
        *,
        preload: Preload | None = None,
        caller: startup.CallerState | None = None,
        on_record: Callable[[Logged], None] = Logged.handle,
    ) -> None:
        self.placement, self._on_record = placement, on_record
        self.death: Death | None = None
        ours, theirs = Channel.pair()
        self.channel = Channel(ours)
        their_pipe, self._death_pipe = os.pipe()
        _death_pipes.add(self._death_pipe)
        try:
            with theirs, open(their_pipe, "rb"):
                fds = [theirs.fileno(), their_pipe, 1, 2]
                self._process = Child(startup.run, fds, preload or Preload())
        except BaseException as error:
            self._disconnect()
            if isinstance(error, OSError | EOFError):
                raise GpujobsError(f"could not start {placement.label}: {error}") from error
            raise
        self.pid: int = self._process.pid
        self.sentinel: int = self._process.sentinel
        """A descriptor that becomes readable when the process has ended."""
        try:
            self.send((caller or startup.CallerState(), placement))
            self.send((main, args))
        except BaseException:
            self.kill()
            raise

    def send(self, message: Any) -> None:
        """Send a message. If the worker has died, the next `recv` says so."""
        if self.death is None:
            with suppress(EOFError):
                self.channel.send(message)

    def recv(self) -> Any:
        """The next message or, once the process has ended and none is left, its `Death`."""
        while (message := self.recv_past_records()) is _NOTHING:
            pass
        return message

    def recv_past_records(self) -> Any:
        """As `recv`, but it waits no further once it has passed on a log record."""
        for _ in range(_RECORDS_AT_ONCE):
            if type(message := self._next()) is not Logged:
                return message
            self._on_record(message)
            if self.channel.stays_quiet(0):
                break
        return _NOTHING

    def _next(self) -> Any:
        channel = self.channel.fileno()
        if self.death is None and channel in readable([channel, self.sentinel], None):
            with suppress(EOFError):
                return self.channel.recv()
        return self.kill(GRACE)  # it may have closed its channel just before exiting by itself

    def kill(self, grace: float = 0.0) -> Death:
        """End the worker and its children, unless it ends by itself within `grace` seconds."""
        if self.death is None:
            if not readable([self.sentinel], grace):
                kill_with_group(self.pid)
            self._disconnect()
            self.death = Death(self._process.wait(KILL_WAIT))
            self._process.close()
        return self.death

    def _disconnect(self) -> None:
        if self._death_pipe in _death_pipes:
            _death_pipes.remove(self._death_pipe)
            os.close(self._death_pipe)
        self.channel.close()


def receive(
    workers: Collection[Worker], timeout: float | None = None, also: Sequence[int] = ()
) -> Iterator[tuple[Worker, Any]]:
    """Each worker that has sent a message or has died, with that message or its `Death`.

    It waits up to `timeout` seconds for the first, or until a descriptor in `also` is readable. A log
    record ends the wait too.
    """
    watched = [(worker, (worker.channel.fileno(), worker.sentinel)) for worker in workers]
    every = [*also, *(fd for _, fds in watched for fd in fds)]
    while not (ready := readable(every, LONGEST_WAIT if timeout is None else timeout)) and timeout is None:
        pass
    received = ((worker, worker.recv_past_records()) for worker, fds in watched if not ready.isdisjoint(fds))
    return (each for each in received if each[1] is not _NOTHING)


def receive_all(workers: Collection[Worker], timeout: float | None) -> Iterator[tuple[Worker, Any]]:
    """As `receive`, until no message is left. The caller takes a dead worker out of `workers`, or stops."""
    while received := next(receive(workers, timeout), None):
        yield received
        timeout = 0


def stop(workers: Iterable[Worker], grace: float = GRACE) -> None:
    """Close the workers' channels, which asks them to end, and kill those that outlast `grace` seconds."""
    running = [worker for worker in workers if worker.death is None]
    deadline = time.monotonic() + grace
    try:
        for worker in running:
            worker.channel.hang_up()
        for worker in running:
            readable([worker.sentinel], deadline - time.monotonic())
    finally:
        for worker in running:
            worker.kill()


def _close_death_pipes_in_child() -> None:
    # A fork of the parent would otherwise keep the workers alive after the parent's death.
    while _death_pipes:
        os.close(_death_pipes.pop())


os.register_at_fork(after_in_child=_close_death_pipes_in_child)
