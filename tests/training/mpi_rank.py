"""What each rank of the MPI tests runs: `python -m tests.training.mpi_rank KIT`."""

import gc
import os
import pickle
import signal
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from mpi4py import MPI

from gpujobs import GpujobsError
from gpujobs.training import readers
from gpujobs.training.launchers import mpi
from tests.training.cases import Interrupted, cpus, noisy_run, shuffled

sys.modules["cupy"] = None  # no rank has a GPU, and Chainer would spend over a second importing it
gc.disable()  # which makes a framework's import faster
RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
kit = import_module(f"tests.training.{sys.argv[1]}_kit")


def stop():
    raise KeyboardInterrupt


def fails_on_the_last_rank(output, target):
    """The last piece of the first batch is the short one."""
    return 1 / 0 if len(target) == 2 else kit.cross_entropy(output, target)


def warns_the_last_rank(output, target):
    if MPI.COMM_WORLD.rank == SIZE - 1:
        signal.raise_signal(signal.SIGUSR1)
    return kit.cross_entropy(output, target)


def attempt(devices=None, **options):
    try:
        return noisy_run(kit, devices or cpus(SIZE), cluster="mpi", **options)
    except (GpujobsError, KeyboardInterrupt, SystemExit) as error:
        return error


def with_readers():
    with patch.object(readers, "LEAST_BYTES", 0):
        return attempt()


def as_on_separate_machines():
    with patch.object(mpi, "attach", side_effect=FileNotFoundError):
        return with_readers()


def fine_tuned():
    """Each rank's script makes another base, and ends with that of rank 0."""
    from tests.training import text_kit

    return text_kit.short_run(
        cpus(SIZE), text_kit.lora(seed=RANK, dropout=0.2), cluster="mpi", run_dir="lora"
    )


outcomes = {
    "fine-tuned": fine_tuned() if kit.NAME == "torch" else None,
    "readers": with_readers(),
    "apart": as_on_separate_machines(),
    "whole": attempt(seed=RANK, run_dir="whole"),  # only rank 0's initial weights count
    "continued": attempt(seed=7, run_dir="begun locally"),
    "stopped": attempt(loader=Interrupted(shuffled(), 1, 2, stop), run_dir="begun under mpi"),
    "warned": attempt(loss=warns_the_last_rank, run_dir="run"),
    "average": attempt(strategy="average", sync_every=2),
    "failure": attempt(loss=fails_on_the_last_rank),
    "empty": attempt(validate=[]),
    "devices": attempt(cpus(4)),
    "async": attempt(strategy="async"),
}
Path(f"rank{RANK}").write_bytes(pickle.dumps(outcomes))
MPI.Finalize()
os._exit(0)  # tearing a framework down takes longer than the runs above
