"""From the user's device list to one placement per worker. Nothing here starts CUDA."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gpujobs.errors import DeviceError, require, whole_number

DeviceList = Iterable[int | str] | int | str | None

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS")
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
IDLE_BYTES, IDLE_LOAD = 1_500_000_000, 10
"""What the driver and a desktop may take of a card that still counts as free."""
FREE_INTERVAL = 2.0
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
    card: str
    """The worker's `CUDA_VISIBLE_DEVICES`: empty on a CPU, equal for workers that share a card."""
    threads: int
    host: str = ""
    """Its machine, on a cluster."""

    @property
    def label(self) -> str:
        """How messages and summaries name the worker."""
        kind = f"gpu {self.device.id}" if self.device.is_gpu else "cpu"
        return f"worker {self.rank} ({kind}{self.host and f' on {self.host}'})"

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


def place(
    device_list: DeviceList, *, per_device: int = 1, threads: int | None = None, gpus_per_job: int = 1
) -> list[Placement]:
    """Resolve a device list, saying so on stderr if CPU workers stand in for GPUs."""
    per_device = whole_number("per_device", per_device)
    gpus_per_job = whole_number("gpus_per_job", gpus_per_job)
    words = None if device_list is None else _words(device_list)
    entries = None if words is None or words == ["free"] else parse_entries(words)
    wants_gpu = entries is None or any(entry != "cpu" for entry in entries)
    cards = visible_cards() if wants_gpu else []
    if entries is None and words and len(cards) >= gpus_per_job:
        entries = [*_await_free(gpus_per_job)]
    elif entries is None:
        entries = list(range(len(cards) or max(usable_cores(), gpus_per_job)))
    if (workers := len(entries) // gpus_per_job * per_device) > MOST_WORKERS:
        raise DeviceError(f"{workers:,} workers are too many for one machine; the limit is {MOST_WORKERS:,}")
    seats = [_seat(team, cards) for team in _teams(entries, gpus_per_job)] * per_device
    share = thread_share(len(seats)) if threads is None else whole_number("threads", threads)
    if wants_gpu and not cards:
        _fall_back(len(seats))
    return [Placement(rank, device, card, share) for rank, (device, card) in enumerate(seats)]


def _teams(entries: list[int | str], size: int) -> list[list[int | str]]:
    """The entries that each worker gets."""
    teams = [entries[start : start + size] for start in range(0, len(entries) - size + 1, size)]
    if not teams:
        raise DeviceError(f"each job needs {size} GPUs, and the device list has {len(entries)}")
    if spare := entries[len(teams) * size :]:
        _say(f"jobs take {size} devices each, which leaves {' '.join(map(str, spare))} unused")
    return teams


def _seat(team: list[int | str], cards: list[str]) -> tuple[Device, str]:
    chosen = [_card(entry, cards) for entry in team]
    name = team[0] if len(team) == 1 else ",".join(map(str, team))
    if any(chosen) and len(set(filter(None, chosen))) < len(team):
        raise DeviceError(f"a job would get the devices {name}, which are not {len(team)} different GPUs")
    return Device(name, all(chosen)), ",".join(filter(None, chosen))


def _words(device_list: Iterable[int | str] | int | str) -> list[str]:
    listed = isinstance(device_list, Iterable) and not isinstance(device_list, str)
    items: Any = device_list if listed else [device_list]
    return [word for item in items for word in str(item).replace(",", " ").lower().split()]


def parse_entries(device_list: Iterable[int | str] | int | str) -> list[int | str]:
    """Check a device list; digits typed as text become integers."""
    words = _words(device_list)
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


def gpu_required() -> bool:
    return os.environ.get("GPUJOBS_REQUIRE_GPU", "0") not in ("", "0")


def _say(text: str) -> None:
    print(f"gpujobs: {text}", file=sys.stderr, flush=True)


_say_once = cache(_say)


def _fall_back(workers: int) -> None:
    if gpu_required():
        raise DeviceError("no GPU is visible, and one is required; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    _say(f"no GPU is visible; using {workers} CPU worker{'s' * (workers != 1)}")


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
            return [uuid for index in range(count) if (uuid := _uuid(library, index))]
    cards = []
    for word in map(str.strip, mask.split(",")):
        if not (word.startswith(("GPU-", "MIG-")) or (word.isdecimal() and int(word) < count)):
            break  # CUDA too stops at the first entry that names no card
        cards.append(word)
    return cards


def _uuid(library: Any, index: int) -> str | None:
    try:
        return str(library.nvmlDeviceGetUUID(library.nvmlDeviceGetHandleByIndex(index)))
    except library.NVMLError as error:  # as when a card has fallen off the bus
        _say_once(f"nvidia-smi's GPU {index} is left out ({error}), and those after it move down one number")
        return None


@dataclass(frozen=True)
class CardState:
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


def card_states() -> list[CardState]:
    cards = visible_cards()
    if not cards:
        return []
    with nvml() as library:
        return [_card_state(library, index, card) for index, card in enumerate(cards)]


def _card_state(library: Any, index: int, card: str) -> CardState:
    def ask(question: str, subject: Any) -> Any:
        with suppress(library.NVMLError):
            return None if subject is None else getattr(library, f"nvmlDeviceGet{question}")(subject)
        return None

    handle = ask("HandleByIndex", int(card)) if card.isdecimal() else ask("HandleByUUID", card)
    memory, rates = ask("MemoryInfo", handle), ask("UtilizationRates", handle)
    running = ask("ComputeRunningProcesses", handle)
    return CardState(
        index,
        ask("UUID", handle) or card,
        ask("Name", handle),
        memory and memory.used,
        memory and memory.total,
        rates and rates.gpu,
        None if running is None else sum(process.pid != os.getpid() for process in running),
    )


def _await_free(least: int) -> list[int]:
    """The GPUs that nobody else is using, once there are `least` of them."""
    waiting = False
    while len(free := [state.index for state in card_states() if state.free]) < least:
        if not waiting:
            _say(f"waiting for {'a GPU' if least == 1 else f'{least} GPUs'} to become free")
        waiting = True
        time.sleep(FREE_INTERVAL)
    _say(f"using the free GPU{'s' * (len(free) != 1)} {' '.join(map(str, free))}")
    return free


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

    return min(psutil.virtual_memory().available, memory_limit())


def memory_limit() -> int:
    """The bytes of host memory that we may use when nobody else does."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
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
