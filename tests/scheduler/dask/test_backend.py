import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs import DevicePool, GpujobsError, InputError, JobError, task_parallel
from gpujobs.scheduler.jobs.engine import open_engine
from tests.dask_cluster import DaskCluster
from tests.gpus import STAND_INS
from tests.support import ROOT, eventually, gone, wait_until

pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def wait_for_every_worker_and_look_often(monkeypatch):
    monkeypatch.setattr("gpujobs.scheduler.dask.backend.POLL_SECONDS", 0.05)
    monkeypatch.setattr("gpujobs.scheduler.dask.backend.START_SECONDS", 1000)


def stall():
    Path("pid.new").write_text(str(os.getpid()))
    Path("pid.new").rename("pid")
    time.sleep(1000)


def stalled_pid(process=None):
    wait_until(Path("pid").exists, process)
    return int(Path("pid").read_text())


@pytest.mark.parametrize("form", ["client", "address", "scheduler_file"])
def test_results_equal_the_local_ones_however_the_cluster_is_named(dask_cluster, form, capsys):
    def draw(array, device):
        return float(array.sum() + np.random.rand()), str(device)

    jobs = [np.arange(n) for n in range(50)]
    remote = task_parallel(draw, jobs, seed=3, cluster=getattr(dask_cluster, form))
    assert remote == task_parallel(draw, jobs, ["cpu"], seed=3)
    assert "no GPU is visible to 2 of 2 Dask workers" in capsys.readouterr().err


def test_arguments_that_share_an_object_still_do(dask_cluster):
    def job(n, first, second, third=None):
        return n, first is second[0] is third, len(first)

    large = ["x" * (2 << 20), "y"]
    jobs = [
        (0, large, [large], large),
        [1, large, [large], large],
        {"n": 2, "first": large, "second": [large], "third": large},
    ]
    assert task_parallel(job, jobs, cluster=dask_cluster.client) == [(n, True, 2) for n in range(3)]


def test_units_find_their_device_and_what_earlier_units_cached(dask_cluster):
    Path("cache_of_units.py").write_text("calls = []\n")

    def unit():
        sys.path.insert(0, os.getcwd())
        from cache_of_units import calls

        calls.append(1)
        return gpujobs.current_device(), len(calls), np.ones(100_000)

    with open_engine(None, cluster=dask_cluster.client, paths=["."]) as engine:
        assert not engine.local and len(engine.workers) == 2
        done = [future.result() for future in [engine.submit_unit(unit) for _ in range(12)]]
    for worker in {each.worker for each in done}:
        own = sorted((each for each in done if each.worker == worker), key=lambda each: each.start)
        assert [each.value[:2] for each in own] == [("cpu", n + 1) for n in range(len(own))]
    assert done[0].value[2].flags.writeable and done[0].value[2].sum() == 100_000


def test_errors_crashes_and_timeouts_cost_the_cluster_no_worker(dask_cluster):
    def job(kind):
        return {"raise": lambda: 1 / 0, "abort": os.abort, "stall": lambda: time.sleep(1000)}.get(kind, str)()

    options = {"on_error": "collect", "cluster": dask_cluster.client}
    raised, aborted, fine = task_parallel(job, ["raise", "abort", "fine"], **options)
    assert isinstance(raised.__cause__, ZeroDivisionError) and " on " in raised.device
    assert "SIGABRT" in str(aborted) and fine == ""
    assert "timed out" in str(task_parallel(job, ["stall"], timeout=0.1, **options)[0])
    assert [process.poll() for process in dask_cluster.workers.values()] == [None, None]


def test_setup_that_fails_everywhere_is_raised(dask_cluster):
    with pytest.raises(JobError, match="setup raised: KeyError"):
        task_parallel(abs, [1], setup=lambda device: {}["x"], cluster=dask_cluster.client)


def test_per_device_runs_jobs_side_by_side_on_workers_with_one_thread(dask_cluster):
    def meet(index):
        Path(f"here{index}").touch()
        return wait_until(lambda: len(list(Path().glob("here*"))) == 4)

    assert task_parallel(meet, range(4), per_device=2, cluster=dask_cluster.client) == [True] * 4


def test_a_killed_client_ends_its_jobs(dask_cluster):
    script = f"""
import gpujobs, os, time
def stall(_):
    open("pid.new", "w").write(str(os.getpid())); os.rename("pid.new", "pid"); time.sleep(1000)
gpujobs.task_parallel(stall, [0], cluster={dask_cluster.address!r})
"""
    with subprocess.Popen([sys.executable, "-c", script]) as client:
        pid = stalled_pid(client)
        client.send_signal(signal.SIGKILL)
    assert eventually(lambda: gone(pid))


