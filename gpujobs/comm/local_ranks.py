"""Workers on this machine that are connected to each other."""

from collections.abc import Callable, Sequence
from typing import Any

from gpujobs.comm.group import World
from gpujobs.comm.pipe_mailbox import Addresses, PipeMailbox, Pipes
from gpujobs.comm.shared_memory import SharedMemoryTransport
from gpujobs.devices import Placement, current_device
from gpujobs.errors import GpujobsError, InputError, JobError
from gpujobs.scheduler.workers import process
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.preload import Preload


class LocalRanks:
    """One worker for each placement, which runs `main(channel, world)`."""

    def __init__(
        self, placements: Sequence[Placement], main: Callable[[Channel, World], None], preload: Preload
    ) -> None:
        self.pipes = Pipes(len(placements))
        self.workers: list[process.Worker] = []
        arguments = (self.pipes.addresses, [placement.gpu for placement in placements], main)
        try:
            for placement in placements:
                started = process.Worker(placement, _connect, (placement.rank, *arguments), preload=preload)
                self.workers.append(started)
        except BaseException:
            self.close(grace=0)
            raise

    def close(self, grace: float = process.GRACE) -> None:
        try:
            process.stop(self.workers, grace)
        finally:
            self.pipes.close()


def _connect(
    channel: Channel,
    rank: int,
    addresses: Addresses,
    gpus: list[str],
    main: Callable[[Channel, World], None],
) -> None:
    mailbox = PipeMailbox(rank, addresses)
    world = World(
        mailbox, current_device(), gpus, lambda t: SharedMemoryTransport(t.rank, t.size, t.exchange)
    )
    main(channel, world)


def rank_error(failure: Failure, subject: str, index: int, placement: Placement) -> JobError:
    """The error that the caller sees when `subject`, such as "rank 2" or "step 40", has failed."""
    error = failure.error(index, placement.label)
    error.args = (f"{subject} failed on {placement.label}: {failure.reason}",)
    return error


def uses_mpi(cluster: Any) -> bool:
    """Check the `cluster` option of a call whose workers talk to each other."""
    if cluster is not None and cluster != "mpi":
        raise InputError(
            f"cluster must be 'mpi' or None here, not {cluster!r}; Dask runs jobs and volumes only"
        )
    return cluster is not None


def refusal_in(error: JobError) -> GpujobsError:
    """The `InputError` behind a worker's failure, which is the caller's to mend, or else the failure."""
    return error.__cause__ if isinstance(error.__cause__, InputError) else error
