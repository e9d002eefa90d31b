"""One function on every device, with a communicator."""

import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpujobs.comm.communicator import Communicator
from gpujobs.comm.ranks import Ranks, rank_error, uses_mpi
from gpujobs.comm.team import World
from gpujobs.devices import DeviceList, place
from gpujobs.errors import InputError
from gpujobs.scheduler import worker
from gpujobs.scheduler.channel import Channel
from gpujobs.scheduler.failures import Failure
from gpujobs.scheduler.signals import exit_on_sigterm
from gpujobs.scheduler.startup import keep_heap


def launch(
    f: Callable[..., Any],
    device_list: DeviceList = None,
    args: Sequence[Any] = (),
    *,
    threads: int | None = None,
    cluster: str | None = None,
) -> list[Any]:
    """Run `f(comm, *args)` once for each device, all at the same time, and return the results by rank.

    If one rank raises or dies, all are stopped and `JobError` says why. With `cluster="mpi"` the ranks are
    those that mpiexec or srun has started, and each of them gets the list.
    """
    if not callable(f):
        raise InputError(f"launch needs a function that takes a communicator, not {f!r}")
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple, not a {type(args).__name__}; write args=(value,)")
    if uses_mpi(cluster):
        return _on_mpi(f, device_list, args, threads)
    preload = (__name__, "torch") if "torch" in sys.modules else (__name__,)
    with exit_on_sigterm():
        ranks = Ranks(place(device_list, threads=threads), _run, preload)
        try:
            _hand_out(ranks.workers, f, args)
            results = _collect(ranks.workers)
        except BaseException:
            ranks.close(grace=0)
            raise
        ranks.close()
    return results


def _on_mpi(
    f: Callable[..., Any], devices: DeviceList, args: Sequence[Any], threads: int | None
) -> list[Any]:
    from gpujobs.comm import mpi

    with mpi.joined(devices, threads) as job:
        result = f(Communicator(job.world.team()), *args)
    return job.allgather(result)


def _hand_out(workers: list[worker.Worker], f: Callable[..., Any], args: Sequence[Any]) -> None:
    try:
        for each in workers:
            each.send((f, args))
    except (pickle.PickleError, TypeError) as error:
        raise InputError(f"the function or its arguments can't be sent to the workers: {error}") from error


def _collect(workers: list[worker.Worker]) -> list[Any]:
    results: dict[int, Any] = {}
    while waiting := [each for each in workers if each.placement.rank not in results]:
        for ready in worker.wait(waiting):
            rank = ready.placement.rank
            try:
                failure, result = ready.recv()
            except EOFError:
                failure = Failure(f"its process {ready.reap()}")
            if failure:
                error = rank_error(failure, f"rank {rank}", rank, ready.placement)
                error.results = results
                raise error
            results[rank] = result
    return [results[rank] for rank in range(len(workers))]


def _run(channel: Channel, world: World) -> None:
    keep_heap()
    try:
        f, args = channel.recv()
        channel.send((None, f(Communicator(world.team()), *args)))
    except BaseException as error:
        # No farewell: the others' complaints about it could overtake the cause on the way to the caller.
        channel.send((Failure.of(error), None))
    else:
        world.mailbox.leave()
    channel.recv()
