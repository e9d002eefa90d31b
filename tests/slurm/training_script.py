"""A user's script: `python -m tests.slurm.training_script KIT [mpi]`.

It dawdles from the middle of an epoch on, until its job has been requeued `STOPS` times.
"""

import os
import pickle
import sys
import time
from importlib import import_module
from pathlib import Path

from gpujobs.loaders import ArrayLoader, prefetch
from tests.training.cases import cpus, noisy_run, samples


def dawdle(record):
    taken.append(record)
    if len(taken) >= 6 and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < int(os.environ["STOPS"]):
        Path("under way").write_text(os.environ.get("SLURM_RESTART_COUNT", "0"))
        time.sleep(1)


def run(kit, devices, **options):
    """Either loader has a process of its own, which Slurm signals too."""
    x, y = samples(240)
    if kit == "torch":
        from torch.utils.data import DataLoader

        loader = DataLoader(list(zip(x.astype("float32"), y, strict=True)), 6, shuffle=True, num_workers=1)
    else:
        loader = prefetch(ArrayLoader(x, y, minibatch=6, seed=1))
    return noisy_run(import_module(f"tests.training.{kit}_kit"), devices, loader=loader, **options)


if __name__ == "__main__":
    taken, cluster = [], "mpi" if "mpi" in sys.argv else None
    result = run(
        sys.argv[1], cpus(1 if cluster else 2), cluster=cluster, run_dir="run", fresh=True, on_step=dawdle
    )
    Path(f"result{os.environ['SLURM_PROCID']}").write_bytes(pickle.dumps(result))
