"""Ranks that mpiexec or srun has started: each takes a device, and they talk through MPI."""

import io
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any, NoReturn

from gpujobs.comm.group import Group, World
from gpujobs.comm.local_ranks import rank_error
from gpujobs.comm.mailbox import Mailbox, RankGone
from gpujobs.comm.mpi_device import MpiDevice, check_launcher, occupying, take_seat
from gpujobs.comm.transport import Transfers, Transport
from gpujobs.devices import DeviceList, Placement
from gpujobs.errors import GpujobsError, InputError, MissingExtraError, require
from gpujobs.grouping import groupby
from gpujobs.scheduler.workers.failures import Failure

GRACE = 5.0
"""Seconds that the other ranks have to notice a failure before the whole MPI job is aborted."""
SPIN, LONGEST_NAP = 100e-6, 1e-3
LARGEST_MESSAGE = 1 << 30
"""Elements in one message, since MPI counts them in 32 bits."""


def library() -> Any:
    """mpi4py's `MPI`, whose import joins the job."""
    try:
        return require("mpi4py.MPI", "mpi", "cluster='mpi'")
    except RuntimeError:  # mpi4py found no library to load
        raise MissingExtraError(
            "no MPI library was found; load your cluster's, or pip install mpich"
        ) from None


def world_rank() -> int:
    return int(library().COMM_WORLD.rank)


