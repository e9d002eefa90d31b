"""What a queued job asks for, and what is known of it."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from gpujobs.devices import DeviceList, device_words, free_count, gpu_required, parse_entries, place
from gpujobs.devices.claims import Claim
from gpujobs.devices.gpus import gpu_state, gpu_uuid, visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import DeviceError, InputError, whole_number
from gpujobs.text import counted, memory_size

State = Literal["waiting", "running", "done", "failed", "cancelled", "skipped"]
ACTIVE = ("waiting", "running")
MOST_SLOTS = 1024


def past(state: str) -> str:
    """What follows "job 3" in a sentence."""
    return state if state == "failed" else f"was {state}"


class Slot(NamedTuple):
    """A card, or the CPU slot that stands in for one."""

    entry: int | str
    """As the device list names it."""
    gpu: str
    """Its value of `CUDA_VISIBLE_DEVICES`."""
    card: str
    """As claims name it."""


@dataclass(frozen=True)
class Need:
    """`count` of the slots, or `memory` bytes of one."""

    slots: tuple[Slot, ...]
    count: int = 1
    memory: int = 0

    @classmethod
    def of(cls, device_list: DeviceList, gpus: int | None, memory: str | None) -> Self:
        """Refuses what could never start."""
        words = device_words(device_list)
        if (free := free_count(words)) is not None:
            if free and (memory or gpus not in (None, free)):
                raise InputError(f"--devices free:{free} means --gpus {free}; give only one of them")
            words, gpus = None, free or gpus
        count = 1 if gpus is None else whole_number("--gpus", gpus, 0)
        slots = _slots(words, count)
        if len(slots) < count:
            raise DeviceError(f"the job needs {count} devices, and only {len(slots)} can be had")
        share = 0 if memory is None else _bytes(memory)
        if not (share and slots[0].gpu):
            return cls(slots, max(1, count))
        totals = {slot: gpu_state(slot.gpu).total or 0 for slot in slots}
        if share > (most := max(totals.values())):
            raise DeviceError(f"no card has {memory_size(share)} of memory; the most is {memory_size(most)}")
        return cls(tuple(slot for slot in slots if totals[slot] >= share), 1, share)

    @classmethod
    def parse(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls(tuple(Slot(*each) for each in stored["slots"]), stored["count"], stored["memory"])

    def text(self) -> str:
        return json.dumps(vars(self))

    def wait(self, party: str) -> Claim:
        return Claim(tuple(slot.card for slot in self.slots), self.count, self.memory, party=party)

    def __str__(self) -> str:
        if self.memory:
            return f"{memory_size(self.memory)} of a GPU"
        return counted(self.count, "GPUs" if self.slots[0].gpu else "CPU slots")


def _slots(words: list[str] | None, count: int) -> tuple[Slot, ...]:
    entries = None if words is None else parse_entries(words)
    if count == 0 or (entries and set(entries) == {"cpu"}):
        if entries and set(entries) != {"cpu"}:
            raise InputError("a job with --gpus 0 runs on no GPU, so --devices can't name one")
        return tuple(
            Slot("cpu", "", f"cpu-{n}") for n in range(min(len(entries or ()) or usable_cores(), MOST_SLOTS))
        )
    if entries and "cpu" in entries:
        raise InputError("a job runs either on GPUs or on cpu; --devices names both")
    if visible_gpus() or gpu_required():
        placements = place(entries and dict.fromkeys(entries))
        return tuple({(uuid := gpu_uuid(p.gpu)): Slot(p.device.id, p.gpu, uuid) for p in placements}.values())
    numbers = [*dict.fromkeys(entries or range(min(max(usable_cores(), count), MOST_SLOTS)))]
    return tuple(Slot(number, "", f"cpu-{number}") for number in numbers[:MOST_SLOTS])


def _bytes(text: str) -> int:
    """Units count by 1024, as those of nvidia-smi and Slurm do."""
    found = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?|\.\d{1,9})\s*([mgt])(?:i?b)?\s*", text.lower())
    if not found or not float(found[1]):
        raise InputError(f"--memory takes a size with its unit, such as 10G or 500M, not {text!r}")
    return max(1, int(float(found[1]) * 1024 ** (2 + "mgt".index(found[2]))))


@dataclass(frozen=True)
class Settings:
    """What the jobs of one `submit` share, apart from their environment."""

    directory: bytes
    umask: int
    name: str = ""
    timeout: float | None = None
    grace: float = 0.0
    retries: int = 0


class Job(NamedTuple):
    id: int
    state: State
    arguments: bytes
    """Exactly as they were given, with a zero byte between them."""
    need: str
    priority: int
    tries: int
    devices: str
    """The entries of its last try, as JSON."""
    exit_code: int | None
    reason: str
    started: float | None
    ended: float | None
    cancelling: bool
    supervisor: str
    process: str
    submission: int
    submitted: float
    name: str
    directory: bytes

    @property
    def words(self) -> list[str]:
        return os.fsdecode(self.arguments).split("\0")

    @property
    def command(self) -> str:
        return shlex.join(self.words)


class Outcome(NamedTuple):
    """How one try ended."""

    state: State
    exit_code: int | None = None
    reason: str = ""
    may_retry: bool = True


UNKNOWN_END = Outcome(
    "failed", None, "its exit code is unknown, as its supervisor was killed", may_retry=False
)
"""It may well have succeeded, so it is not tried again."""
