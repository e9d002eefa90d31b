"""Workers on this machine that are connected to each other."""

from collections.abc import Callable, Sequence
from typing import Any

from gpujobs.comm.group import World
from gpujobs.comm.pipe_mailbox import PipeMailbox, Pipes
from gpujobs.comm.shared_memory import SharedMemoryTransport
from gpujobs.devices import Placement, current_device
from gpujobs.errors import InputError
from gpujobs.scheduler.workers import group
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.preload import Preload
from gpujobs.scheduler.workers.process import GRACE, Worker

RankMain = Callable[[Channel, World], None]


class LocalRanks:
    """One worker for each placement, which runs `main(channel, world)`."""

    def __init__(self, placements: Sequence[Placement], main: RankMain, preload: Preload) -> None:
        self.pipes = Pipes(len(placements))
        self.workers: list[Worker] = []
        args = (self.pipes.paths, [placement.gpu for placement in placements], main)
        try:
            for placement in placements:
                self.workers.append(Worker(placement, _connect, (placement.rank, *args), preload=preload))
        except BaseException:
            self.close(grace=0)
            raise

    def close(self, grace: float = GRACE) -> None:
        try:
            group.stop(self.workers, grace)
        finally:
            self.pipes.close()


def _connect(channel: Channel, rank: int, paths: list[str], gpus: list[str], main: RankMain) -> None:
    main(channel, World(PipeMailbox(rank, paths), current_device(), gpus, SharedMemoryTransport))


def uses_mpi(cluster: Any) -> bool:
    """Check the `cluster` option of a call whose workers talk to each other."""
    if cluster is not None and cluster != "mpi":
        raise InputError(
            f"cluster must be 'mpi' or None here, not {cluster!r}; Dask runs jobs and volumes only"
        )
    return cluster is not None
