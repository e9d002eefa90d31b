"""Signals that stop a run, and what a Slurm job does about them. tests/slurm has a real Slurm."""

import faulthandler
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from gpujobs import GpujobsError, InputError, train_multi
from gpujobs.log import checkpoint
from gpujobs.training import batch_job
from tests.training.cases import (
    Interrupted,
    batches,
    bits,
    cpus,
    noisy_run,
    samples,
    saved_step,
    shuffled,
    unbroken,
)

warn = partial(signal.raise_signal, signal.SIGUSR1)


@pytest.fixture(autouse=True)
def job(monkeypatch):
    """Job 7, with an scontrol that only notes its arguments. Calling this begins the job's next attempt."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def begin(restarts):
        os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(restarts))
        monkeypatch.setattr(batch_job, "_has_saved_steps", False)
        monkeypatch.setattr(batch_job, "_fresh_starts", Counter())

    begin(0)
    yield begin
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)


def stopped(kit, fault, code=138, place=(1, 2), devices=1, **options):
    with pytest.raises(SystemExit, match=str(code)):
        noisy_run(kit, cpus(devices), loader=Interrupted(shuffled(), *place, fault), run_dir="run", **options)


def test_a_warning_that_comes_again_during_the_save_requeues_once_and_fresh_deletes_only_once(
    any_kit, job, monkeypatch
):
    def write(*args, whole=checkpoint.write_checkpoint):
        warn(), signal.raise_signal(signal.SIGTERM), whole(*args)

    def first_warning():
        patch.setattr(checkpoint, "write_checkpoint", write)
        warn()

    os.environ.update(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0")
    with monkeypatch.context() as patch:
        stopped(any_kit, first_warning, fresh=True)
    assert (saved_step(), Path("asked").read_text()) == (6, "requeue 7_0\n")
    warn()  # as when a rank's own comes after that of another

    job(restarts=1)
    assert noisy_run(any_kit, cpus(1), seed=5, run_dir="run", fresh=True) == unbroken(any_kit)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    job(restarts=2)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="another of its trainings"):
        patch.setattr(sys, "argv", ["other.py"])
        noisy_run(any_kit, cpus(1), run_dir="run", fresh=True)
    job(restarts=3)
    os.environ["SLURM_ARRAY_TASK_ID"] = "1"
    stopped(any_kit, warn, place=(0, 1), fresh=True)
    assert saved_step() == 1


def test_a_job_is_requeued_only_after_a_warning_and_with_new_steps_saved(any_kit, job, monkeypatch, capfd):
    stopped(any_kit, warn, place=(0, 0))
    assert "not requeued, since it has saved no step" in capfd.readouterr().err
    stopped(any_kit, partial(signal.raise_signal, signal.SIGTERM), 143)

    def fill_the_disk():
        monkeypatch.setattr(checkpoint, "write_checkpoint", lambda *_: Path("/dev/full").write_text("."))
        warn()

    with pytest.raises(GpujobsError, match="can't save"):
        stopped(any_kit, fill_the_disk, place=(1, 3))
    assert saved_step() == 6 and not Path("asked").exists()


def test_the_programs_own_handlers_count_and_the_workers_outlive_the_warning(any_kit, capfd):
    def warn_all():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):  # an earlier test's may just be ending
                if "forkserver" in " ".join(process.cmdline()):
                    process.send_signal(signal.SIGUSR1)
        warn(), signal.raise_signal(signal.SIGUSR2)

    seen = []
    signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    faulthandler.register(signal.SIGUSR2, file=2)
    try:
        assert noisy_run(any_kit, cpus(2), loader=Interrupted(shuffled(), 1, 2, warn_all)) == unbroken(
            any_kit
        )
    finally:
        faulthandler.unregister(signal.SIGUSR2)
    printed = capfd.readouterr().err
    assert seen == [signal.SIGUSR1] and "in warn_all" in printed and "carrying on" not in printed


def test_a_signal_does_not_cut_on_epoch_short(any_kit):
    def run(name, fault=int):
        def halve_the_rate(record):
            fault()
            any_kit.set_rate(optimizer, 0.1 / 2 ** (record["epoch"] + 1))

        optimizer = any_kit.sgd(model := any_kit.net())
        train_multi(
            batches(4), cpus(1), 2, model=model, optimizer=optimizer, on_epoch=halve_the_rate, run_dir=name
        )
        return bits(any_kit.weights(model))

    with pytest.raises(SystemExit, match="143"):
        run("run", partial(signal.raise_signal, signal.SIGTERM))
    assert saved_step() == 1 and run("run") == run("whole")


def test_the_average_strategy_stops_where_it_averages(any_kit):
    average = {"strategy": "average", "sync_every": 3}
    stopped(any_kit, warn, place=(1, 1), devices=2, **average)
    assert saved_step() == 6
    assert noisy_run(any_kit, cpus(2), run_dir="run", **average) == noisy_run(any_kit, cpus(2), **average)


def test_a_data_loaders_workers_that_die_of_the_signal_cost_no_step():
    torch = pytest.importorskip("torch")
    from tests.training import torch_kit

    def terminate_all(record):
        if record["step"] == 3:
            (worker,) = loader._iterator._workers
            # From another process, as the workers leave quietly at their parent's signal.
            psutil.Popen(["sh", "-c", f"kill {worker.pid}"]).wait()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
            signal.raise_signal(signal.SIGTERM)

    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, samples(40)))
    loader = torch.utils.data.DataLoader(data, 4, num_workers=1, persistent_workers=True)
    with pytest.raises(SystemExit, match="143"):
        train_multi(loader, cpus(1), 1, model=torch_kit.net(), on_step=terminate_all, run_dir="run")
    signal.raise_signal(signal.SIGCHLD)  # as any process does that ends on the way out
    loader._iterator._shutdown_workers()
    assert saved_step() == 3


def test_two_tasks_of_one_srun_cannot_share_a_run_directory(any_kit):
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_ID="0", SLURM_PROCID="0")
    with batch_job.only_task("run"):
        os.environ["SLURM_PROCID"] = "1"
        with pytest.raises(InputError, match=r'srun started 2 tasks.*cluster="mpi"'):
            noisy_run(any_kit, cpus(1), run_dir="run")
        assert noisy_run(any_kit, cpus(1), run_dir="its own") == unbroken(any_kit)
    assert not [*Path().glob("*/.gpujobs.task*")]
