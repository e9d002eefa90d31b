import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from gpujobs import InputError, JobError, launch
from gpujobs.comm.group import on_separate_gpus
from tests.support import eventually, gone, wait_until


@pytest.mark.parametrize("size", [1, 2, 5])
def test_any_number_of_ranks_sum_in_the_tree_s_order(size):
    terms = np.random.default_rng(0).standard_normal((size, 50_001), "f4")
    expected = (terms[0] + terms[1]) + (terms[2] + terms[3]) + terms[4] if size == 5 else terms.sum(0)
    for total in launch(lambda comm: comm.allreduce(terms[comm.rank]), ["cpu"] * size):
        assert total.tobytes() == expected.tobytes()


def test_bfloat16_and_tensors_in_a_graph_travel():
    torch = pytest.importorskip("torch")

    def share(comm):
        weights = torch.ones(9000, dtype=torch.bfloat16, requires_grad=True) * (comm.rank + 1)
        return comm.allreduce(weights), comm.broadcast(weights, root=1)

    for total, last in launch(share, ["cpu"] * 2):
        assert (total.dtype, total.unique().tolist(), last.unique().tolist()) == (torch.bfloat16, [3], [2])


def test_a_killed_rank_ends_the_others():
    def die(comm):
        Path(f"pid{comm.rank}").write_text(str(os.getpid()))
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()

    with pytest.raises(JobError, match=r"rank 1 failed .*killed by SIGKILL"):
        launch(die, ["cpu"] * 2)
    assert not psutil.pid_exists(int(Path("pid0").read_text()))


def test_runs_on_one_host_do_not_collide():
    def count(comm, run):
        Path(f"started{run}").touch()
        wait_until(lambda: len(list(Path().glob("started*"))) == 2)
        return {comm.allreduce(np.full(9000, run))[-1] for _ in range(50)}

    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda run: launch(count, ["cpu"] * 2, (run,)), [1, 2]))
    assert results == [[{2}] * 2, [{4}] * 2]


def test_no_descriptor_is_left_open():
    launch(lambda comm: None, ["cpu"])
    before = psutil.Process().num_fds()
    launch(lambda comm: comm.allreduce(np.ones(9000)).sum(), ["cpu"] * 2)
    assert psutil.Process().num_fds() <= before


_WAITS_FOR_EVER = """
import os, threading, gpujobs
def wait(comm):
    pids = comm.gather(os.getpid())
    if pids:
        print(*pids, flush=True)
        threading.Event().wait()
    comm.barrier()
gpujobs.launch(wait, ["cpu", "cpu"])
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_end_with_their_caller(number):
    with subprocess.Popen([sys.executable, "-c", _WAITS_FOR_EVER], stdout=subprocess.PIPE) as caller:
        ranks = [psutil.Process(int(pid)) for pid in caller.stdout.readline().split()]
        caller.send_signal(number)
    assert len(ranks) == 2
    assert eventually(lambda: all(gone(rank.pid) for rank in ranks))


@pytest.mark.parametrize(
    ("message", "f", "options"),
    [
        ("needs a function", "f", {}),
        (r"write args=\(value,\)", print, {"args": np.ones(3)}),
        ("can't be sent", print, {"args": (threading.Lock(),)}),
        ("cluster must be 'mpi'", print, {"cluster": "dask"}),
    ],
)
def test_bad_input_is_refused(message, f, options):
    with pytest.raises(InputError, match=message):
        launch(f, ["cpu"], **options)


def test_ranks_in_the_environment_change_nothing(monkeypatch):
    for name, value in {"PMI_SIZE": "8", "PMI_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert launch(lambda comm: (comm.rank, comm.size), ["cpu"] * 2) == [(0, 2), (1, 2)]


@pytest.mark.parametrize("gpus", [["0"], ["0", "0"], ["0", ""], ["", ""], ["MIG-a", "MIG-b"]])
def test_nccl_is_only_for_two_or_more_whole_and_different_gpus(gpus):
    assert on_separate_gpus(["0", "1"])
    assert not on_separate_gpus(gpus)
