"""Shards on their way to another worker: in shared memory on one host, and else as .npy files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.plan import FINISHED, Shard
from gpujobs.log.files import atomic
from gpujobs.scheduler.shared_memory import Address, Segment, attach

_NOTHING = np.empty(0, np.uint8)
"""The file of a shard that the mask has ruled out."""
_ALIGNMENT = 64


class SharedArray(NamedTuple):
    address: Address
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def open(self) -> np.ndarray:
        size = self.offset + self.dtype.itemsize * int(np.prod(self.shape))
        return attach(self.address, size).array(self.shape, self.dtype, self.offset)


class Parcel(NamedTuple):
    """Where a shard's arrays are. Finished values have one for each output of the model, and sums one."""

    shard: Shard
    shared: tuple[SharedArray, ...] | None = None
    """None if they are files."""


class Outbox:
    """Shared memory for one unit's shards. The caller makes and holds it, so it outlasts the worker."""

    def __init__(self, shard_bytes: int, arrays: int) -> None:
        # Only what is written takes memory, so there can be room for any dtype.
        self._segment, self._used = Segment(2 * shard_bytes + _ALIGNMENT * arrays), 0

    def put(self, values: np.ndarray) -> SharedArray:
        offset, self._used = self._used, self._used + round_up(values.nbytes, _ALIGNMENT)
        self._segment.array(values.shape, values.dtype, offset)[...] = values
        return SharedArray(self._segment.address, offset, values.shape, values.dtype)


@dataclass(frozen=True)
class ShardFolder:
    path: Path
    heads: int

    def names(self, shards: Iterable[Shard]) -> list[str]:
        names = []
        for shard in shards:
            if shard.part == FINISHED:
                names += [f"{shard.target}-values{head}.npy" for head in range(self.heads)]
            else:
                names.append(f"{shard.target}-seam{shard.part}-from{shard.source}.npy")
        return names

    def send(self, shard: Shard, arrays: list[np.ndarray], outbox: Outbox | None) -> Parcel:
        if outbox:
            return Parcel(shard, tuple(map(outbox.put, arrays)))
        for place, name in enumerate(self.names([shard])):
            values = np.ascontiguousarray(arrays[place] if arrays else _NOTHING)
            # Not np.save, whose error doesn't say when the disk is full.
            with atomic(self.path / name) as partial, open(partial, "wb") as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
                file.write(values.reshape(-1).view(np.uint8).data)
        return Parcel(shard)

    def open(self, parcel: Parcel) -> list[np.ndarray]:
        """Its arrays, mapped. None at all for a shard that was ruled out."""
        if parcel.shared is not None:
            return [each.open() for each in parcel.shared]
        arrays = [np.load(self.path / name, mmap_mode="r") for name in self.names([parcel.shard])]
        return [np.asarray(array) for array in arrays if array.shape != _NOTHING.shape]

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def names_by_target(self) -> dict[int, set[str]]:
        """The names of the whole files that are there."""
        found: dict[int, set[str]] = {}
        for name in os.listdir(self.path) if self.path.exists() else ():
            if (target := name.partition("-")[0]).isdecimal():
                found.setdefault(int(target), set()).add(name)
        return found

    def keep_only(self, names: Iterable[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.remove(set(os.listdir(self.path)).difference(names))
