"""Jobs work from wherever people call them, and under the limits that their machines set."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy  # noqa: F401 (so that there is a thread pool to limit)
import psutil
import pytest
from threadpoolctl import threadpool_info

from gpujobs import devices, task_parallel
from gpujobs.scheduler.workers.startup import occupy
from tests.fake_nvml import FakeGpu, install
from tests.support import eventually, gone, wait_until

UNGUARDED = """
import dataclasses, gpujobs
print("top")
@dataclasses.dataclass
class Box:
    value: int
offset = 10
print(gpujobs.task_parallel(lambda x: Box(x + offset), [1, 2], ["cpu", "cpu"]) == [Box(11), Box(12)])
"""


def python(*args, **environment):
    done = subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, env=os.environ | environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "how", [["script.py"], ["-m", "script"], ["-c", UNGUARDED]], ids=["file", "-m", "-c"]
)
def test_top_level_code_without_a_main_guard_runs_once(how):
    Path("script.py").write_text(UNGUARDED)
    assert python("-W", "error", *how) == "top\nTrue\n"


def test_a_jupyter_cell_works_and_can_be_interrupted(tmp_path, monkeypatch):
    manager_module = pytest.importorskip("jupyter_client.manager")
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = manager_module.start_new_kernel(startup_timeout=200)

    def run(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append)
        return reply["content"]["status"], "".join(each["content"].get("text", "") for each in messages)

    try:
        assert run(UNGUARDED) == ("ok", "top\nTrue\n")
        stall = "lambda _: (os.symlink(str(os.getpid()), 'pid'), time.sleep(1000))"
        request = client.execute(f"import os, time; gpujobs.task_parallel({stall}, [0], ['cpu'])")
        wait_until(Path("pid").is_symlink)
        manager.interrupt_kernel()
        reply = client.get_shell_msg()
        assert reply["parent_header"]["msg_id"] == request
        assert reply["content"]["ename"] == "KeyboardInterrupt" and gone(int(os.readlink("pid")))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_each_call_sees_the_environment_directory_and_path_of_its_own_moment(tmp_path, monkeypatch):
    def look(name):
        return os.environ.get("WORD"), os.environ.get("FIRST"), Path.cwd().name, __import__(name).__name__

    for word in ("first", "second"):
        (tmp_path / word / "lib").mkdir(parents=True)
        (tmp_path / word / "lib" / f"{word}.py").touch()
        with monkeypatch.context() as patch:
            patch.setenv("WORD", word)
            patch.setenv(word.upper(), "set")
            patch.chdir(tmp_path / word)
            patch.syspath_prepend(tmp_path / word / "lib")
            assert task_parallel(look, [word], ["cpu"]) == [
                (word, "set" if word == "first" else None, word, word)
            ]


def test_a_module_that_reads_the_device_variable_at_import_gets_its_workers_own(tmp_path, monkeypatch):
    Path("reads_gpu.py").write_text("""
import os, pathlib, time
MASK = os.environ["CUDA_VISIBLE_DEVICES"]
def job(index, device):
    pathlib.Path(f"here{index}").touch()
    while not pathlib.Path(f"here{1 - index}").exists():
        time.sleep(0.01)
    return device.id, device, MASK
""")
    install(monkeypatch, [FakeGpu()] * 8, "4,6,7")
    monkeypatch.syspath_prepend(tmp_path)
    job = __import__("reads_gpu").job
    assert sorted(task_parallel(job, [0, 1], [1, 2])) == [(1, "cuda:0", "6"), (2, "cuda:0", "7")]


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signal_to_the_parent_leaves_nothing_behind_and_the_run_continues(tmp_path, number, code):
    Path("script.py").write_text("""
import os, subprocess, numpy, gpujobs
def job(array, index):
    print(index)
    if index and not os.path.exists("stalled"):
        subprocess.Popen(["sleep", "1000"])
        subprocess.Popen(["sleep", "1000"], start_new_session=True, close_fds=False)
        open("stalled", "w")
        sum(range(10**15))
gpujobs.task_parallel(job, [(numpy.ones(10**6), i) for i in range(2)], ["cpu"], run_dir="run")
""")
    (scratch := tmp_path / "scratch").mkdir()
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "script.py"], **options) as parent:
        wait_until(lambda: Path("stalled").exists() and Path("run/results.bin").stat().st_size, parent)
        family = psutil.Process(parent.pid).children(recursive=True)
        named = [each.path for member in family for each in member.memory_maps() if "/dev/shm" in each.path]
        parent.send_signal(number)
    assert parent.returncode == code and not named
    assert eventually(lambda: all(gone(member.pid) for member in family))
    assert not list(scratch.iterdir())
    again = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert again.stdout == "1\n"


def test_a_long_tmpdir_works_and_jobs_see_it(tmp_path):
    (folder := tmp_path / ("t" * 150)).mkdir()
    script = "import gpujobs, tempfile; print(*gpujobs.task_parallel(tempfile.gettempdir, [()], ['cpu']))"
    assert python("-c", script, TMPDIR=str(folder)) == f"{folder}\n"


def test_arrays_of_100_mb_take_no_room_in_dev_shm_which_containers_keep_small():
    script = """
import gpujobs, numpy, psutil
def in_dev_shm():
    return [each.path for each in psutil.Process().memory_maps() if each.path.startswith("/dev/shm")]
[(back, there)] = gpujobs.task_parallel(lambda a: (a + 1, in_dev_shm()), [numpy.ones(12_500_000)], ["cpu"])
print(back.sum(), there, in_dev_shm())
"""
    assert python("-c", script) == "25000000.0 [] []\n"


def test_5000_results_stay_readable_with_256_descriptors():
    script = """
