"""Several workers at once: wait for their messages and deaths, and stop them."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from gpujobs.scheduler.workers.channel import readable
from gpujobs.scheduler.workers.process import GRACE, Worker


def receive(
    workers: Collection[Worker], timeout: float | None = None, also: Sequence[int] = ()
) -> Iterator[tuple[Worker, Any]]:
    """Each worker that has sent a message or has died, with that message or its `Death`.

    It waits up to `timeout` seconds for the first, or until a descriptor in `also` is readable.
    """
    watched = [(worker, (worker.channel.fileno(), worker.sentinel)) for worker in workers]
    ready = readable([*also, *(fd for _, fds in watched for fd in fds)], timeout)
    return ((worker, worker.recv()) for worker, fds in watched if not ready.isdisjoint(fds))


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
