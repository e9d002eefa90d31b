"""One function on every device, with a communicator."""

from collections.abc import Callable, Sequence
from typing import Any

from gpujobs.comm.communicator import Communicator
from gpujobs.comm.group import World
from gpujobs.comm.local_ranks import LocalRanks, uses_mpi
from gpujobs.devices import DeviceList
from gpujobs.devices.reservations import reserved
from gpujobs.errors import InputError
from gpujobs.scheduler.gpu_results import GpuResults
from gpujobs.scheduler.large_arguments import SharedCopies
from gpujobs.scheduler.pickling import Packed, pack_job, pack_result
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.preload import frameworks_in, preload_for
from gpujobs.scheduler.workers.process import Death, Worker, receive
from gpujobs.scheduler.workers.script_state import ScriptState, follow, script_state
from gpujobs.scheduler.workers.signals import exit_on_sigterm
from gpujobs.scheduler.workers.startup import keep_heap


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
        from gpujobs.comm import mpi

        with mpi.joined(device_list, threads) as (everyone, _):
            # Packed in here, so that all ranks fail if one's result can't be pickled.
            result = pack_result(f(Communicator(everyone), *args))
        return [packed.unpack() for packed in mpi.allgather(result)]
    try:
        task = pack_job((f, args), SharedCopies(), object()), script_state(modes=True)
    except Exception as error:
        raise InputError(f"the function or its arguments can't be sent to the workers: {error}") from error
    with exit_on_sigterm(), reserved(device_list, threads=threads) as placements:
        ranks = LocalRanks(placements, _run, preload_for(placements, [__name__, *frameworks_in(f, *args)]))
        try:
            results = _run_on_all(ranks.workers, task)
        except BaseException:
            ranks.close(grace=0)
            raise
        ranks.close()
    return results


def _run_on_all(workers: list[Worker], task: tuple[Packed, ScriptState]) -> list[Any]:
    for worker in workers:
        worker.send(task)
    results: dict[int, Any] = {}
    unpack = GpuResults(each.placement.gpu for each in workers).unpack
    while waiting := [each for each in workers if each.placement.rank not in results]:
        for worker, reply in receive(waiting):
            rank = worker.placement.rank
            if not isinstance(reply, Packed):
                failure = Failure(f"its process {reply}") if isinstance(reply, Death) else reply
                error = failure.error(rank, worker.placement.label, f"rank {rank}")
                error.results = results
                raise error.like_its_cause()
            results[rank] = unpack(reply)
    return [results[rank] for rank in range(len(workers))]


def _run(channel: Channel, world: World) -> None:
    keep_heap()
    try:
        packed, script = channel.recv()
        follow(script)
        f, args = packed.unpack()
        channel.send(pack_result(f(Communicator(world.group()), *args)))
    except BaseException as error:
        # The others aren't told, since their errors about this rank could reach the caller before the cause.
        channel.send(Failure.of(error))
    else:
        world.mailbox.leave()
    channel.recv()
