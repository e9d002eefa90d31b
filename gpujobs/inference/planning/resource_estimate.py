"""The memory and disk that a run will take, worked out before it begins."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gpujobs.devices.limits import usable_memory
from gpujobs.errors import InputError
from gpujobs.text import size


@dataclass(frozen=True)
class ResourceEstimate:
    memory: dict[str, int]
    """The bytes of this host's memory, by what they are for."""
    disk: list[tuple[Path, str, int]]
    """A folder, what is put there, and its bytes. The scratch is the least that will do."""

    def check(self) -> None:
        if (needed := sum(self.memory.values())) > (free := usable_memory()):
            advice = "write it to a file with out=" if self.memory.get("the result", 0) > free / 2 else ""
            raise InputError(
                f"this needs {size(needed)} of memory ({_listed(self.memory)}) and {size(free)} is free; "
                + (advice or "use fewer workers, or a smaller window, tile or batch size")
            )
        for folder, parts in self.by_disk().items():
            if (needed := sum(parts.values())) > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"this needs {size(needed)} of disk at {folder} ({_listed(parts)}) and {size(free)} is "
                    "free; make room, write elsewhere, or take a smaller --dtype"
                )

    def by_disk(self) -> dict[Path, Counter[str]]:
        disks: dict[int, tuple[Path, Counter[str]]] = {}
        for folder, purpose, nbytes in self.disk:
            disks.setdefault(folder.stat().st_dev, (folder, Counter()))[1][purpose] += nbytes
        return dict(disks.values())

    def lines(self) -> list[str]:
        disks = [
            f"{size(sum(parts.values()))} at {at} ({_listed(parts)})" for at, parts in self.by_disk().items()
        ]
        memory = f"memory   {size(sum(self.memory.values()))} ({_listed(self.memory)})"
        return [memory, *(f"disk     {text}" for text in disks)]


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size(nbytes)} for {purpose}" for purpose, nbytes in parts.items() if nbytes) or "none"
