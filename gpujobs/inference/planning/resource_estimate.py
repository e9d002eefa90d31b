"""The memory and disk that a run will take, worked out before it begins."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpujobs.devices.limits import usable_memory
from gpujobs.errors import InputError
from gpujobs.inference.planning.layout import Layout
from gpujobs.inference.planning.plan import Plan
from gpujobs.loaders.volumes import Volume
from gpujobs.text import size

JOBS_AHEAD = 6
"""For each worker: how far computing may run ahead of joining, which is what bounds the shards."""
UNITS_IN_A_GPU_JOB = 4
"""Several, so that copying one overlaps computing another."""


@dataclass(frozen=True)
class ResourceEstimate:
    memory: dict[str, int]
    """The bytes of this host's memory, by what they are for."""
    disk: list[tuple[Path, str, int]]
    """A folder, what is put there, and its bytes. The scratch is the least that will do."""
    unit_scratch: int
    scratch_folder: Path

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

    def most_ahead(self) -> int:
        """How many units' shards take half of the disk that is free now."""
        return shutil.disk_usage(self.scratch_folder).free // 2 // max(1, self.unit_scratch)

    def lines(self) -> list[str]:
        disks = [
            f"{size(sum(parts.values()))} at {at} ({_listed(parts)})" for at, parts in self.by_disk().items()
        ]
        memory = f"memory   {size(sum(self.memory.values()))} ({_listed(self.memory)})"
        return [memory, *(f"disk     {text}" for text in disks)]


def estimate_resources(
    inputs: Sequence[Volume],
    layout: Layout,
    plan: Plan,
    *,
    workers: int,
    local: bool,
    scratch: Path,
    staged: bool,
    result_disk: Sequence[tuple[Path, int]],
    result_memory: int,
) -> ResourceEstimate:
    """`staged` says that an earlier attempt has converted the input already."""
    busy, unit, seams = min(workers, plan.count), plan.shard_bytes, plan.seam_bytes
    memory = {
        # A GPU's worker holds only blocks in transit; a cluster's is on another host.
        "the workers": busy * (3 * unit if layout.on_gpu else layout.unit_bytes) * local,
        "a copy of the input": sum(each.source.nbytes for each in inputs if each.in_memory) * local,
        "the result": result_memory,
    }
    copies = 0 if staged else sum(each.staging_bytes(local=local) for each in inputs)
    disk = [(folder, "the result", nbytes) for folder, nbytes in result_disk]
    disk.append((scratch, "scratch", min(plan.count * unit, seams + (busy + 1) * unit)))
    return ResourceEstimate(memory, [*disk, (scratch, "the unpacked input", copies)], unit, scratch)


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size(nbytes)} for {purpose}" for purpose, nbytes in parts.items() if nbytes) or "none"
