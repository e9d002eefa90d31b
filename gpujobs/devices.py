"""From the user's device list to one placement per worker. Nothing here starts CUDA."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpujobs.errors import DeviceError, require, whole_number

DeviceList = Iterable[int | str] | int | str | None

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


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
    card: str
    """The worker's `CUDA_VISIBLE_DEVICES`: empty on a CPU, equal for workers that share a card."""
    threads: int

    @property
    def label(self) -> str:
        """How messages and summaries name the worker."""
        kind = f"gpu {self.device.id}" if self.device.is_gpu else "cpu"
        return f"worker {self.rank} ({kind})"

    def environment(self) -> dict[str, str]:
        """The variables that confine a process to this placement."""
        threads = dict.fromkeys((*THREAD_VARIABLES, "GPUJOBS_CORES"), str(self.threads))
        return {"CUDA_VISIBLE_DEVICES": self.card, **threads}


_current: Device | None = None


def current_device() -> Device:
    """The device of the worker in which this is called."""
    if _current is None:
        raise DeviceError("current_device() was called outside a gpujobs worker")
    return _current


def set_current_device(device: Device) -> None:
    global _current
    _current = device


def place(device_list: DeviceList, *, per_device: int = 1, threads: int | None = None) -> list[Placement]:
    """Resolve a device list, saying so on stderr if CPU workers stand in for GPUs."""
    per_device = whole_number("per_device", per_device)
    entries = None if device_list is None else parse_entries(device_list)
    wants_gpu = entries is None or any(entry != "cpu" for entry in entries)
    cards = visible_cards() if wants_gpu else []
    if entries is None:
        entries = list(range(len(cards) or usable_cores()))
    entries = entries * per_device
    share = thread_share(len(entries)) if threads is None else whole_number("threads", threads)
    if wants_gpu and not cards:
        _fall_back(len(entries))
    chosen = [_card(entry, cards) for entry in entries]
    return [
        Placement(rank, Device(entry, bool(card)), card, share)
        for rank, (entry, card) in enumerate(zip(entries, chosen, strict=True))
    ]


def parse_entries(device_list: Iterable[int | str] | int | str) -> list[int | str]:
    """Check a device list; digits typed as text become integers."""
    items = (
        device_list
        if isinstance(device_list, Iterable) and not isinstance(device_list, str)
        else [device_list]
    )
    words = [word for item in items for word in str(item).replace(",", " ").lower().split()]
    if not words:
        raise DeviceError("the device list is empty; leave it out to use every device")
    for word in words:
        if word != "cpu" and not word.isdecimal():
            raise DeviceError(f"{word!r} is not a device; give GPU numbers such as 0 1, or 'cpu'")
    return [word if word == "cpu" else int(word) for word in words]


def _card(entry: int | str, cards: list[str]) -> str:
    if isinstance(entry, str) or not cards:
        return ""
    if entry >= len(cards):
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = f" (counted within CUDA_VISIBLE_DEVICES={mask})" if mask else ""
        existing = " ".join(map(str, range(len(cards))))
        raise DeviceError(f"there is no GPU {entry}; the visible ones are {existing}{within}")
    return cards[entry]


def _fall_back(workers: int) -> None:
    if os.environ.get("GPUJOBS_REQUIRE_GPU", "0") not in ("", "0"):
        raise DeviceError("no GPU is visible, and one is required; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    print(f"gpujobs: no GPU is visible; using {workers} CPU worker{'s' * (workers != 1)}", file=sys.stderr)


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


def visible_cards() -> list[str]:
    """Each visible GPU, as the value of `CUDA_VISIBLE_DEVICES` that selects it alone."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask == "":
        return []
    with nvml() as library:
        count = library.nvmlDeviceGetCount() if library else 0
        if mask is None or not count:
            # By UUID, because CUDA may number the cards in another order than nvidia-smi does.
            return [library.nvmlDeviceGetUUID(library.nvmlDeviceGetHandleByIndex(i)) for i in range(count)]
    cards = []
    for word in map(str.strip, mask.split(",")):
        if not (word.startswith(("GPU-", "MIG-")) or (word.isdecimal() and int(word) < count)):
            break  # CUDA too stops at the first entry that names no card
        cards.append(word)
    return cards


def thread_share(workers: int) -> int:
    """Threads for each of `workers`: the user's `OMP_NUM_THREADS`, else an even share of the cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    set_by_us = asked == os.environ.get("GPUJOBS_CORES")
    if asked.isdecimal() and int(asked) > 0 and not set_by_us:
        return int(asked)
    return max(1, usable_cores() // workers)


def usable_cores() -> int:
    """The cores that affinity, cgroup quotas and an enclosing gpujobs worker allow."""
    limits = [len(os.sched_getaffinity(0))]
    if (enclosing := os.environ.get("GPUJOBS_CORES", "")).isdecimal():
        limits.append(int(enclosing))
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other cgroup version, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    limits.append(math.ceil(quota / period))
    return max(1, min(limits))


def usable_memory() -> int:
    """The bytes of host memory that are free for us, within any cgroup limit (as Slurm sets)."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold a limit."""
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))
