"""The memory and disk that a run will take, worked out before it begins."""

import shutil
from collections import Counter
from pathlib import Path

from gpujobs.devices.limits import usable_memory
from gpujobs.errors import InputError
from gpujobs.inference.stages.base import VolumeRun
from gpujobs.loaders.volumes.body import body_bytes
from gpujobs.loaders.volumes.intensity import Normalization
from gpujobs.text import size


class ResourceEstimate:
    def __init__(self, run: VolumeRun) -> None:
        layout, plan, inputs, results = run.manifest.layout, run.plan, run.domain.volumes, run.results
        busy, local = min(len(run.pool.engine.workers), plan.count), run.pool.engine.local
        self.memory = {
            # A GPU's worker holds only blocks in transit; a cluster's is on another host.
            "the workers": busy * (3 * plan.shard_bytes if layout.on_gpu else layout.unit_bytes) * local,
            # Among many volumes, each waits until the others have left room for its seams.
            "the seams": 0 if layout.on_gpu or run.pool.overall else plan.seam_bytes * local,
            "a copy of the input": sum(each.source.nbytes for each in inputs if each.in_memory) * local,
            "the result": sum(writer.nbytes for writer in results.writers) * results.in_memory,
        }
        """The bytes of this host's memory, by what they are for."""
        steps, times, mask = run.pool.model.options.normalize, run.domain.volume.times or 1, 0
        if isinstance(steps, Normalization) and steps.needs_body:
            mask, besides = body_bytes(run.grid.turn.shape)
            # One worker makes each time point's, before any of them holds a block.
            making = min(len(run.pool.engine.workers), times) * (mask + besides) * local
            self.memory["the body's mask"] = max(0, making - self.memory["the workers"])
        self._disks: dict[int, tuple[Path, Counter[str]]] = {}
        for writer in results.writers:
            for folder, nbytes in writer.disk_needs():
                self._add(folder, "the result", nbytes)
        if not local and plan.lag:  # a cluster's workers pass shards in files
            self._add(run.run_dir.path, "scratch", min(plan.count, 2 * busy + 1) * plan.shard_bytes)
        if mask and not any(run.scratch.glob("body-*.npy")):
            self._add(run.run_dir.path, "the body's mask", mask * times)
        if not any(run.scratch.glob("volume-*.npy")):  # as an earlier attempt would have left
            copies = sum(each.staging_bytes(local=local) for each in inputs)
            self._add(run.run_dir.path, "the unpacked input", copies)

    def _add(self, folder: Path, purpose: str, nbytes: int) -> None:
        """Folders on one disk share its room, so they are counted together."""
        self._disks.setdefault(folder.stat().st_dev, (folder, Counter()))[1][purpose] += nbytes

    def check(self) -> None:
        if (needed := sum(self.memory.values())) > (free := usable_memory()):
            advice = "write it to a file with out=" if self.memory.get("the result", 0) > free / 2 else ""
            raise InputError(
                f"this needs {size(needed)} of memory ({_listed(self.memory)}) and {size(free)} is free; "
                + (advice or "use fewer workers, or a smaller window, tile or batch size")
            )
        for folder, parts in self._disks.values():
            if (needed := sum(parts.values())) > (free := shutil.disk_usage(folder).free):
                raise InputError(
                    f"this needs {size(needed)} of disk at {folder} ({_listed(parts)}) and {size(free)} is "
                    "free; make room, write elsewhere, or take a smaller --dtype"
                )

    def lines(self) -> list[str]:
        lines = [f"memory   {size(sum(self.memory.values()))} ({_listed(self.memory)})"]
        for folder, parts in self._disks.values():
            lines.append(f"disk     {size(parts.total())} at {folder} ({_listed(parts)})")
        return lines


def _listed(parts: dict[str, int]) -> str:
    return ", ".join(f"{size(nbytes)} for {purpose}" for purpose, nbytes in parts.items() if nbytes) or "none"
