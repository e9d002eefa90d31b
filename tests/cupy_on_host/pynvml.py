"""NVIDIA's management library for the simulated GPUs. A handle is the GPU's number."""

import os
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
    return []


def nvmlDeviceGetCudaComputeCapability(handle):
    return 9, 0


def nvmlDeviceGetUtilizationRates(handle):
    return SimpleNamespace(gpu=0, memory=0)
