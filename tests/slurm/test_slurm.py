import os
import signal
import stat
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import ndimage

from gpujobs import DevicePool, GpujobsError, InputError, Slurm, label_objects, map_batches, task_parallel
from tests.slurm.conftest import is_empty, slurm
from tests.storage.server import serving
from tests.support import GPUJOBS, ROOT, command, wait_until

SMALL = {"cores": 1, "memory": "500MB", "interface": "lo"}
FLAGS = ["--cluster", "slurm", "--slurm", *(f"{key}={value}" for key, value in SMALL.items())]


def meeting(count):
    def meet(_):
        Path(f"on-{os.getpid()}").touch()
        while len([*Path().glob("on-*")]) < count:
            __import__("time").sleep(0.02)
        return os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]

    return meet


def script(*lines):
    head = [f"#!{sys.executable}", "import gpujobs, os, subprocess", f"small = gpujobs.Slurm(**{SMALL})"]
    Path("script").write_text("\n".join([*head, *lines]))
    Path("script").chmod(0o755)


def nothing_is_left():
    return is_empty() and not [*Path().glob(".gpujobs-*")]


@pytest.mark.parametrize(
    ("asked", "cards"),
    [
        ({"jobs": 3}, 3),
        ({"jobs": 1, "job_extra_directives": ["--gres=gpu:2"]}, 2),
        ({"jobs": 1, "gpus": 0}, 1),
    ],
)
def test_each_granted_card_has_one_worker_and_no_other_is_used(asked, cards):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    found = set(task_parallel(meeting(cards), range(cards), cluster=Slurm(**asked, **SMALL)))
    assert len(found) == cards and all(len(card) == (asked.get("gpus") != 0) for _, card in found)
    assert wait_until(nothing_is_left)


def test_it_starts_with_the_first_job_and_replaces_one_that_is_ended():
    def job_id():
        return os.environ["SLURM_JOB_ID"]

    def ended_once():
        if not Path("ended").exists():
            Path("ended").write_text(job_id())
            subprocess.run(["scancel", job_id()])
            signal.pause()
        return job_id()

    subprocess.run(["sbatch", "--gres=gpu:2", "--wrap", "sleep 1000"], check=True)
    with DevicePool(cluster=Slurm(jobs=2, gpus=2, **SMALL)) as pool:
        assert sorted(slurm("squeue", "-h", "-o", "%T").split()) == ["PENDING", "RUNNING", "RUNNING"]
        assert pool.submit(ended_once).result() != Path("ended").read_text()
        wait_until(lambda: len(slurm("squeue", "-h", "-t", "PD,R").splitlines()) == 3)


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("scontrol update job=$SLURM_JOB_ID EndTime=now+1", "TIME LIMIT"),
        ("sbatch -p urgent -N2 --exclusive -o /dev/null --wrap true", "PREEMPTION"),
    ],
    ids=["time limit", "preemption"],
)
def test_a_command_that_slurm_ends_runs_again_though_it_exits_with_0(ending, reason):
    first = f"touch begun; trap 'exit 0' TERM; {ending}; sleep 1000 & wait"
    Path("jobs.txt").write_text(f"if [ -e begun ]; then touch finished; else {first}; fi\n")
    done = command("run", "jobs.txt", *FLAGS, "jobs=1", "log_directory=logs")
    assert done.returncode == 0 and Path("finished").exists(), done.stderr
    assert f"DUE TO {reason}" in "".join(path.read_text() for path in Path("logs").glob("*.err"))
    assert wait_until(nothing_is_left)


def test_a_refusal_in_mid_run_is_waited_out(capfd):
    with DevicePool(cluster=Slurm(jobs=1, **SMALL)) as pool:
        slurm("scontrol", "update", "partition=main", "state=drain")
        try:
            slurm("scancel", "--user=root")
            wait_until(lambda: "Slurm refused a job" in capfd.readouterr().err)
        finally:
            slurm("scontrol", "update", "partition=main", "state=up")
        assert pool.submit(abs, -1).result() == 1


