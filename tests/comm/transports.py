"""Each way to connect ranks, behind one call."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pytest

import gpujobs
from tests.support import ROOT

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@dataclass(frozen=True)
class Transport:
    devices: list
    carrier: str
    """What must carry the large arrays that lie on the ranks' own device."""
    gpus: str | None = None
    mpi: bool = False

    def launch(self, f, *args):
        """`launch`'s list or error, which under MPI every rank must have got."""
        if not self.mpi:
            return gpujobs.launch(f, self.devices, args)
        finished = mpiexec(len(self.devices), f, self.devices, args)
        assert finished.returncode == 0, finished.stderr
        outcomes = [pickle.loads(Path(f"rank{i}").read_bytes()) for i in range(len(self.devices))]
        assert len({repr(outcome) for outcome in outcomes}) == 1
        result, cause = outcomes[0]
        if isinstance(result, Exception):
            raise result from cause
        return result


def mpiexec(ranks, *arguments):
    """Run `launch(*arguments, cluster="mpi")`. Each rank leaves its outcome in the file `rankN`."""
    pytest.importorskip("mpi4py")
    Path("arguments").write_bytes(cloudpickle.dumps(arguments))
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
    return subprocess.run(
        [MPIEXEC, "-n", str(ranks), sys.executable, "-m", "tests.comm.mpi_rank"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


HOST = {
    "shared memory": Transport(["cpu"] * 3, "SharedMemoryTransport"),
    "mpi": Transport(["cpu"] * 3, "MpiTransport", mpi=True),
}
SIMULATED = {
    "simulated nccl": Transport([0, 1, 2], "NcclTransport", "simulated"),
    "simulated nccl under mpi": Transport([2, 0, 3], "NcclTransport", "simulated", mpi=True),
    "simulated shared GPU": Transport([1, 1, 0], "SharedMemoryTransport", "simulated"),
}
REAL = {
    "nccl": Transport([0, 1], "NcclTransport", "real"),
    "nccl on three GPUs": Transport([0, 1, 2], "NcclTransport", "real"),
    "nccl under mpi": Transport([0, 1], "NcclTransport", "real", mpi=True),
    "shared GPU": Transport([0, 0, 0], "SharedMemoryTransport", "real"),
}
