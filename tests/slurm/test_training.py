"""Training in batch jobs that are warned, stopped and requeued."""

import json
import os
import pickle
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from gpujobs.log.checkpoint import read_checkpoint
from tests.autotrain.scans import save_scans
from tests.slurm.conftest import slurm
from tests.support import ROOT, command, wait_until
from tests.training.cases import cpus, saved_step

SCRIPT = f"{sys.executable} -m tests.slurm.training_script"
ON_MPI = f"srun --mpi=pmi2 --kill-on-bad-exit {SCRIPT} mpi"
DAWDLING_MODEL = """
import os, time, torch
class Net(torch.nn.Conv2d):
    def forward(self, x):
        if os.path.exists("model/best.npz") and "SLURM_RESTART_COUNT" not in os.environ:
            open("under way", "w").close()
            time.sleep(1)
        return super().forward(x)
build = lambda: Net(1, 3, 3, padding=1)
"""


@pytest.fixture(autouse=True)
def importable_tests(own_slurm, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@cache
def unbroken():
    from tests.slurm.training_script import run

    return run(devices=cpus(1))


def submit(script, *options):
    Path("job.sh").write_text(script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
    return slurm("sbatch", "--parsable", "-o", "out", "--open-mode=append", *options, "job.sh").strip()


def under_way(job):
    wait_until(lambda: Path("under way").exists() or not slurm("squeue", "-h"))
    assert Path("under way").exists(), Path("out").read_text()
    return job


def ending(job):
    """The job's state, its restarts and its exit code."""
    wait_until(lambda: not slurm("squeue", "-h"))
    print(Path("out").read_text())
    fields = dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job)))
    return fields["JobState"], int(fields["Restarts"]), int(fields["ExitCode"].partition(":")[0])


def assert_continued_to_the_same_bits(ranks):
    steps = re.findall(r"continuing the run in run after (\d+) steps", Path("out").read_text())
    assert len(steps) == 1 and int(steps[0]) >= 6
    assert [pickle.loads(path.read_bytes()) for path in Path().glob("result*")] == [unbroken()] * ranks


@pytest.mark.parametrize(
    ("script", "nodes", "stop"),
    [
        (ON_MPI, 2, "scancel --signal=USR1"),
        (ON_MPI, 2, "scontrol requeue"),
        (f"srun {SCRIPT}", 1, "scancel --signal=USR1"),
        (f"exec {SCRIPT}", 1, "scancel --batch --signal=USR1"),
        (f"exec {SCRIPT}", 1, "scontrol requeue"),
    ],
    ids=["mpi warned", "mpi requeued", "srun warned", "batch warned", "batch requeued"],
)
def test_a_requeued_job_ends_on_the_bits_of_an_unbroken_run(script, nodes, stop):
    job = under_way(submit(script, f"--nodes={nodes}"))
    slurm(*stop.split(), job)
    assert ending(job) == ("COMPLETED", 1, 0)
    assert_continued_to_the_same_bits(nodes)


@pytest.mark.parametrize(("name", "code"), [("TERM", 143), ("USR1", 138)])
def test_a_job_that_is_not_requeued_saves_and_fails(name, code):
    job = under_way(submit(ON_MPI, "--nodes=2", "--no-requeue"))
    slurm("scancel", f"--signal={name}", job)
    assert ending(job) == ("FAILED", 0, code)
    assert saved_step() >= 6 and not [*Path().glob("result*")]


def test_several_tasks_without_mpi_do_not_train_in_one_directory():
    assert ending(submit(f"srun --kill-on-bad-exit {SCRIPT}", "--nodes=2"))[0] == "FAILED"
    assert "srun started 2 tasks" in Path("out").read_text()


def test_the_manuals_script_is_warned_of_its_time_limit_and_ends_on_the_same_bits():
    save_scans()
    Path("net.py").write_text(DAWDLING_MODEL)
    Path(".venv").symlink_to(sys.prefix)
    small = "--epochs 2 --model net.py:build --batch-size 8 --threads 1"
    script = re.search(r"#!/bin/bash\n.*?(?=```)", (ROOT / "docs/slurm.md").read_text(), re.S)[0]
    job = under_way(submit(script.replace("--epochs 200", f"{small} --fresh")))
    slurm("scontrol", "update", f"job={job}", "TimeLimit=5")  # Slurm looks at the clock twice a minute
    wait_until(lambda: "stopped by" in (text := Path("out").read_text()) or "requeue" in text.lower())
    slurm("scontrol", "update", f"job={job}", "TimeLimit=60")
    assert ending(job) == ("COMPLETED", 1, 0) and "continuing the run in model" in Path("out").read_text()

    os.environ["SLURM_RESTART_COUNT"] = "1"
    done = command(*f"train --images images --labels labels -o whole {small} --devices 0".split())
    assert done.returncode == 0, done.stderr
    np.testing.assert_equal(*(read_checkpoint(Path(run, "last.npz")).weights for run in ("model", "whole")))
    records = [
        map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()) for run in ("model", "whole")
    ]
    scores = [[(each["loss"], each["val_loss"]) for each in run] for run in records]
    assert scores[0] == scores[1] and len(scores[0]) == 2
