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
    """A visible GPU as NVML sees it now. What the driver won't tell, such as a MIG's load, is None."""

    index: int
    uuid: str
    name: str | None
    used: int | None
    total: int | None
    load: int | None
    pids: tuple[int, ...] | None
    """The processes that compute on it, this one apart. A container sees none, or the host's numbers."""
    has_caller: bool = False

    @property
    def free(self) -> bool:
        return self.empty and (self.load or 0) <= IDLE_LOAD

    @property
    def empty(self) -> bool:
        """Free but for its load, which is an average, and so lags behind the end of a job."""
        known = self.used is not None or self.pids is not None
        return known and (self.used or 0) <= IDLE_BYTES and not self.pids


def gpu_states() -> list[GpuState]:
    gpus = visible_gpus()
    if not gpus:
        return []
    with nvml():  # so that it starts once for all the queries
        return [gpu_state(gpu, index) for index, gpu in enumerate(gpus)]


def gpu_state(gpu: str, index: int = 0) -> GpuState:
    memory, rates = _query(gpu, "MemoryInfo"), _query(gpu, "UtilizationRates")
    running = _query(gpu, "ComputeRunningProcesses")
    return GpuState(
        index,
        gpu_uuid(gpu),
        _query(gpu, "Name"),
        memory and memory.used,
        memory and memory.total,
        rates and rates.gpu,
        None if running is None else tuple(each.pid for each in running if each.pid != os.getpid()),
        any(each.pid == os.getpid() for each in running or ()),
    )


def gpu_uuid(gpu: str) -> str:
    """A name that is equal only for the same GPU. A launcher may show every process its own as number 0."""
    return str(_query(gpu, "UUID") or gpu)


def _query(gpu: str, what: str) -> Any:
    """One fact about the GPU with this number or UUID, or None if the driver doesn't tell it."""
    with nvml() as library:
        if library:
            with suppress(library.NVMLError):
                return getattr(library, f"nvmlDeviceGet{what}")(_handle(library, gpu))
    return None


def _handle(library: Any, gpu: str) -> Any:
    if gpu.isdecimal():
        return library.nvmlDeviceGetHandleByIndex(int(gpu))
    try:
        return library.nvmlDeviceGetHandleByUUID(gpu)
    except library.NVMLError:  # CUDA takes the beginning of a UUID too, and NVML doesn't
        uuids = (_uuid(library, index) or "" for index in range(library.nvmlDeviceGetCount()))
        if len(matches := [uuid for uuid in uuids if uuid.startswith(gpu)]) != 1:
            raise
        return library.nvmlDeviceGetHandleByUUID(matches[0])


def pci_address(uuid: str) -> str:
    with nvml() as library:
        return library.nvmlDeviceGetPciInfo(library.nvmlDeviceGetHandleByUUID(uuid)).busId


def lowest_compute_capability() -> int:
    """The major version of the oldest GPU of this machine."""
    with nvml() as library:
        handles = map(library.nvmlDeviceGetHandleByIndex, range(library.nvmlDeviceGetCount()))
        return int(min(library.nvmlDeviceGetCudaComputeCapability(handle)[0] for handle in handles))


def driver_version() -> str | None:
    with nvml() as library:
        if not library:
            return None
        major, minor = divmod(library.nvmlSystemGetCudaDriverVersion(), 1000)
        return f"{library.nvmlSystemGetDriverVersion()} (CUDA {major}.{minor // 10})"
