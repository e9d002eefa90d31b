"""allreduce of float32 on two ranks, beside gloo and MPICH.

Each contender is timed within its own warm ranks: the median call, on the slower rank. The peers get their
fastest form, which overwrites one long-lived buffer; ours leaves its argument alone and returns a new array.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpujobs
from benchmarks.harness import Row, alternate, speedup
from gpujobs.scheduler.workers.startup import keep_heap

RANKS = 2


def _median_call(call: Callable[[], object], nbytes: int) -> float:
    seconds = []
    for _ in range(20 if nbytes > 1 << 20 else 1000):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[len(seconds) // 5 :])


def _terms(nbytes: int) -> np.ndarray:
    return np.full(nbytes // 4, 0.0, np.float32)  # zeros, so that summing in place never overflows


def _ours(comm: gpujobs.Communicator, nbytes: int) -> float:
    return _median_call(partial(comm.allreduce, _terms(nbytes)), nbytes)


def _gloo(comm: gpujobs.Communicator, nbytes: int, folder: str) -> float:
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=comm.rank, world_size=comm.size)
    seconds = _median_call(partial(dist.all_reduce, torch.from_numpy(_terms(nbytes))), nbytes)
    dist.destroy_process_group()
    return seconds


def _mpich(nbytes: int) -> None:
    from mpi4py import MPI

    keep_heap()  # as in our ranks, so that its scratch buffers are no fresh pages either
    world, terms, total = MPI.COMM_WORLD, _terms(nbytes), _terms(nbytes)
    forms = [partial(world.Allreduce, source, total) for source in (MPI.IN_PLACE, terms)]
    seconds = min(world.allreduce(_median_call(form, nbytes), MPI.MAX) for form in forms)
    if world.rank == 0:
        print(seconds)


def _launched(f: Callable[..., float], *args: Any) -> float:
    return max(gpujobs.launch(f, ["cpu"] * RANKS, args))


def _with_gloo(nbytes: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return _launched(_gloo, nbytes, folder)


def _with_mpiexec(nbytes: int) -> float:
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [mpiexec, "-n", str(RANKS), sys.executable, "-m", __spec__.name, str(nbytes)]
    return float(subprocess.check_output(command))


def _measure(nbytes: int, rounds: int) -> dict[str, float]:
    contenders = {"gpujobs": partial(_launched, _ours), "gloo": _with_gloo, "MPICH": _with_mpiexec}
    return alternate({name: partial(measure, nbytes) for name, measure in contenders.items()}, rounds)


def small(rounds: int) -> Iterator[Row]:
    yield speedup("allreduce, 1 KB", _measure(1 << 10, rounds), "gloo", 10)


def large(rounds: int) -> Iterator[Row]:
    yield speedup("allreduce, 64 MB", _measure(64 << 20, rounds), "MPICH", 1)


BENCHMARKS = {"small": small, "large": large}

if __name__ == "__main__":
    _mpich(int(sys.argv[1]))
