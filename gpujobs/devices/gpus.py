"""What NVML knows of this machine's GPUs. Nothing here starts CUDA."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpujobs.text import note

_note_once = cache(note)

IDLE_BYTES, IDLE_LOAD = 1_500_000_000, 10
"""What the driver and a desktop may take of a GPU that still counts as free."""


@contextmanager
def nvml() -> Iterator[Any]:
    """NVIDIA's management library, started; or None where there is no driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()


def visible_gpus() -> list[str]:
    """Each visible GPU, as the value of `CUDA_VISIBLE_DEVICES` that selects it alone."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask == "":
        return []
    with nvml() as library:
        count = library.nvmlDeviceGetCount() if library else 0
        if mask is None or not count:
            # By UUID, because CUDA may number the GPUs in another order than nvidia-smi does.
            return [uuid for index in range(count) if (uuid := _uuid(library, index))]
    gpus = []
    for word in map(str.strip, mask.split(",")):
        if not (word.startswith(("GPU-", "MIG-")) or (word.isdecimal() and int(word) < count)):
            break  # CUDA too stops at the first entry that names no GPU
        gpus.append(word)
    return gpus


def _uuid(library: Any, index: int) -> str | None:
    try:
        return str(library.nvmlDeviceGetUUID(library.nvmlDeviceGetHandleByIndex(index)))
    except library.NVMLError as error:  # as when a GPU has fallen off the bus
        _note_once(f"nvidia-smi's GPU {index} is left out ({error}), and those after it move down one number")
        return None


@dataclass(frozen=True)
class GpuState:
    """A visible GPU as NVML sees it now. What the driver won't tell, as of a MIG slice's load, is None."""

    index: int
    uuid: str
    name: str | None
    used: int | None
    total: int | None
    load: int | None
    processes: int | None
    """How many processes compute on it, this one apart. In a container, those outside are not seen."""

    @property
    def free(self) -> bool:
        known = self.used is not None or self.processes is not None
        quiet = (self.used or 0) <= IDLE_BYTES and (self.load or 0) <= IDLE_LOAD
        return known and quiet and not self.processes


def gpu_states() -> list[GpuState]:
    gpus = visible_gpus()
    if not gpus:
        return []
    with nvml() as library:
        return [_gpu_state(library, index, gpu) for index, gpu in enumerate(gpus)]


def _gpu_state(library: Any, index: int, gpu: str) -> GpuState:
    def ask(question: str, subject: Any) -> Any:
        with suppress(library.NVMLError):
            return None if subject is None else getattr(library, f"nvmlDeviceGet{question}")(subject)
        return None

    handle = ask("HandleByIndex", int(gpu)) if gpu.isdecimal() else ask("HandleByUUID", gpu)
    memory, rates = ask("MemoryInfo", handle), ask("UtilizationRates", handle)
    running = ask("ComputeRunningProcesses", handle)
    return GpuState(
        index,
        ask("UUID", handle) or gpu,
        ask("Name", handle),
        memory and memory.used,
        memory and memory.total,
        rates and rates.gpu,
        None if running is None else sum(process.pid != os.getpid() for process in running),
    )
