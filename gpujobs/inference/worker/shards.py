"""Shards on their way to another worker: in shared memory on one host, and else as .npy files or objects."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.plan import FINISHED, Shard
from gpujobs.loaders.volumes.urls import Url, fetching, storing
from gpujobs.log.files import atomic_file, sync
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
class Shards(ABC):
    """The place for those that can't go through shared memory."""

    heads: int

    def names(self, shards: Iterable[Shard]) -> list[str]:
        names = []
        for shard in shards:
            if shard.part == FINISHED:
                names += [f"{shard.target}-values{head}.npy" for head in range(self.heads)]
            else:
                names.append(f"{shard.target}-seam{shard.part}-from{shard.source}.npy")
        return names

    def send(self, shards: list[tuple[Shard, list[np.ndarray]]], outbox: Outbox | None) -> list[Parcel]:
        if outbox:
            return [Parcel(shard, tuple(map(outbox.put, arrays))) for shard, arrays in shards]
        self._write(
            {
                name: np.ascontiguousarray(arrays[place] if arrays else _NOTHING)
                for shard, arrays in shards
                for place, name in enumerate(self.names([shard]))
            }
        )
        return [Parcel(shard) for shard, _ in shards]

    def open(self, parcels: list[Parcel]) -> list[list[np.ndarray]]:
        """Each one's arrays. None at all for a shard that was ruled out."""
        names = self.names(parcel.shard for parcel in parcels if parcel.shared is None)
        stored = dict(zip(names, self._read(names), strict=True))
        return [
            [stored[name] for name in self.names([parcel.shard]) if stored[name].shape != _NOTHING.shape]
            if parcel.shared is None
            else [each.open() for each in parcel.shared]
            for parcel in parcels
        ]

    def names_by_target(self) -> dict[int, set[str]]:
        """The names of the whole files that are there."""
        found: dict[int, set[str]] = {}
        for name in self._present():
            if (target := name.partition("-")[0]).isdecimal():
                found.setdefault(int(target), set()).add(name)
        return found

    @abstractmethod
    def _write(self, arrays: dict[str, np.ndarray]) -> None: ...

    @abstractmethod
    def _read(self, names: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def _present(self) -> Iterable[str]: ...

    @abstractmethod
    def keep_only(self, names: Iterable[str]) -> None: ...

    @abstractmethod
    def spent(self, names: Iterable[str]) -> None:
        """These are no longer needed. It is quick."""

    @abstractmethod
    def settle(self, joined: int, *, at_rest: bool) -> None:
        """The joins before this one are written. A run `at_rest` needs the others' shards to last."""


@dataclass(frozen=True)
class ShardFolder(Shards):
    path: Path

    def _write(self, arrays: dict[str, np.ndarray]) -> None:
        for name, values in arrays.items():
            # Not np.save, whose error doesn't say when the disk is full.
            with atomic_file(self.path / name) as file:
                np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
                file.write(values.reshape(-1).view(np.uint8).data)

    def _read(self, names: list[str]) -> list[np.ndarray]:
        return [np.asarray(np.load(self.path / name, mmap_mode="r")) for name in names]

    def _present(self) -> Iterable[str]:
        return os.listdir(self.path) if self.path.exists() else ()

    def keep_only(self, names: Iterable[str]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.spent(set(self._present()).difference(names))

    def spent(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def settle(self, joined: int, *, at_rest: bool) -> None:
        for name in chain(*self.names_by_target().values()) if at_rest else ():
            sync(self.path / name)


@dataclass(frozen=True)
class StoreShards(Shards):
    url: Url

    def _write(self, arrays: dict[str, np.ndarray]) -> None:
        objects = {}
        for name, values in arrays.items():
            np.save(buffer := io.BytesIO(), values)
            objects[name] = buffer.getvalue()
        with storing(self.url):
            self.url.write_each(objects)

    def _read(self, names: list[str]) -> list[np.ndarray]:
        with fetching(self.url):
            return [np.load(io.BytesIO(each)) for each in self.url.read_each(names)]

    def _present(self) -> Iterable[str]:
        with fetching(self.url):
            return self.url.listing()

    def keep_only(self, names: Iterable[str]) -> None:
        with storing(self.url):
            self.url.clear(but=set(names))

    def spent(self, names: Iterable[str]) -> None:
        """They go in `settle`, since no block is handed out while the caller waits for a reply."""

    def settle(self, joined: int, *, at_rest: bool) -> None:
        with storing(self.url):
            by_target = self.names_by_target().items()
            self.url.remove_each(name for target, names in by_target if target < joined for name in names)