import gpujobs, numpy, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with gpujobs.DevicePool(["cpu", "cpu"]) as pool:
    results = list(pool.imap(lambda i: numpy.full(40_000 if i % 8 == 0 else 100, i), range(5000)))
    given = [pool.submit(lambda a: a[0], numpy.full(140_000, i)) for i in range(270)]
print([a[-1] for a in results] == list(range(5000)), [f.result() for f in given] == list(range(270)))
"""
    assert python("-c", script) == "True True\n"


def test_threads_are_shared_out_from_the_cores_that_affinity_allows(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = """
import os, gpujobs
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(*gpujobs.task_parallel(os.getenv, ["OMP_NUM_THREADS"], ["cpu"]))
"""
    assert python("-c", script) == "1\n"


def test_a_pool_left_open_finishes_its_jobs_and_their_exit_handlers_at_the_end_of_the_program():
    script = (
        "import atexit, gpujobs; p = gpujobs.DevicePool(['cpu']); p.submit(atexit.register, print, 'bye')"
    )
    assert python("-c", script) == "bye\n"


def test_an_endless_imap_left_unfinished_ends_quietly_with_the_program():
    script = """
import gpujobs, itertools
results = gpujobs.DevicePool(["cpu"]).imap(lambda n: n + 1, itertools.count())
print(next(results))
"""
    assert python("-c", script) == "1\n"


def test_top_level_code_of_an_imported_module_runs_once():
    guard = "import os\nassert not os.path.exists('ran')\nopen('ran', 'w').close()"
    Path("experiment.py").write_text(guard + UNGUARDED)
    assert python("-c", "import experiment") == "top\nTrue\n"


def test_workers_that_must_import_the_module_that_starts_them_do_not_multiply():
    Path("experiment.py").write_text("""
import gpujobs, os
os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "x"
assert len(os.environ["DEPTH"]) < 3
print(*gpujobs.task_parallel(__import__, ["experiment"], ["cpu"], on_error="collect"))
""")
    assert "importing experiment starts workers" in python("-c", "import experiment")


def test_results_and_errors_leave_the_callers_own_classes_as_they_were():
    script = """
import gpujobs
class Model:
    def rate(self):
        return RATE
class Diverged(Exception):
    def rate(self):
        return RATE
def job(fail):
    class Local:
        rate = Model().rate()
    if fail:
        raise Diverged
    return Model(), Local
for RATE in (1, 2):
    (model, local), error = gpujobs.task_parallel(job, [False, True], ["cpu"], on_error="collect")
    print(type(model) is Model, local.rate, model.rate(), error.__cause__.rate())
"""
    assert python("-c", script) == "True 1 1 1\nTrue 2 2 2\n"


def test_a_job_that_is_killed_in_a_call_of_its_own_leaves_no_temporary_file(tmp_path):
    script = """
import gpujobs, os, time
from gpujobs.log.files import temporary_folder
def job(index):
    if index:
        with temporary_folder():
            gpujobs.task_parallel(lambda _: (os.mkdir("stalled"), time.sleep(1000)), [0], ["cpu"])
    while not os.path.exists("stalled"):
        time.sleep(0.01)
    raise ValueError
try:
    gpujobs.task_parallel(job, [0, 1], ["cpu", "cpu"])
except gpujobs.JobError as error:
    print(error.index)
"""
    (scratch := tmp_path / "scratch").mkdir()
    assert python("-c", script, TMPDIR=str(scratch)) == "0\n"
    assert eventually(lambda: not list(scratch.iterdir()))


def test_later_calls_follow_a_change_of_umask_time_zone_and_affinity():
    script = """
import gpujobs, os, time
def look():
    return os.umask(0o077), time.strftime("%z"), len(os.sched_getaffinity(0))
gpujobs.task_parallel(look, [()], ["cpu"])
os.umask(0o077), os.environ.update(TZ="JST-9"), os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(*gpujobs.task_parallel(look, [()], ["cpu"]))
"""
    assert python("-c", script) == f"({0o077}, '+0900', 1)\n"


def test_a_file_in_the_directory_does_not_stand_in_for_a_standard_module():
    Path("signal.py").write_text("raise SystemExit('imported')")
    script = "import gpujobs; print(*gpujobs.task_parallel(abs, [-1], ['cpu']))"
    Path("elsewhere").mkdir()
    Path("elsewhere/script.py").write_text(script)
    assert python("elsewhere/script.py") == "1\n"


def test_a_process_that_has_occupied_a_placement_gets_its_variables_and_threads_back(monkeypatch):
    def state():
        return dict(os.environ), [
            pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"
        ]

    monkeypatch.setattr(devices, "_current", None)
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    before = state()
    with occupy(devices.Placement(0, devices.Device(3, is_gpu=True), "3", threads=1)):
        variables, threads = state()
        assert (variables["CUDA_VISIBLE_DEVICES"], variables["MKL_NUM_THREADS"]) == ("3", "1")
        assert set(threads) == {1} and devices.current_device().id == 3
    assert state() == before


def test_a_server_stops_importing_when_its_caller_has_left(tmp_path):
    Path("slow.py").write_text("import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(1000)")
    script = """
import os, time
from gpujobs.scheduler.workers import forkserver, preload
forkserver.warm_up(preload.Preload(("slow",)))
while not os.path.islink("pid"):
    time.sleep(0.01)
"""
    assert python("-c", script) == ""
    assert eventually(lambda: gone(int(os.readlink("pid"))))
