"""The one way to start, watch and stop a worker process. Jobs, volumes and training all use it."""

import os
import select
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from gpujobs.devices import Placement
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.workers import startup
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.forkserver import Child
from gpujobs.scheduler.workers.orphans import kill_descendants
from gpujobs.scheduler.workers.preload import Preload

GRACE = 2.0
KILL_WAIT = 10.0
"""How long to wait for a killed process. One that is stuck in a driver is given up on."""

_lifelines: set[int] = set()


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
        surroundings: startup.CallerState | None = None,
    ) -> None:
        self.placement = placement
        self._ending: str | None = None
        ours, theirs = Channel.pair()
        self.channel = Channel(ours)
        their_lifeline, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        try:
            with theirs, open(their_lifeline, "rb"):
                fds = [theirs.fileno(), their_lifeline, 1, 2]
                self._process = Child(startup.run, fds, preload or Preload())
        except BaseException as error:
            self._cut_off()
            if isinstance(error, OSError | EOFError):
                raise GpujobsError(f"could not start {placement.label}: {error}") from error
            raise
        self.pid: int = self._process.pid
        try:
            self.send((surroundings or startup.CallerState(), placement))
            self.send((main, args))
        except BaseException:
            self.kill()
            raise

    @property
    def sentinel(self) -> int:
        """A descriptor that becomes readable when the process has ended."""
        return int(self._process.sentinel)

    def send(self, message: Any) -> None:
        """Send a message. That the worker has died is for `wait` to report, not for this."""
        if self._ending is None:
            with suppress(EOFError):
                self.channel.send(message)

    def recv(self) -> Any:
        """The next message, or `EOFError` if the worker has died; `kill` then tells how."""
        self._await_message()
        return self.channel.recv()

    def recv_frames(self) -> list[memoryview]:
        self._await_message()
        return self.channel.recv_frames()

    def _await_message(self) -> None:
        if self._ending is not None:
            raise EOFError
        if self.channel.fileno() not in _readable([self.channel.fileno(), self.sentinel], None):
            raise EOFError

    def kill(self) -> str:
        """End the worker and its children, and say how it ended: "was killed by SIGSEGV", for one."""
        if self._ending is None:
            if not _readable([self.sentinel], 0):
                kill_descendants(self.pid)
            self._cut_off()
            self._ending = describe_exit(self._process.wait(KILL_WAIT))
            self._process.close()
        return self._ending

    def reap(self) -> str:
        """Like `kill`, after an `EOFError`: a worker on its way out gets a moment to exit by itself."""
        if self._ending is None:
            _readable([self.sentinel], GRACE)
        return self.kill()

    def _cut_off(self) -> None:
        if self._lifeline in _lifelines:
            _lifelines.remove(self._lifeline)
            os.close(self._lifeline)  # the kernel now kills the worker's process group
        self.channel.close()


def wait(workers: Iterable[Worker], timeout: float | None = None, also: Sequence[int] = ()) -> list[Worker]:
    """The workers that have a message or have died. It also returns when a descriptor in `also` is ready."""
    watched = [(worker, (worker.channel.fileno(), worker.sentinel)) for worker in workers]
    ready = _readable([*also, *(fd for _, fds in watched for fd in fds)], timeout)
    return [worker for worker, fds in watched if not ready.isdisjoint(fds)]


def stop(workers: Iterable[Worker], grace: float = GRACE) -> None:
    """Close the workers' channels, which asks them to end, and kill those that outstay `grace`."""
    running = [worker for worker in workers if worker._ending is None]
    deadline = time.monotonic() + grace
    try:
        for worker in running:
            worker.channel.hang_up()
        for worker in running:
            _readable([worker.sentinel], max(0.0, deadline - time.monotonic()))
    finally:
        for worker in running:
            worker.kill()


def _readable(fds: Iterable[int], timeout: float | None) -> set[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(None if timeout is None else min(max(timeout, 0.0), 1e6) * 1000)}


def describe_exit(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"


def _drop_lifelines_in_child() -> None:
    # A fork of the parent would otherwise keep the workers alive after the parent's death.
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines_in_child)
