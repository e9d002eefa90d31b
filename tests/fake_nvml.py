"""NVML's answers for GPUs that don't exist."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml


@dataclass
class FakeGpu:
    used: int = 500_000_000
    load: int | None = 0
    processes: list = field(default_factory=list)


def install(monkeypatch, gpus, mask=None):
    """Have this process see `GPUs`, whose UUIDs are GPU-0, GPU-1 and so on, under a mask."""

    def by_uuid(uuid):
        if not uuid.removeprefix("GPU-").isdecimal():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return int(uuid.removeprefix("GPU-"))

    def rates(index):
        if gpus[index].load is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=gpus[index].load)

    answers = {
        "Count": lambda: len(gpus),
        "HandleByIndex": lambda index: index,
        "HandleByUUID": by_uuid,
        "UUID": lambda index: f"GPU-{index}",
        "Name": lambda index: "Fake H100",
        "MemoryInfo": lambda index: SimpleNamespace(used=gpus[index].used, total=80 * 10**9),
        "UtilizationRates": rates,
        "ComputeRunningProcesses": lambda index: [SimpleNamespace(pid=pid) for pid in gpus[index].processes],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if mask is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
