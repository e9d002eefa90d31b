"""The chunks of a lazy array as files that all processes of a run share.

The first to need a chunk computes it. So a costly one is paid for once, and every block sees the same
values, even of an array that would give others the next time.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.arrays import unmasked
from gpujobs.loaders.volumes.boxes import Box, explicit, extent, share
from gpujobs.loaders.volumes.on_demand.recipe import ChunkGrid, Recipe
from gpujobs.loaders.volumes.on_demand.record import ChunkRecord
from gpujobs.loaders.volumes.on_demand.value_folder import MISSING, UnpicklableError, ValueFolder
from gpujobs.loaders.volumes.source import Source
from gpujobs.log.files import sync


@dataclass(frozen=True)
class CacheSpec:
    """What travels with a job. The recipe doesn't, since it may hold any amount of data."""

    folder: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    room: int
    """Bytes of disk."""


class ChunkCache(Source):
    direct = True

    def __init__(self, spec: CacheSpec) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype
        self.made = ValueFolder(spec.folder, spec.room)
        self.record: ChunkRecord | None = None
        self.delegate: Callable[[list[int]], object] | None = None
        """In the caller: it has the workers make these chunks."""
        self._unstored: dict[int, Any] = {}
        self._unsynced = False

    @classmethod
    def create(cls, spec: CacheSpec, recipe: Recipe) -> Self:
        """In the caller, which goes on using the recipe's own objects."""
        cache = cls(spec)
        cache.recipe, cache.grid = recipe, recipe.grid
        cache.made.create()
        cache.made.put("grid", recipe.grid)
        return cache

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_this_process, (self.spec,), {"record": self.record}

    @functools.cached_property
    def grid(self) -> ChunkGrid:
        return self._shared("grid")

    @functools.cached_property
    def recipe(self) -> Recipe:
        return self._shared("recipe")

    def _shared(self, name: str) -> Any:
        if (value := self.made.get(name)) is MISSING:
            raise InputError(f"the lazy array's {name} isn't in {self.spec.folder}")
        return value

    def fingerprint(self) -> str:
        return self.record.token if self.record else str(self.spec.folder)

    def disk_bytes(self) -> int:
        return min(self.nbytes, self.spec.room) if self.delegate else self.nbytes

    def filled(self) -> Self:
        """With all its chunks, if the workers can't make them."""
        for number in () if self.delegate else range(self.grid.count):
            self.value(number)
        self._sync_record()
        return self

    def read(self, box: Box) -> np.ndarray:
        box = explicit(box, self.shape)
        values, numbers = np.empty(extent(box), self.dtype), list(self.grid.touched(box))
        if self.delegate and (missing := [number for number in numbers if not self._has(number)]):
            self.delegate(missing)
            self._unsynced = True
        for number in numbers:
            if parts := share(box, self.grid.box(number)):
                values[parts[1]] = self.value(number)[parts[0]]
        self._sync_record()
        return values

    def value(self, number: int) -> Any:
        if (value := self._get(number)) is not MISSING:
            return value
        # Made from the bottom up, since a chain of shared values may be longer than Python's stack.
        missing, waiting = set(), [number]
        while waiting:
            found = {n for n in self.recipe.inputs(waiting.pop()) if n not in missing and not self._has(n)}
            missing |= found
            waiting += found
        for earlier in sorted(missing):
            self._make(earlier)
        return self._make(number)

    def repeats(self, number: int) -> bool:
        """Whether this process gets the same for a value that another has made."""
        with suppress(UnpicklableError):
            return self.made.put(number, self._computed(number))
        return True

    def _has(self, number: int) -> bool:
        return number in self._unstored or self.made.has(number)

    def _get(self, number: int) -> Any:
        return self._unstored[number] if number in self._unstored else self.made.get(number)

    def _make(self, number: int) -> Any:
        with self.made.turn(number):
            if (value := self._get(number)) is not MISSING:
                return value
            value = self._computed(number)
            record = self.record if number < self.grid.count else None
            try:
                if (record and not record.accepts(number, value)) or not self.made.put(number, value):
                    raise InputError(
                        f"{self._name(number)} gave other values when it was read again: "
                        "save the array to a file, and give that"
                    )
            except UnpicklableError:  # such as an open file, which each process then has for itself
                self._unstored[number] = value
            self._unsynced = True
            # As the others see it, since even an array's strides can change a sum's last bits.
            return value if (stored := self._get(number)) is MISSING else stored

    def _computed(self, number: int) -> Any:
        """Dask takes the user's word for a chunk's shape and type."""
        computed = self.recipe.compute(number, self.value)
        if number >= self.grid.count:
            return computed
        given, shape = unmasked(computed, self.dtype), extent(self.grid.box(number))
        if [n for n in given.shape if n != 1] != [n for n in shape if n != 1]:
            raise InputError(f"{self._name(number)} has the shape {given.shape}, and the array says {shape}")
        with np.errstate(all="ignore"):
            values = given.astype(self.dtype, order="C", copy=False)
        may_round = self.dtype.kind == "f" and self.dtype.itemsize > 2  # as a model's float32 would anyway
        if given.dtype != self.dtype and not (may_round or np.array_equal(values, given, equal_nan=True)):
            raise InputError(f"{self._name(number)} holds {given.dtype}, and the array says {self.dtype}")
        return values.reshape(shape)

    def _sync_record(self) -> None:
        """A power cut must not leave a finished block whose chunks a later run wouldn't check."""
        if self.record and self._unsynced:
            self._unsynced = False
            sync(self.record.path)

    def _name(self, number: int) -> str:
        if number >= self.grid.count:
            return "a part of the lazy array"
        return f"the lazy array's chunk at {tuple(part.start for part in self.grid.box(number))}"


@functools.lru_cache(maxsize=8)
def _in_this_process(spec: CacheSpec) -> ChunkCache:
    """A worker loads the recipe once, and not for each job."""
    return ChunkCache(spec)
