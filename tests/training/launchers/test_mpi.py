"""Training under a real `mpiexec -n 3`. One job for each framework serves all the assertions."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from gpujobs import InputError, JobError
from tests.comm.transports import MPIEXEC
from tests.support import ROOT
from tests.training.cases import Interrupted, cpus, noisy_run, shuffled

pytest.importorskip("mpi4py")


def stop():
    raise KeyboardInterrupt


def test_three_ranks_give_the_local_bits_continue_both_ways_and_fail_together(kit):
    local = noisy_run(kit, cpus(3))
    with pytest.raises(KeyboardInterrupt):
        noisy_run(kit, cpus(2), loader=Interrupted(shuffled(), 1, 1, stop), run_dir="begun locally")
    command = [MPIEXEC, "-n", "3", sys.executable, "-m", "tests.training.mpi_rank", kit.NAME]
    job = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr

    average = noisy_run(kit, cpus(3), strategy="average", sync_every=2)
    for rank in range(3):
        outcomes = pickle.loads(Path(f"rank{rank}").read_bytes())
        assert outcomes["whole"] == outcomes["continued"] == local
        assert outcomes["average"] == average
        assert isinstance(outcomes["stopped"], KeyboardInterrupt)
        assert isinstance(failure := outcomes["failure"], JobError)
        assert "step 0 failed on worker 2 (cpu): ZeroDivisionError" in str(failure)
        assert "in fails_on_rank_two" in failure.traceback
        for name, message in ("empty", "is empty"), ("devices", "has 2 entries"), ("async", "one machine"):
            assert isinstance(outcomes[name], InputError) and message in str(outcomes[name])
    assert job.stderr.count("continuing the run in begun locally after 5 steps") == 1
    assert len(Path("whole/metrics.jsonl").read_text().splitlines()) == 3
    assert noisy_run(kit, cpus(2), seed=9, run_dir="begun under mpi") == local
