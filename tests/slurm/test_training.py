"""Training in batch jobs that are warned, stopped and requeued."""

import json
import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from gpujobs.log.checkpoint import read_checkpoint
from tests.autotrain.scans import save_scans
from tests.slurm import training_script
from tests.slurm.conftest import is_empty, slurm
from tests.support import ROOT, command, wait_until
from tests.training.cases import cpus, saved_step

SCRIPT = f"{sys.executable} -m tests.slurm.training_script"
ON_MPI = f"srun --mpi=pmi2 --kill-on-bad-exit {SCRIPT}"
DAWDLING_MODEL = """
import os, time, torch
from pathlib import Path
class Net(torch.nn.Conv2d):
    def forward(self, x):
        first = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
        if first and os.path.exists("model/best.npz"):
            Path("under way").write_text("0")
            time.sleep(3)
        return super().forward(x)
build = lambda: Net(1, 3, 3, padding=1)
"""


@pytest.fixture(autouse=True)
def importable_tests(own_slurm, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("STOPS", "1")


def submit(script, *options):
    Path("job.sh").write_text(script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
    return slurm("sbatch", "--parsable", "-o", "out", "--open-mode=append", *options, "job.sh").strip()


def under_way(job, restarts=0):
    def dawdles():
        return Path("under way").exists() and Path("under way").read_text() == str(restarts)

    wait_until(lambda: dawdles() or is_empty())
    assert not is_empty(), Path("out").read_text()
    return job


def ending(job):
    """The job's state, its restarts and its exit code."""
    wait_until(is_empty)
    print(Path("out").read_text())
    fields = dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job)))
    return fields["JobState"], int(fields["Restarts"]), int(fields["ExitCode"].partition(":")[0])


@pytest.mark.parametrize(
    ("script", "nodes", "stops"),
    [
        (f"{ON_MPI} torch mpi", 2, ["scancel --signal=USR1", "scontrol requeue"]),
        (f"srun {SCRIPT} chainer", 1, ["scancel --signal=USR1"]),
        (f"exec {SCRIPT} chainer", 1, ["scancel --batch --signal=USR1", "scontrol requeue"]),
    ],
    ids=["mpi", "srun", "sbatch"],
)
def test_a_job_that_is_warned_or_requeued_ends_on_the_bits_of_an_unbroken_run(script, nodes, stops):
    os.environ["STOPS"] = str(len(stops))
    job = submit(script, f"--nodes={nodes}")
    unbroken = training_script.run("torch" if "torch mpi" in script else "chainer", cpus(1))
    for restarts, stop in enumerate(stops):
        slurm(*stop.split(), under_way(job, restarts))
    assert ending(job) == ("COMPLETED", len(stops), 0)
    steps = re.findall(r"continuing the run in run after (\d+) steps", Path("out").read_text())
    assert len(steps) == len(stops) and min(np.diff([0, *map(int, steps)])) >= 6
    assert [pickle.loads(path.read_bytes()) for path in Path().glob("result*")] == [unbroken] * nodes


@pytest.mark.parametrize(("name", "code"), [("TERM", 143), ("USR1", 138)])
def test_a_job_that_is_not_requeued_saves_and_fails(name, code):
    job = under_way(submit(f"{ON_MPI} chainer mpi", "--nodes=2", "--no-requeue"))
    slurm("scancel", f"--signal={name}", job)
    assert ending(job) == ("FAILED", 0, code)
    assert saved_step() >= 6 and not [*Path().glob("result*")]


def test_several_tasks_without_mpi_do_not_train_in_one_directory():
    assert ending(submit(f"srun --kill-on-bad-exit {SCRIPT} chainer", "--nodes=2"))[0] == "FAILED"
    assert "srun started 2 tasks" in Path("out").read_text()


def test_the_manuals_script_is_warned_of_its_time_limit_and_ends_on_the_same_bits():
    save_scans()
    Path("net.py").write_text(DAWDLING_MODEL)
    Path(".venv").symlink_to(sys.prefix)
    small = "--epochs 2 --model net.py:build --batch-size 8 --threads 1"
    script = re.search(r"#!/bin/bash\n.*?(?=```)", (ROOT / "docs/slurm.md").read_text(), re.S)[0]
    script = script.replace("--epochs 200", f"{small} --fresh")
    job = submit(script, "--ntasks-per-node=1", "--gpus-per-node=1")  # ranks are slow to start
    done = command(*f"train --images images --labels labels -o whole {small} --devices 0".split())
    assert done.returncode == 0, done.stderr
    slurm("scontrol", "update", f"job={under_way(job)}", "TimeLimit=5")  # Slurm looks twice a minute
    wait_until(lambda: "requeue job" in Path("out").read_text())
    slurm("scontrol", "update", f"job={job}", "TimeLimit=60")
    assert ending(job) == ("COMPLETED", 1, 0) and "continuing the run in model" in Path("out").read_text()
    np.testing.assert_equal(*(read_checkpoint(Path(run, "last.npz")).weights for run in ("model", "whole")))
    records = [
        map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()) for run in ("model", "whole")
    ]
    scores = [[(each["loss"], each["val_loss"]) for each in run] for run in records]
    assert scores[0] == scores[1] and len(scores[0]) == 2
