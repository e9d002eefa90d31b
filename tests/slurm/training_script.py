"""A user's script: `python -m tests.slurm.training_script [mpi]`. It dawdles until it has been requeued."""

import os
import pickle
import sys
import time
from pathlib import Path

import torch

from tests.training import torch_kit
from tests.training.cases import cpus, noisy_run, samples


def dawdle(record):
    if record["step"] >= 6 and "SLURM_RESTART_COUNT" not in os.environ:
        Path("under way").touch()
        time.sleep(1)


def run(**options):
    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, samples(67)))
    data.tensors = data.tensors[0].float(), data.tensors[1]
    loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=1)
    return noisy_run(torch_kit, loader=loader, **options)


if __name__ == "__main__":
    where = {"cluster": "mpi", "devices": cpus(1)} if "mpi" in sys.argv else {"devices": cpus(2)}
    result = run(run_dir="run", fresh=True, on_step=dawdle, **where)
    Path(f"result{os.environ['SLURM_PROCID']}").write_bytes(pickle.dumps(result))
