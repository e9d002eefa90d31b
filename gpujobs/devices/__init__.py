"""From the user's device list to one placement per worker. Nothing here starts CUDA."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpujobs.devices.gpus import gpu_state, visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import DeviceError, require, whole_number
from gpujobs.text import counted, note

DeviceList = Iterable[int | str] | int | str | None

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
PLACEMENT_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPUJOBS_CORES", "GPUJOBS_RESERVED", *THREAD_VARIABLES)
MOST_WORKERS = 4096


class Device(str):
    """A worker's device as its frameworks name it: `"cuda:0"` or `"cpu"`."""

    id: int | str
    """The entry in the device list."""
    is_gpu: bool

    def __new__(cls, id: int | str = "cpu", is_gpu: bool = False) -> "Device":
        device = super().__new__(cls, "cuda:0" if is_gpu else "cpu")
        device.id = id
        device.is_gpu = is_gpu
        return device

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.id, self.is_gpu)

    def __int__(self) -> int:
        return 0 if self.is_gpu else -1

    @property
    def xp(self) -> Any:
        """The device's array library: `cupy` or `numpy`."""
        if self.is_gpu:
            return require("cupy", "cuda13", "using a GPU (take the extra cuda12 for CUDA 12)")
        import numpy

        return numpy


@dataclass(frozen=True)
class Placement:
    """Where one worker runs."""

    rank: int
    device: Device
    gpu: str
    """The worker's `CUDA_VISIBLE_DEVICES`: empty on a CPU, equal for workers that share a GPU."""
    threads: int
    host: str = ""
    """Its machine, on a cluster."""
    claim: str = ""
    """The name of the reservation that covers its GPU, which calls from inside its jobs don't wait for."""

    @property
    def label(self) -> str:
        """How messages and summaries name the worker."""
        kind = f"gpu {self.device.id}" if self.device.is_gpu else "cpu"
        return f"worker {self.rank} ({kind}{self.host and f' on {self.host}'})"

    def environment(self) -> dict[str, str]:
        """The variables that confine a process to this placement."""
        threads = dict.fromkeys((*THREAD_VARIABLES, "GPUJOBS_CORES"), str(self.threads))
        claim = {"GPUJOBS_RESERVED": self.claim} if self.claim else {}
        return {"CUDA_VISIBLE_DEVICES": self.gpu, **threads, **claim}


_current: Device | None = None


def current_device() -> Device:
    """The device of the worker in which this is called."""
    if _current is None:
        raise DeviceError("current_device() was called outside a gpujobs worker")
    return _current


def set_current_device(device: Device) -> None:
    global _current
    _current = device


