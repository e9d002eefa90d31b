"""NVIDIA's management library for the simulated GPUs. A handle is the GPU's number."""

import os
from pathlib import Path
from types import SimpleNamespace

_MEMORY = 16 << 30


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return "0.0"


def nvmlSystemGetCudaDriverVersion():
    return 13000


def nvmlDeviceGetCount():
    return int(os.environ["SIMULATED_GPUS"])


def nvmlDeviceGetHandleByIndex(index):
    if not 0 <= index < nvmlDeviceGetCount():
        raise NVMLError("Invalid Argument")
    return index


def nvmlDeviceGetHandleByUUID(uuid):
    return nvmlDeviceGetHandleByIndex(int(uuid.removeprefix("GPU-simulated-")))


def nvmlDeviceGetUUID(handle):
    return f"GPU-simulated-{handle}"


def nvmlDeviceGetName(handle):
    return "Simulated GPU"


def nvmlDeviceGetPciInfo(handle):
    return SimpleNamespace(busId=f"00000000:{handle:02X}:00.0")


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=_MEMORY, used=0, free=_MEMORY)


def nvmlDeviceGetComputeRunningProcesses(handle):
    """Those that a test has listed in the file named by this number, in the folder SIMULATED_PROCESSES."""
    folder = os.environ.get("SIMULATED_PROCESSES")
    listed = Path(folder, str(handle)).read_text() if folder and Path(folder, str(handle)).exists() else ""
    return [SimpleNamespace(pid=int(pid)) for pid in listed.split()]


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=0, memory=0)
