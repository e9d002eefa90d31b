import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import distributed
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from gpujobs import DevicePool, GpujobsError, InputError, Slurm, label_objects, map_batches, task_parallel
from tests.slurm.conftest import slurm
from tests.support import GPUJOBS, command, wait_until

SMALL = {"cores": 1, "memory": "500MB", "interface": "lo"}
FLAGS = ["--cluster", "slurm", "--slurm", *(f"{key}={value}" for key, value in SMALL.items())]


def meeting(count):
    def meet(_):
        Path(f"on-{os.getpid()}").touch()
        while len([*Path().glob("on-*")]) < count:
            __import__("time").sleep(0.02)
        return os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]

    return meet


def nothing_is_left():
    return not slurm("squeue", "-h") and not [*Path().glob(".gpujobs-*")]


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


def test_it_shows_why_it_waits_and_its_jobs_go_when_it_is_killed():
    words = [*GPUJOBS, "run", *FLAGS, "partition=closed", "--", "true"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert "PartitionDown" in next(line for line in process.stderr if "waiting for Slurm" in line)
        process.kill()
    assert wait_until(nothing_is_left)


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
        strangers = [(address.replace("tls", "tcp"), None), (address, distributed.Security.temporary())]
        for target, security in strangers:
            with pytest.raises(OSError):
                distributed.Client(target, security=security, timeout=1, set_as_default=False)


def test_inside_an_allocation_it_uses_that_allocations_nodes():
    Path("s.py").write_text(
        "import gpujobs, subprocess\n"
        "from tests.slurm.test_slurm import meeting\n"
        "found = gpujobs.task_parallel(meeting(4), range(4), cluster=gpujobs.Slurm(interface='lo'))\n"
        "print(sorted(node for node, _ in set(found)), len(subprocess.getoutput('squeue -h').splitlines()))\n"
    )
    os.environ["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
    words = ["sbatch", "--wait", "-N2", "--gres=gpu:2", "-o", "out", "--wrap", f"{sys.executable} s.py"]
    subprocess.run(words)
    assert Path("out").read_text().splitlines()[-1] == "['a', 'a', 'b', 'b'] 1", Path("out").read_text()
