"""The script that `transports.mpiexec` starts."""

import pickle
from pathlib import Path

import cloudpickle
from mpi4py import MPI

import gpujobs

try:
    outcome = gpujobs.launch(*pickle.loads(Path("arguments").read_bytes()), cluster="mpi"), None
except gpujobs.GpujobsError as error:
    outcome = error, error.__cause__
Path(f"rank{MPI.COMM_WORLD.rank}").write_bytes(cloudpickle.dumps(outcome))