class MpiMailbox(Mailbox):
    """It polls, with naps: MPI's own waits spin, and so take a core from a rank that has work to do."""

    def __init__(self, comm: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm, self._status = comm, library().Status()
        self.while_waiting: Callable[[], None] = lambda: None

    def _send(self, rank: int, kind: int, message: bytes) -> None:
        request = self._comm.Isend(message, rank, kind)
        for _ in self._polls():
            if request.Test():
                return
            self._read()  # that rank may be stuck sending to us

    def _receive(self) -> None:
        for _ in self._polls():
            if self._read():
                return

    def _read(self) -> bool:
        if not (arrived := self._comm.Improbe(status=self._status)):
            return False
        arrived.Recv(message := bytearray(self._status.count))
        self._file(self._status.source, self._status.tag, bytes(message))
        return True

    def _polls(self) -> Iterator[None]:
        start = time.perf_counter()
        while True:
            yield
            if (waited := time.perf_counter() - start) > SPIN:
                self.while_waiting()
                time.sleep(min(waited / 16, LONGEST_NAP))

    def await_farewells(self) -> None:
        while len(self.farewells) < self.size - 1:
            self._receive()


class MpiTransport(Transport):
    def __init__(self, team: Group, comm: Any) -> None:
        super().__init__(team.rank, team.size)
        self._members, self._comm = team.members, comm

    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        requests = [
            start(part.view("u1"), self._members[rank])
            for start, transfers in ((self._comm.Irecv, incoming), (self._comm.Isend, outgoing))
            for rank, array in transfers
            for part in groupby(array, LARGEST_MESSAGE // array.itemsize, key="mini")
        ]
        # The ranks have just met, so this wait is short; and data moves only while it is polled.
        while not library().Request.Testall(requests):
            os.sched_yield()


@dataclass(frozen=True)
class MpiJob:
    """This rank's part in the MPI job."""

    world: World
    placements: list[Placement]

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's value, once all have left `joined`."""
        from mpi4py.util import pkl5  # which takes values of more than 2 GB

        return list(pkl5.Intracomm(library().COMM_WORLD).allgather(value))


@contextmanager
def joined(device_list: DeviceList, threads: int | None) -> Iterator[MpiJob]:
    """Take this rank's device and connect to the others. If the block raises on one rank, it does on all."""
    everyone = library().COMM_WORLD
    seats = _seat_all(everyone, device_list, threads)
    notices, data = everyone.Dup(), everyone.Dup()  # so that the program's own messages stay apart
    mailbox, placements = MpiMailbox(notices), [seat.placement for seat in seats]
    own = placements[everyone.rank]
    world = World(mailbox, own.device, [seat.gpu_id for seat in seats], lambda team: MpiTransport(team, data))
    error: BaseException | None = None
    try:
        with occupying(own):
            yield MpiJob(world, placements)
    except BaseException as raised:
        error = raised
    failures = _part(mailbox, error, own)
    world.close()
    notices.Free()
    data.Free()
    if failures:
        _raise_first(failures, error, placements)


def _seat_all(everyone: Any, device_list: DeviceList, threads: int | None) -> list[MpiDevice]:
    """Every rank's device."""
    check_launcher(everyone.size)
    node = everyone.Split_type(library().COMM_TYPE_SHARED)
    neighbours = node.allgather(os.sched_getaffinity(0))
    on_node = node.rank
    node.Free()
    with raised_on_all_ranks():
        own = take_seat(device_list, threads, everyone.rank, on_node, neighbours, socket.gethostname())
    return list(everyone.allgather(own))


def planned_placements(device_list: DeviceList, threads: int | None) -> list[Placement]:
    """Where `joined` will put each rank. All must call this."""
    with redirect_stderr(io.StringIO()):  # `joined` will tell of a fallback to the CPU
        return [each.placement for each in _seat_all(library().COMM_WORLD, device_list, threads)]


@contextmanager
def raised_on_all_ranks() -> Iterator[None]:
    """For work outside `joined`, where a rank that failed alone would leave the others waiting."""
    try:
        yield
    except BaseException as error:
        # Only our own errors are sure to pickle.
        sent = error if isinstance(error, InputError) else GpujobsError(str(error) or type(error).__name__)
        library().COMM_WORLD.allgather(sent)
        raise
    for theirs in filter(None, library().COMM_WORLD.allgather(None)):
        raise theirs


def from_first_rank(value: Any) -> Any:
    return library().COMM_WORLD.bcast(value)


def _part(
    mailbox: MpiMailbox, error: BaseException | None, own: Placement
) -> dict[int, tuple[bool, Failure]]:
    """Exchange farewells. The failures by rank, each with whether it only followed from another's."""
    last_words = None
    if error is not None:
        failure, deadline = Failure.of(error), time.monotonic() + GRACE
        last_words = (isinstance(error, RankGone), failure)

        def abort_if_late() -> None:
            if time.monotonic() > deadline:
                _abort(_failures(mailbox, last_words), own)

        mailbox.while_waiting = abort_if_late
    mailbox.leave(pickle.dumps(last_words))
    mailbox.await_farewells()
    return _failures(mailbox, last_words)


def _failures(mailbox: Mailbox, own_words: Any) -> dict[int, tuple[bool, Failure]]:
    words = {rank: pickle.loads(data) for rank, data in mailbox.farewells.items()} | {mailbox.rank: own_words}
    return {rank: said for rank, said in words.items() if said}


def _culprit(failures: dict[int, tuple[bool, Failure]]) -> int:
    return min(failures, key=lambda rank: (failures[rank][0], rank))


def _abort(failures: dict[int, tuple[bool, Failure]], own: Placement) -> None:
    """Some rank is computing, or stuck in NCCL. Only MPI can end it."""
    culprit = _culprit(failures)
    if culprit != own.rank:
        time.sleep(GRACE)  # the culprit speaks first
    failure = failures[culprit][1]
    print(f"{failure.traceback}gpujobs: rank {culprit} failed: {failure.reason}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # the launcher drops output that it hasn't forwarded by the time of the abort
    library().COMM_WORLD.Abort(1)


def _raise_first(
    failures: dict[int, tuple[bool, Failure]], own_error: BaseException | None, placements: list[Placement]
) -> NoReturn:
    culprit = _culprit(failures)
    error = rank_error(failures[culprit][1], f"rank {culprit}", culprit, placements[culprit])
    cause = own_error if culprit == world_rank() else error.__cause__
    if isinstance(cause, InputError | KeyboardInterrupt | SystemExit | type(error)):
        raise cause from cause.__cause__  # which already says all that there is to say
    raise error from cause
