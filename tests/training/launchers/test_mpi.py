"""Training under a real `mpiexec`. One job for each framework serves all the assertions."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from gpujobs import InputError, JobError
from tests.comm.transports import MPIEXEC
from tests.support import ROOT
from tests.training.cases import Interrupted, cpus, noisy_run, saved_step, shuffled

pytest.importorskip("mpi4py")


def stop():
    raise KeyboardInterrupt


def test_ranks_give_the_local_bits_continue_both_ways_and_fail_together(kit):
    ranks = 2 if kit.NAME == "torch" else 3  # each rank takes seconds to import PyTorch
    local = noisy_run(kit, cpus(3))
    with pytest.raises(KeyboardInterrupt):
        noisy_run(kit, cpus(2), loader=Interrupted(shuffled(), 1, 1, stop), run_dir="begun locally")
    command = [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "tests.training.mpi_rank", kit.NAME]
    os.environ.pop("SLURM_JOB_ID", None)  # or the warning would requeue the job that runs these tests
    job = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr

    average = noisy_run(kit, cpus(ranks), strategy="average", sync_every=2)
    fine_tuned = None
    if kit.NAME == "torch":
        from tests.training import text_kit

        fine_tuned = text_kit.short_run(cpus(1), text_kit.lora(dropout=0.2))
    for rank in range(ranks):
        outcomes = pickle.loads(Path(f"rank{rank}").read_bytes())
        assert outcomes["whole"] == outcomes["continued"] == outcomes["readers"] == outcomes["apart"] == local
        assert outcomes["average"] == average
        assert outcomes["fine-tuned"] == fine_tuned
        assert isinstance(outcomes["stopped"], KeyboardInterrupt)
        assert outcomes["warned"].code == 138
        assert isinstance(failure := outcomes["failure"], JobError)
        assert f"step 0 failed on worker {ranks - 1} (cpu): ZeroDivisionError" in str(failure)
        assert "in fails_on_the_last_rank" in failure.traceback
        for name, message in ("empty", "is empty"), ("devices", "has 4 entries"), ("async", "one machine"):
            assert isinstance(outcomes[name], InputError) and message in str(outcomes[name])
    assert job.stderr.count("continuing the run in begun locally after 5 steps") == 1
    assert "this process makes" not in job.stderr
    assert len(Path("whole/metrics.jsonl").read_text().splitlines()) == 3
    assert noisy_run(kit, cpus(2), seed=9, run_dir="begun under mpi") == local
    assert 0 < saved_step() <= 4 and noisy_run(kit, cpus(1), run_dir="run") == local


def test_a_rank_that_is_stopped_before_the_ranks_have_met_ends_the_others():
    script = """
import signal, gpujobs
from gpujobs.comm import mpi
from gpujobs.scheduler.workers.signals import exit_on_sigterm
if mpi.world_rank():
    mpi.check_launcher = lambda size: signal.raise_signal(signal.SIGTERM)
with exit_on_sigterm():
    gpujobs.launch(print, cluster="mpi")
"""
    assert subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], capture_output=True).returncode