def place(
    device_list: DeviceList,
    *,
    per_device: int = 1,
    threads: int | None = None,
    gpus_per_job: int = 1,
    most_workers: int | None = None,
) -> list[Placement]:
    """Resolve a device list, saying so on stderr if CPU workers stand in for GPUs.

    It reserves nothing, and takes `free` for any GPUs. Whoever starts workers calls `reserved` instead.
    """
    per_device = whole_number("per_device", per_device)
    gpus_per_job = whole_number("gpus_per_job", gpus_per_job)
    entries, gpus = _choose(device_list, most_workers or max(usable_cores(), gpus_per_job))
    wants_gpu = any(entry != "cpu" for entry in entries)
    if (workers := len(entries) // gpus_per_job * per_device) > MOST_WORKERS:
        raise DeviceError(f"{workers:,} workers are too many for one machine; the limit is {MOST_WORKERS:,}")
    resolved = [_resolve(group, gpus) for group in _groups(entries, gpus_per_job)] * per_device
    resolved = resolved[:most_workers]
    share = thread_share(len(resolved)) if threads is None else whole_number("threads", threads)
    if wants_gpu and not gpus and gpu_required():
        raise DeviceError("no GPU is visible, and one is required; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if wants_gpu and not gpus:
        note(f"no GPU is visible; using {counted(len(resolved), 'CPU workers')}")
    return [Placement(rank, device, gpu, share) for rank, (device, gpu) in enumerate(resolved)]


def _choose(device_list: DeviceList, cpu_workers: int) -> tuple[list[int | str], list[str]]:
    """A device list's entries, and the visible GPUs that those count."""
    words = device_words(device_list)
    count = free_count(words)
    entries = parse_entries(words) if words is not None and count is None else None
    gpus = visible_gpus() if entries is None or any(entry != "cpu" for entry in entries) else []
    return entries or list(range(count or len(gpus) or min(cpu_workers, MOST_WORKERS + 1))), gpus


def free_count(words: list[str] | None) -> int | None:
    """The N of `free:N`, zero for `free`, and None for any other list."""
    if not words or not any(word.startswith("free") for word in words):
        return None
    if not (found := re.fullmatch(r"free(?::([1-9]\d{0,2}))?", " ".join(words))):
        raise DeviceError(f"{' '.join(words)!r} is not a device list; give free or free:2 alone")
    return int(found[1] or 0)


def listed_gpus(words: list[str] | None) -> list[str]:
    """The GPUs that a list stands for just now, without waiting for any."""
    if free_count(words) is not None:
        return [gpu for gpu in visible_gpus() if gpu_state(gpu).free]
    entries, gpus = _choose(words, 1)
    return [_gpu(entry, gpus) for entry in entries]


def _groups(entries: list[int | str], size: int) -> list[list[int | str]]:
    """The entries of the device list that each worker gets."""
    groups = [entries[start : start + size] for start in range(0, len(entries) - size + 1, size)]
    if not groups:
        raise DeviceError(f"each job needs {size} GPUs, and the device list has {len(entries)}")
    if spare := entries[len(groups) * size :]:
        note(f"jobs take {size} devices each, which leaves {' '.join(map(str, spare))} unused")
    return groups


def _resolve(group: list[int | str], gpus: list[str]) -> tuple[Device, str]:
    """One worker's device, and its `CUDA_VISIBLE_DEVICES`."""
    chosen = [_gpu(entry, gpus) for entry in group]
    name = group[0] if len(group) == 1 else ",".join(map(str, group))
    if any(chosen) and len(set(filter(None, chosen))) < len(group):
        raise DeviceError(f"a job would get the devices {name}, which are not {len(group)} different GPUs")
    return Device(name, all(chosen)), ",".join(filter(None, chosen))


def device_words(device_list: DeviceList) -> list[str] | None:
    """The same list, in a form that can be read more than once."""
    if device_list is None:
        return None
    listed = isinstance(device_list, Iterable) and not isinstance(device_list, str)
    items: Any = device_list if listed else [device_list]
    return [word for item in items for word in str(item).replace(",", " ").lower().split()]


def parse_entries(device_list: Iterable[int | str] | int | str) -> list[int | str]:
    """Check a device list; digits typed as text become integers."""
    words = device_words(device_list)
    if not words:
        raise DeviceError("the device list is empty; leave it out to use every device")
    for word in words:
        if word != "cpu" and not word.isdecimal():
            raise DeviceError(f"{word!r} is not a device; give GPU numbers such as 0 1, or 'cpu'")
    return [word if word == "cpu" else int(word) for word in words]


def _gpu(entry: int | str, gpus: list[str]) -> str:
    if isinstance(entry, str) or not gpus:
        return ""
    if entry >= len(gpus):
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = f" (counted within CUDA_VISIBLE_DEVICES={mask})" if mask else ""
        existing = " ".join(map(str, range(len(gpus))))
        raise DeviceError(f"there is no GPU {entry}; the visible ones are {existing}{within}")
    return gpus[entry]


def gpu_required() -> bool:
    return os.environ.get("GPUJOBS_REQUIRE_GPU", "0") not in ("", "0")


def thread_share(workers: int) -> int:
    """Threads for each of `workers`: the user's `OMP_NUM_THREADS`, else an even share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    set_by_us = asked == os.environ.get("GPUJOBS_CORES")
    if asked.isdecimal() and int(asked) > 0 and not set_by_us:
        return int(asked)
    return max(1, usable_cores() // workers)
