"""Ranks that mpiexec or srun has started: each takes a device, and they talk through MPI."""

import io
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from typing import Any, NamedTuple

from gpujobs.comm.group import Group, World
from gpujobs.comm.mailbox import Mailbox, RankGone
from gpujobs.comm.mpi_device import check_launcher, choose_device, occupied_gpus
from gpujobs.comm.transport import Transfers, Transport
from gpujobs.devices import DeviceList, Placement, device_words, free_count
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.reservations import held_as_named, reserved
from gpujobs.errors import GpujobsError, InputError, JobError, MissingExtraError, require
from gpujobs.grouping import groupby
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import occupy

GRACE = 5.0
"""Seconds that the other ranks have to notice a failure before the whole MPI job is aborted."""
SPIN, LONGEST_SLEEP = 100e-6, 1e-3
LARGEST_MESSAGE = 1 << 30
"""Elements in one message, since MPI counts them in 32 bits."""
_STOPS = (KeyboardInterrupt, SystemExit)

_raised_on_all: BaseException | None = None
"""The latest stop that every rank has heard of."""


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
    """It polls and sleeps: MPI's own waits spin, and so take a core from a rank that has work to do."""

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
        self._store(self._status.source, self._status.tag, bytes(message))
        return True

    def _polls(self) -> Iterator[None]:
        start = time.perf_counter()
        while True:
            yield
            if (waited := time.perf_counter() - start) > SPIN:
                self.while_waiting()
                time.sleep(min(waited / 16, LONGEST_SLEEP))

    def await_exits(self) -> None:
        while len(self.exits) < self.size - 1:
            self._receive()


