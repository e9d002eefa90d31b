"""Dask arrays. A chunk is computed from its own part of the graph, in the thread that asks for it."""

import math
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import dask
from dask.core import flatten, get_dependencies, istask, toposort
from dask.utils import key_split

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.arrays import held_array
from gpujobs.loaders.volumes.missing import with_attributes
from gpujobs.loaders.volumes.on_demand.recipe import ChunkGrid, Recipe
from gpujobs.loaders.volumes.on_demand.source import OnDemand
from gpujobs.loaders.volumes.source import Header, Source


def adopt(array: Any) -> tuple[Source, Header]:
    if any(map(math.isnan, array.shape)):
        raise InputError(f"the Dask array's shape {array.shape} isn't known: call its compute_chunk_sizes()")
    source = OnDemand(held_array(array), partial(GraphRecipe, array))
    return source, with_attributes(Header(), getattr(array, "attrs", None), source.dtype)


class GraphRecipe(Recipe):
    """A task that several others use is a shared value, and so runs once, as in one call of `compute`.

    Otherwise each chunk of `x - x.mean()` would read all of `x`, and get a random draw of its own.
    """

    def __init__(self, array: Any) -> None:
        self.grid = ChunkGrid.of_lengths(array.chunks)
        chunks = list(flatten(array.__dask_keys__()))
        self._graph = graph = dict(array.__dask_optimize__(array.__dask_graph__(), chunks)) | _fetches(array)
        self._needs = {key: list(get_dependencies(graph, key)) for key in graph}
        uses = Counter(chain(chunks, *self._needs.values()))
        ordered = toposort(graph, dependencies=self._needs)
        shared = [key for key in ordered if uses[key] > 1 and (istask(graph[key]) or self._needs[key])]
        self._keys = chunks + shared
        self._shared = {key: number for number, key in enumerate(shared, len(chunks))}

    def compute(self, number: int, value_of: Callable[[int], Any]) -> Any:
        own, shared = self._part(number)
        tasks = {key: self._graph[key] for key in own}
        tasks |= {key: (partial(value_of, self._shared[key]),) for key in shared}
        return dask.get(tasks, self._keys[number])

    def inputs(self, number: int) -> list[int]:
        return [self._shared[key] for key in self._part(number)[1]]

    def kind(self, number: int) -> str:
        return key_split(self._keys[number])

    def _part(self, number: int) -> tuple[set[Any], set[Any]]:
        """The keys that are computed for this value alone, and the shared ones at which those begin."""
        own, shared, waiting = set(), set(), [self._keys[number]]
        while waiting:
            if self._shared.get(key := waiting.pop(), number) != number:
                shared.add(key)
            elif key not in own:
                own.add(key)
                waiting += self._needs[key]
        return own, shared


def _fetches(array: Any) -> dict[Any, Any]:
    """Tasks that get what is persisted on a cluster. They need no free worker there, and can't be sent."""
    distributed = sys.modules.get("distributed")
    return {each.key: (each.result,) for each in distributed.futures_of(array)} if distributed else {}
