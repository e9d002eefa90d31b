import os
import signal
import subprocess
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

from gpujobs import DevicePool, InputError, current_device
from tests.support import eventually, killed, wait_until


def stall(name):
    child = subprocess.Popen(["sleep", "1000"])
    Path(f".{name}").write_text(f"{os.getpid()} {child.pid}")
    Path(f".{name}").rename(name)
    child.wait()


def pids(name):
    wait_until(Path(name).exists)
    return [*map(int, Path(name).read_text().split())]


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_running_job_is_stopped_and_the_others_go_on(request, on_cluster):
    cluster = request.getfixturevalue("dask_cluster").scheduler_file if on_cluster else None
    with DevicePool(None if on_cluster else ["cpu", "cpu"], cluster=cluster, retries=2) as pool:
        first, second = pool.submit(stall, "a"), pool.submit(stall, "b")
        stopped, others = pids("a"), pids("b")
        Path("a").unlink()
        pool.stop(first)
        assert eventually(lambda: all(map(killed, stopped))) and not any(map(killed, others))
        assert isinstance(first.exception(), CancelledError) and pool.submit(abs, -1).result() == 1
        waiting = [pool.submit(stall, name) for name in "cd"]
        pool.stop()
        for future in (second, *waiting):
            with pytest.raises(CancelledError):
                future.result()
        assert list(pool.map(abs, [-1, -2])) == [1, 2] and not Path("a").exists()


def test_stopping_no_jobs_or_ended_ones_does_nothing():
    with DevicePool(["cpu"]) as pool:
        pid = (done := pool.submit(os.getpid)).result()
        pool.stop([done])
        pool.stop([])
        assert pool.submit(os.getpid).result() == done.result() == pid
    pool.stop()


def test_ctrl_c_in_map_ends_its_running_jobs_and_keeps_the_pool():
    def interrupt():
        pids("a")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def jobs():
        yield "a"
        threading.Thread(target=interrupt).start()

    with DevicePool(["cpu"]) as pool:
        with pytest.raises(KeyboardInterrupt):
            list(pool.imap(stall, jobs()))
        assert all(map(killed, pids("a"))) and pool.submit(abs, -1).result() == 1


def test_so_does_ctrl_c_while_map_still_reads_its_jobs(monkeypatch):
    def jobs():
        yield "a"
        pids("a")
        raise KeyboardInterrupt

    monkeypatch.setattr("gpujobs.scheduler.jobs.job_reader.LARGEST_BATCH", 1)
    with DevicePool(["cpu"]) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.map(stall, jobs())
        assert all(map(killed, pids("a")))


def test_max_workers(request):
    assert [DevicePool(listed, max_workers=3).max_workers for listed in (None, ["cpu"] * 5, "cpu")] == [
        3,
        3,
        1,
    ]
    with pytest.raises(InputError, match="max_workers"):
        DevicePool(max_workers=0)
    request.getfixturevalue("simulated_gpus")
    with DevicePool(max_workers=2) as pool:
        assert set(pool.map(lambda _: current_device().id, range(100))) <= {0, 1}