def test_odd_paths_and_the_users_own_names_and_filters_lose_no_job(monkeypatch):
    (folder := Path("""it's "my" 100%j $HOME #1""")).mkdir()
    monkeypatch.chdir(folder)
    Path("jobqueue.yaml").write_text("jobqueue: {slurm: {job-extra: ['-J mine', '--comment=kept']}}")
    variables = {"SBATCH_JOB_NAME": "other", "SQUEUE_STATES": "CD", "SCANCEL_PARTITION": "closed"}
    environment = os.environ | variables | {"DASK_CONFIG": "jobqueue.yaml"}
    look = ["sh", "-c", "{ squeue -h -o %k; ls .gpujobs-*; } > seen"]
    done = command("run", *FLAGS, "jobs=2", "gpus=2", "--", *look, env=environment)
    assert done.returncode == 0, done.stderr
    seen = Path("seen").read_text()
    assert seen.count("kept") == 2 and ".err" in seen and wait_until(nothing_is_left)


def test_the_configuration_file_counts_and_every_verb_runs(monkeypatch):
    Path("jobqueue.yaml").write_text(
        "jobqueue: {slurm: {cores: 1, memory: 500MB, interface: lo, walltime: '7'}}"
    )
    monkeypatch.setenv("DASK_CONFIG", str(Path("jobqueue.yaml").absolute()))
    limit = ["sh", "-c", 'squeue -h -j "$SLURM_JOB_ID" -o %l']
    assert command("run", "--cluster", "slurm", "--slurm", "jobs=1", "--", *limit).returncode == 0
    assert next(Path("log").glob("*/logs/*")).read_text() == "7:00\n"
    np.save("v.npy", volume := np.random.default_rng(0).random((20, 30, 40), np.float32))
    done = command("infer", "v.npy", "-o", "r.npy", "--slurm", "jobs=2", "gpus=0")
    assert done.returncode == 0 and np.load("r.npy").shape == volume.shape, done.stderr
    one = Slurm(jobs=1, **SMALL)
    assert_array_equal(label_objects("v.npy", threshold=0.8, cluster=one)[0], ndimage.label(volume > 0.8)[0])
    assert_array_equal(map_batches(np.negative, "v.npy", cluster=one), -volume)


