"""Shards as .npy files. One without values stands for a part that the mask has ruled out."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpujobs.inference.planning.plan import FINISHED, Shard
from gpujobs.log.files import atomic

NOTHING = np.empty(0, np.uint8)


@dataclass(frozen=True)
class ShardFolder:
    path: Path
    heads: int

    def names(self, shards: Iterable[Shard]) -> list[str]:
        """Finished values have a file for each of the model's outputs; sums have one for all."""
        names = []
        for shard in shards:
            if shard.part == FINISHED:
                names += [f"{shard.target}-values{head}.npy" for head in range(self.heads)]
            else:
                names.append(f"{shard.target}-seam{shard.part}-from{shard.source}.npy")
        return names

    def save(self, name: str, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values)
        # Not np.save, whose error doesn't say when the disk is full.
        with atomic(self.path / name) as partial, open(partial, "wb") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
            file.write(values.reshape(-1).view(np.uint8).data)

    def load(self, shard: Shard) -> list[np.ndarray]:
        """Its files' arrays, mapped. None at all for a part that was ruled out."""
        arrays = [np.load(self.path / name, mmap_mode="r") for name in self.names([shard])]
        return [np.asarray(array) for array in arrays if array.shape != NOTHING.shape]

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def names_from(self, target: int) -> set[str]:
        """The names of the whole shards that are there for joins from `target` on."""
        names = os.listdir(self.path) if self.path.exists() else ()
        return {name for name in names if (n := name.partition("-")[0]).isdecimal() and int(n) >= target}

    def keep_only(self, names: set[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.remove(set(os.listdir(self.path)) - names)