def test_at_the_end_of_the_program_large_jobs_still_run_and_on_a_worker_that_joins(dask_cluster):
    dask_cluster.reset(1)
    script = f"""
import atexit, gpujobs, numpy, os, time
def job(array):
    while not os.path.exists("go"):
        time.sleep(0.01)
    return array
pool = gpujobs.DevicePool(cluster={dask_cluster.address!r})
pool.submit(job, numpy.ones(1 << 22)).add_done_callback(lambda future: print(future.result().sum()))
atexit.register(print, "ending", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as client:
        try:
            assert client.stdout.readline() == "ending\n"
            dask_cluster.kill_worker()
            Path("go").touch()
            dask_cluster.add_worker()
            assert float(client.communicate(timeout=60)[0]) == 1 << 22
        finally:
            client.kill()


def test_an_exception_in_the_caller_ends_the_jobs_and_leaves_no_task(dask_cluster):
    with pytest.raises(KeyError), DevicePool(cluster=dask_cluster.client) as pool:
        pool.submit(stall)
        pid = stalled_pid()
        raise KeyError
    assert gone(pid)
    assert eventually(lambda: not any(dask_cluster.client.has_what().values()))
    assert eventually(lambda: not any(dask_cluster.client.processing().values()))


def test_workers_that_cannot_see_a_path_are_refused_at_the_start(dask_cluster):
    with (
        pytest.raises(InputError, match=r"Dask worker tcp://127.0.0.1:\d+ can't see .*elsewhere"),
        open_engine(None, cluster=dask_cluster.client, paths=["elsewhere"]),
    ):
        pass


def test_a_worker_with_another_version_is_left_out_and_named(dask_cluster, tmp_path, capsys):
    (tmp_path / "old/gpujobs").mkdir(parents=True)
    (tmp_path / "old/gpujobs/__init__.py").write_text("__version__ = '0.0.1'\n")
    dask_cluster.add_worker(PYTHONPATH=str(tmp_path / "old"))
    with open_engine(None, cluster=dask_cluster.client) as engine:
        assert engine.submit_unit(abs, -1).result().value == 1
        assert len(engine.workers) == 2
    assert f"has gpujobs 0.0.1, not {gpujobs.__version__}; it is left out" in capsys.readouterr().err


def test_work_outlives_every_worker_and_goes_to_one_that_joins(dask_cluster):
    def job(index):
        if index == 5 and not Path("pid").exists():
            stall()
        return index

    with DevicePool(cluster=dask_cluster.client) as pool:
        futures = [pool.submit(job, index) for index in range(20)]
        pid = stalled_pid()
        dask_cluster.reset(0)
        dask_cluster.add_worker()
        assert [future.result() for future in futures] == list(range(20))
    assert eventually(lambda: gone(pid))


def test_a_first_worker_that_dies_while_it_is_examined_is_not_unfit(dask_cluster):
    def die_when_placed():
        from gpujobs.scheduler.dask import remote_worker

        remote_worker._place = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    dask_cluster.reset(1)
    (first,) = dask_cluster.workers
    dask_cluster.client.run(die_when_placed)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(task_parallel, abs, [-1], cluster=dask_cluster.client)
        wait_until(dask_cluster.workers[first].poll)
        dask_cluster.kill_worker(first)
        dask_cluster.add_worker()
        assert running.result() == [1]


def test_workers_that_join_get_jobs_before_any_has_ended(dask_cluster):
    def meet(index):
        Path(f"on-{index}").touch()
        wait_until(lambda: len([*Path().glob("on-*")]) == 3)

    dask_cluster.reset(1)
    with ThreadPoolExecutor() as threads:
        done = threads.submit(task_parallel, meet, range(3), cluster=dask_cluster.client)
        wait_until(Path("on-0").exists)
        dask_cluster.reset(3)
        assert done.result() == [None] * 3


def test_tls_settings_are_honoured_and_a_lost_scheduler_is_an_error(tmp_path):
    import dask

    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"distributed.comm.require-encryption": True, "distributed.comm.tls.ca-file": certificate}
    for role in ("scheduler", "worker", "client"):
        settings |= {
            f"distributed.comm.tls.{role}.cert": certificate,
            f"distributed.comm.tls.{role}.key": key,
        }
    variables = {
        "DASK_" + name.upper().replace(".", "__").replace("-", "_"): str(value)
        for name, value in settings.items()
    }
    with dask.config.set(settings), DaskCluster(tmp_path, "tls", **variables) as cluster:
        cluster.add_worker()
        cluster.client.close()
        assert cluster.address.startswith("tls://")
        with DevicePool(cluster=cluster.address) as pool:
            assert pool.submit(abs, -2).result() == 2
            future = pool.submit(stall)
            stalled_pid()
            cluster.scheduler.kill()
            with pytest.raises(GpujobsError, match="connection to the Dask scheduler was lost"):
                future.result()


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        ("missing.json", "neither"),
        ("empty.json", "names no address"),
        ("mpi", "for training"),
        (3, "must be"),
    ],
)
def test_what_names_no_cluster_is_refused(cluster, words):
    Path("empty.json").write_text("{}")
    with pytest.raises(InputError, match=words):
        task_parallel(abs, [1], cluster=cluster)


def test_a_worker_takes_the_first_gpu_it_sees_as_dask_cuda_arranges(dask_cluster, monkeypatch, capsys):
    def gpu(index, device):
        Path(f"here{index}").touch()
        wait_until(lambda: len(list(Path().glob("here*"))) == 2)
        return device.id, device, os.environ["CUDA_VISIBLE_DEVICES"]

    for mask in ("2,3", "3,2"):
        dask_cluster.add_worker(
            SIMULATED_GPUS="4", CUDA_VISIBLE_DEVICES=mask, PYTHONPATH=f"{STAND_INS}:{ROOT}"
        )
    monkeypatch.setenv("GPUJOBS_REQUIRE_GPU", "1")
    seen = task_parallel(gpu, range(2), cluster=dask_cluster.client)
    assert sorted(seen) == [(2, "cuda:0", "2"), (3, "cuda:0", "3")]
    said = capsys.readouterr().err
    assert "sees 0 GPUs, and needs 1; it is left out" in said and "share a GPU" not in said