class MpiTransport(Transport):
    def __init__(self, group: Group, comm: Any) -> None:
        super().__init__(group.rank, group.size)
        self._members, self._comm = group.members, comm

    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        requests = [
            start(part.view("u1"), self._members[rank])
            for start, transfers in ((self._comm.Irecv, incoming), (self._comm.Isend, outgoing))
            for rank, array in transfers
            for part in groupby(array, LARGEST_MESSAGE // array.itemsize, key="mini")
        ]
        # The ranks have just synchronized, so this wait is short; and data moves only while it is polled.
        while not library().Request.Testall(requests):
            os.sched_yield()


def allgather(value: Any) -> list[Any]:
    """Every rank's value, outside `joined`."""
    from mpi4py.util import pkl5  # which takes values of more than 2 GB

    return list(pkl5.Intracomm(library().COMM_WORLD).allgather(value))


@contextmanager
def joined(device_list: DeviceList, threads: int | None) -> Iterator[tuple[Group, list[Placement]]]:
    """Take this rank's device and connect to the others. If the block raises on one rank, it does on all."""
    with aborting_if_stopped_alone(), free_on_node(device_list) as listed:
        placements, gpus = _choose_devices(listed, threads)
        with held_as_named([placements[world_rank()]]), _connected(placements, gpus) as group:
            yield group, placements


@contextmanager
def aborting_if_stopped_alone() -> Iterator[None]:
    """A signal can stop a rank between two of MPI's own collectives, which the others would never leave."""
    try:
        yield
    except _STOPS as stop:
        if stop is not _raised_on_all:
            from mpi4py.run import set_abort_status  # which acts when this process exits

            set_abort_status(stop)
        raise


def _known_to_all(error: BaseException) -> BaseException:
    global _raised_on_all
    _raised_on_all = error if isinstance(error, _STOPS) else None
    return error


@contextmanager
def free_on_node(device_list: DeviceList) -> Iterator[DeviceList]:
    """The list, with `free` replaced by cards that the node's first rank holds. All must call this."""
    words = device_words(device_list)
    if (count := free_count(words)) is None:
        yield words
        return
    node = library().COMM_WORLD.Split_type(library().COMM_TYPE_SHARED)
    with ExitStack() as stack:
        stack.callback(node.Free)
        numbers = None
        with raised_on_all_ranks():
            if node.rank == 0:
                with redirect_stderr(io.StringIO()) if not visible_gpus() else nullcontext():  # told later
                    taken = stack.enter_context(reserved(f"free:{count or node.size}"))
                numbers = [each.device.id for each in taken]
        yield node.bcast(numbers)


@contextmanager
def _connected(placements: list[Placement], gpus: list[str]) -> Iterator[Group]:
    everyone = library().COMM_WORLD
    control, data = everyone.Dup(), everyone.Dup()  # so that the program's own messages stay apart
    mailbox, own = MpiMailbox(control), placements[everyone.rank]
    world = World(mailbox, own.device, gpus, lambda group: MpiTransport(group, data))
    error: BaseException | None = None
    try:
        occupied_gpus.add(own.gpu)
        with occupy(own):
            yield world.group()
    except BaseException as raised:
        error = raised
    first = _leave_together(mailbox, error)
    world.close()
    control.Free()
    data.Free()
    if first:
        failed = first.failure.error(first.rank, placements[first.rank].label, f"rank {first.rank}")
        cause = error if first.rank == everyone.rank else failed.__cause__
        if isinstance(cause, (InputError, JobError, *_STOPS)):
            raise _known_to_all(cause) from cause.__cause__  # these need no JobError around them
        raise failed from cause


def _choose_devices(device_list: DeviceList, threads: int | None) -> tuple[list[Placement], list[str]]:
    """Every rank's placement, and what identifies its GPU."""
    everyone = library().COMM_WORLD
    check_launcher(everyone.size)
    node = everyone.Split_type(library().COMM_TYPE_SHARED)
    neighbours = node.allgather(os.sched_getaffinity(0))
    on_node = node.rank
    node.Free()
    with raised_on_all_ranks():
        own = choose_device(device_list, threads, everyone.rank, on_node, neighbours, socket.gethostname())
    placements, gpus = zip(*everyone.allgather(own), strict=True)
    return list(placements), list(gpus)


def planned_placements(device_list: DeviceList, threads: int | None) -> list[Placement]:
    """Where `joined` will put each rank. All must call this."""
    with redirect_stderr(io.StringIO()):  # `joined` will tell of a fallback to the CPU
        return _choose_devices(device_list, threads)[0]


@contextmanager
def raised_on_all_ranks() -> Iterator[None]:
    """For work outside `joined`, where a rank that failed alone would leave the others waiting."""
    try:
        yield
    except BaseException as error:
        # Only our own errors are sure to pickle.
        ours = isinstance(error, (InputError, *_STOPS))
        library().COMM_WORLD.allgather(error if ours else GpujobsError(str(error) or type(error).__name__))
        _known_to_all(error)
        raise
    for theirs in filter(None, library().COMM_WORLD.allgather(None)):
        raise _known_to_all(theirs)


def from_first_rank(value: Any) -> Any:
    return library().COMM_WORLD.bcast(value)


class _RankFailure(NamedTuple):
    """These sort with the likeliest cause first."""

    secondary: bool
    """Whether the rank failed only because another was gone."""
    rank: int
    failure: Failure


def _leave_together(mailbox: MpiMailbox, error: BaseException | None) -> _RankFailure | None:
    """Tell all ranks how this one ended, wait to hear the same from them, and return the first failure."""
    own, deadline = None, time.monotonic() + GRACE
    if error is not None:
        own = _RankFailure(isinstance(error, RankGone), mailbox.rank, Failure.of(error))

    def first() -> _RankFailure | None:
        return min(filter(None, [own, *map(pickle.loads, mailbox.exits.values())]), default=None)

    def abort_if_late() -> None:
        if own and time.monotonic() > deadline:
            _abort(first() or own)

    mailbox.while_waiting = abort_if_late
    mailbox.leave(pickle.dumps(own))
    mailbox.await_exits()
    return first()


def _abort(first: _RankFailure) -> None:
    """Some rank is computing, or stuck in NCCL. Only MPI can end it."""
    _, rank, failure = first
    if rank != world_rank():
        time.sleep(GRACE)  # so that the rank that failed is the one to report it
    print(f"{failure.traceback}gpujobs: rank {rank} failed: {failure.reason}", file=sys.stderr, flush=True)
    time.sleep(0.2)  # the launcher drops output that it hasn't forwarded by the time of the abort
    library().COMM_WORLD.Abort(1)