def test_from_and_to_object_storage_it_gives_the_local_result(monkeypatch):
    zarr.create_array("v.zarr", data=np.random.default_rng(0).random((70, 80, 90), "f4"), chunks=(32,) * 3)
    options = ["--window", "48", "--threads", "1"]
    assert command("infer", "v.zarr", "-o", "here.zarr", *options, "--devices", "cpu").returncode == 0
    with serving(monkeypatch.setenv) as store:
        places = [store.upload("v.zarr"), "-o", out := store.url("there.zarr")]
        done = command("infer", *places, *options, *FLAGS, "jobs=2", "gpus=0")
        assert done.returncode == 0, done.stderr
        there = zarr.open_array(out, mode="r", storage_options={"endpoint_url": store.endpoint})[...]
    assert_array_equal(there, zarr.open_array("here.zarr")[...])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_it_shows_why_it_waits_and_its_jobs_go_when_it_is_stopped(number, code):
    words = [*GPUJOBS, "run", *FLAGS, "partition=closed", "--", "true"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert "PartitionDown" in next(line for line in process.stderr if "waiting for Slurm" in line)
        process.send_signal(number)
        process.stderr.read()
    assert process.returncode == code and wait_until(nothing_is_left)


def test_running_jobs_leave_by_themselves_if_nobody_cancels_them():
    """As when the caller's whole machine goes."""
    words = [*GPUJOBS, "run", *FLAGS, "jobs=1", "--", "sh", "-c", "touch begun; sleep 1000"]
    with subprocess.Popen(words) as process:
        wait_until(Path("begun").exists, process)
        for each in (*psutil.Process(process.pid).children(), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
    assert wait_until(is_empty)


def test_a_refusal_has_slurms_own_words():
    done = command("run", *FLAGS, "queue=nowhere", "--", "true")
    assert (
        done.returncode == 2 and "invalid partition specified: nowhere" in done.stderr and nothing_is_left()
    )
    with pytest.raises(InputError, match="colour"):
        task_parallel(abs, [1], cluster=Slurm(colour="red", **SMALL))


def test_jobs_that_keep_failing_end_the_run_with_their_output():
    broken = Slurm(jobs=2, job_script_prologue=["echo no such module >&2; exit 1"], **SMALL)
    with pytest.raises(GpujobsError, match="no such module"):
        task_parallel(abs, [1], cluster=broken)
    assert wait_until(nothing_is_left)


def test_only_our_own_workers_can_connect_and_only_we_can_read_their_keys():
    with DevicePool(cluster=Slurm(jobs=1, **SMALL)):
        script = slurm("scontrol", "write", "batch_script", slurm("squeue", "-h", "-o", "%i").strip(), "-")
        address = next(word for word in script.split() if word.startswith("tls://127.0.0.1:"))
        (folder,) = Path().glob(".gpujobs-*")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and "PRIVATE KEY" not in script
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("*.pem")} == {0o600}
        strangers = [(address.replace("tls", "tcp"), None), (address, distributed.Security.temporary())]
        for target, security in strangers:
            with pytest.raises(OSError):
                distributed.Client(target, security=security, timeout=1, set_as_default=False)
        (scheduler,) = [each for each in distributed.Scheduler._instances if each.status.name == "running"]
        with closing(HTTPConnection("127.0.0.1", scheduler.http_server.port)) as pages:
            pages.request("GET", "/json/identity.json")
            assert pages.getresponse().status == 404


@pytest.mark.parametrize(
    ("start", "nodes"),
    [
        ("sbatch -o /dev/null -N2 --ntasks-per-node=2 --gpus-per-task=1 --array=3", "aabb"),
        ("salloc -N2 -n3 -c2 --gpus=3", "aab"),
        ("srun -N1 -wa --gpus=2 --ntasks-per-gpu=1 -n2", "aa"),
    ],
    ids=["sbatch", "salloc", "srun"],
)
def test_inside_an_allocation_it_uses_all_of_its_cards_however_they_were_asked_for(start, nodes):
    os.environ["PYTHONPATH"] += f":{ROOT}"
    script(
        "from tests.slurm.test_slurm import meeting",
        "if os.environ.get('SLURM_PROCID', '0') == '0':",
        f"    found = gpujobs.task_parallel(meeting({len(nodes)}), range({len(nodes)}), cluster=small)",
        "    jobs = len(subprocess.getoutput('squeue -h').splitlines())",
        "    print(''.join(sorted(node for node, _ in set(found))), jobs, file=open('out', 'w'), flush=True)",
    )
    subprocess.run([*start.split(), "./script"], check=True)
    assert wait_until(nothing_is_left) and Path("out").read_text() == f"{nodes} 1\n"


def test_in_an_allocation_a_dead_worker_is_replaced_and_none_outlives_the_caller():
    script(
        "def end_the_step_once():",
        "    if os.environ['SLURM_STEP_ID'] == '0':",
        "        subprocess.run('scancel $SLURM_JOB_ID.0; sleep 1000', shell=True)",
        "    open('replaced', 'w').close()",
        "pool = gpujobs.DevicePool(cluster=small)",
        "pool.submit(end_the_step_once).result()",
        "os.kill(os.getpid(), 9)",
    )
    subprocess.run(["sbatch", "--gres=gpu:1", "--wrap", "./script; touch killed; sleep 1000"], check=True)
    wait_until(Path("killed").exists)
    assert Path("replaced").exists()
    wait_until(lambda: slurm("squeue", "-h", "--steps", "-o", "%j").split() == ["batch"])
    wait_until(lambda: not [*Path().glob(".gpujobs-*")])


def test_the_id_of_a_job_that_is_gone_is_an_error():
    os.environ["SLURM_JOB_ID"] = "99999"
    with pytest.raises(InputError, match=r"Invalid job id.*jobs=N"):
        task_parallel(abs, [1], cluster=Slurm(**SMALL))
