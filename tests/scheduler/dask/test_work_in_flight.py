"""What must stay right when long jobs were taken for short ones, and sent ahead over a slow link."""

import os
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gpujobs import DevicePool
from gpujobs.scheduler.dask.streams import PIECE
from tests.slow_link import slow_link
from tests.support import eventually, killed, wait_until

pytest.importorskip("distributed")


@pytest.fixture
def pool(dask_cluster, monkeypatch):
    """Both of its workers have run short jobs."""

    def meet(n):
        Path(f"warm{n}").touch()
        while len([*Path().glob("warm*")]) < 2:
            time.sleep(0.01)

    monkeypatch.setattr("gpujobs.scheduler.dask.backend.POLL_SECONDS", 0.05)
    monkeypatch.setattr("gpujobs.scheduler.jobs.backlog.LATE_SECONDS", 1000)
    monkeypatch.setattr("gpujobs.scheduler.jobs.backlog.JITTER", 100)
    with slow_link(dask_cluster.address, 0.02) as address, DevicePool(cluster=address) as pool:
        list(pool.map(meet, range(2)))
        yield pool
        pool.stop()


@pytest.fixture
def held():
    """A job that lasts until the file `go` and its name is there. It is sent by value."""

    def held(name):
        with open(f"began-{name}", "a") as file:
            print(os.getpid(), file=file)
        while not Path(f"go-{name}").exists():
            time.sleep(0.01)
        return name

    return held


def began(name):
    """The processes that have begun that job."""
    path = Path(f"began-{name}")
    return [*map(int, wait_until(lambda: path.exists() and path.read_text()).split())]


def sent_ahead(pool, held, *jobs):
    """The futures of `a` and `b`, which are running, and those of the jobs that wait behind them."""
    running = [pool.submit(held, name) for name in "ab"]
    began("a"), began("b")
    waiting = [pool.submit(*job) for job in jobs]
    wait_until(lambda: all(future.running() for future in waiting))
    return running, waiting


@pytest.mark.parametrize("ends", "ab")
def test_a_worker_that_falls_idle_gets_what_waits_at_another(pool, held, ends):
    _, waiting = sent_ahead(pool, held, *((abs, -n) for n in range(4)))
    Path(f"go-{ends}").touch()
    assert [future.result() for future in waiting] == [0, 1, 2, 3]


def test_a_job_behind_a_late_one_comes_back_and_can_be_cancelled(pool, held, monkeypatch):
    _, (waiting,) = sent_ahead(pool, held, (held, "c"))
    monkeypatch.setattr("gpujobs.scheduler.jobs.backlog.LATE_SECONDS", -1000)
    assert wait_until(waiting.cancel) and not Path("began-c").exists()


def test_shutting_down_cancels_what_waits_at_a_worker(pool, held):
    running, waiting = sent_ahead(pool, held, (held, "c"), (held, "d"))
    pool.shutdown(wait=False, cancel_futures=True)
    assert eventually(lambda: all(future.cancelled() for future in waiting))
    Path("go-a").touch()
    assert running[0].result() == "a"


def test_stopping_a_job_spares_those_before_and_behind_it(pool, held):
    (first, second), (stopped, *others) = sent_ahead(pool, held, (held, "c"), (abs, -1), (abs, -2))
    pool.stop(stopped)
    assert isinstance(stopped.exception(), CancelledError) and not any(map(killed, began("a") + began("b")))
    pool.stop(first)
    assert killed(*began("a")) and [future.result() for future in others] == [1, 2]
    Path("go-b").touch()
    assert second.result() == "b" and len(began("b")) == 1 and not Path("began-c").exists()


def test_a_crash_costs_only_its_own_job_a_try(pool):
    def job(n):
        with open("runs", "a") as file:
            print(n, file=file)
        return os.abort() if n % 10 == 5 else n

    futures = [pool.submit(job, n) for n in range(20)]
    assert [n for n, future in enumerate(futures) if future.exception()] == [5, 15]
    assert sorted(map(int, Path("runs").read_text().split())) == sorted([*range(20), 5, 5, 15, 15])


def test_large_arguments_are_snapshots_that_a_host_holds_once_and_lets_go(pool, dask_cluster):
    def edit(array, text):
        before = array.sum()
        array[:] = 0
        return before, len(text), np.ones(PIECE // 4)

    def held_copies():
        folders = [Path(f"/proc/{each.pid}/fd") for each in dask_cluster.workers.values()]
        stats = [os.stat(fd) for folder in folders for fd in folder.iterdir() if _is_memory(fd)]
        return len({each.st_ino for each in stats if each.st_size > PIECE})

    array = np.ones(PIECE * 3 // 4)
    found = list(pool.map(edit, [array] * 6, ["x" * (2 << 20)] * 6))
    assert [each[:2] for each in found] == [(array.size, 2 << 20)] * 6 and found[0][2].sum() == PIECE // 4
    assert held_copies() == 1
    array[0] = 2
    assert pool.submit(edit, array, "").result()[0] == array.size + 1
    del array
    assert list(pool.map(len, (np.ones(1 << 17) + n for n in range(9)))) == [1 << 17] * 9
    assert eventually(lambda: not held_copies())


def _is_memory(fd):
    with suppress(OSError):
        return os.readlink(fd).startswith("/memfd:gpujobs")
    return False
