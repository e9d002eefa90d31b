"""The ways to connect ranks."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import pytest

from tests.support import ROOT, wait_until

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


class MpiRanks:
    """Ranks under a real mpiexec, which make one call of `launch` after another until they are closed."""

    def __init__(self, count):
        pytest.importorskip("mpi4py")
        self._log = Path("mpiexec.log").absolute()
        path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(ROOT)]))
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/test")
            listener.listen()
            command = [MPIEXEC, "-n", str(count), sys.executable, "-m", "tests.comm.mpi_rank", address]
            with open(self._log, "w") as log:
                self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stderr=log)
            self._ranks = sorted((self._accept(listener) for _ in range(count)), key=Connection.recv)

    def _accept(self, listener):
        wait_until(lambda: wait([listener], 0), self.process)
        return Connection(listener.accept()[0].detach())

    def launch(self, *arguments):
        """The list or the error of `launch(*arguments, cluster="mpi")`, which every rank must have got."""
        for rank in self._ranks:
            rank.send((os.getcwd(), cloudpickle.dumps(arguments)))
        outcomes = [rank.recv() for rank in self._ranks]
        assert len({repr(outcome) for outcome in outcomes}) == 1
        result, cause = outcomes[0]
        if isinstance(result, Exception):
            raise result from cause
        return result

    def close(self):
        """End the ranks, and return the exit code and what they have printed to stderr."""
        for rank in self._ranks:
            with rank, suppress(OSError):
                rank.send(None)
        return self.process.wait(), self._log.read_text()


@dataclass(frozen=True)
class Setup:
    devices: list
    transport: str
    """What must carry the large arrays that lie on the ranks' own device."""
    gpus: str | None = None
    mpi: bool = False


HOST = {
    "shared memory": Setup(["cpu"] * 3, "SharedMemoryTransport"),
    "mpi": Setup(["cpu"] * 3, "MpiTransport", mpi=True),
}
SIMULATED = {
    "simulated nccl": Setup([0, 1, 2], "NcclTransport", "simulated"),
    "simulated nccl under mpi": Setup([2, 0, 3], "NcclTransport", "simulated", mpi=True),
    "simulated shared GPU": Setup([1, 1, 0], "SharedMemoryTransport", "simulated"),
}
REAL = {
    "nccl": Setup([0, 1], "NcclTransport", "real"),
    "nccl on three GPUs": Setup([0, 1, 2], "NcclTransport", "real"),
    "nccl under mpi": Setup([0, 1], "NcclTransport", "real", mpi=True),
    "shared GPU": Setup([0, 0, 0], "SharedMemoryTransport", "real"),
}
