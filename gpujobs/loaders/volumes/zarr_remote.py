"""A Zarr array behind a URL. Requests are slow to answer, so many are made at once and none twice."""

import asyncio
import functools
import hashlib
import json
import math
import os
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, StorePath

from gpujobs.loaders.volumes.boxes import Box, cells, extent, moved, share
from gpujobs.loaders.volumes.source import Source
from gpujobs.loaders.volumes.urls import AT_ONCE, WEB, Url, fetching, together
from gpujobs.text import note

MOST_LISTED = 100_000
"""Objects of a remote array. A listing takes a request for each thousand, one after another."""
KEPT_BYTES = 128 << 20
"""Of the latest replies, in each process. Neighbouring blocks, and halos, lie in the same chunks."""
_ENTRY_BYTES = 1024


class _Replies:
    """Used only in zarr's event loop. One that is on its way is waited for, and a failure isn't kept."""

    def __init__(self) -> None:
        self._coming: dict[Any, asyncio.Future[Any]] = {}
        self._kept: OrderedDict[Any, Any] = OrderedDict()
        self._bytes = 0

    async def get(self, key: Any, fetch: Any) -> Any:
        if key in self._kept:
            self._kept.move_to_end(key)
            return self._kept[key]
        if key not in self._coming:
            self._coming[key] = asyncio.ensure_future(self._fetch(key, fetch))
        return await self._coming[key]

    async def _fetch(self, key: Any, fetch: Any) -> Any:
        try:
            reply = self._kept[key] = await fetch()
        finally:
            del self._coming[key]
        self._bytes += _ENTRY_BYTES + len(reply or "")
        while self._bytes > KEPT_BYTES:
            self._bytes -= _ENTRY_BYTES + len(self._kept.popitem(last=False)[1] or "")
        return reply


@functools.cache
def _replies(pid: int) -> _Replies:
    return _Replies()


class _KeepingStore(FsspecStore):
    visit = ""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        fetch = functools.partial(super().get, key, prototype, byte_range)
        return await _replies(os.getpid()).get((self.visit, f"{self.path}/{key}", repr(byte_range)), fetch)


def store_at(url: Url) -> Any:
    store = _KeepingStore(url.file_system(), read_only=True, path=url.path)
    store.visit = url.visit
    return store


@dataclass(frozen=True)
class RemoteZarrArray(Source):
    url: Url
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] = field()
    metadata: str
    """As text, from which a worker opens the array without a request."""
    objects: int

    @property
    def direct(self) -> bool:
        return True  # whatever its chunks cost, a copy would fetch them all

    def read(self, box: Box) -> np.ndarray:
        """Chunk by chunk, since zarr would ask for ten at a time, and for those of a shard one by one."""
        values = np.empty(extent(box), self.dtype)

        async def fill(cell: Box) -> None:
            if places := share(box, cell):
                values[places[1]] = await array.getitem(moved(places[0], cell))

        at_once = min(AT_ONCE, 1 + KEPT_BYTES // (math.prod(self.chunks) * self.dtype.itemsize))
        with fetching(self.url):
            array = _opened(self, os.getpid())
            together(fill, (cell for _, cell in cells(box, self.chunks)), at_once)
        return values

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        if not (stamp := vars(self).get("_stamp") or self.remote_stamp()):
            why = "has too many chunks to list" if self.objects > MOST_LISTED else "can't be listed"
            note(
                f"{self.url} {why}, so a later run takes it for unchanged; "
                "if it isn't, use --fresh (fresh=True)"
            )
        return f"{self.url} {hashlib.sha256(self.metadata.encode()).hexdigest()} {stamp}"

    def remote_stamp(self) -> str:
        if self.url.protocol in WEB or self.objects > MOST_LISTED:
            return ""
        with fetching(self.url), suppress(PermissionError):
            vars(self)["_stamp"] = stamp = self.url.stamp()  # which spares the fingerprint a listing
            return stamp
        return ""


@functools.lru_cache(maxsize=32)
def _opened(source: RemoteZarrArray, pid: int) -> Any:
    place = StorePath(store_at(source.url))
    return zarr.AsyncArray.from_dict(place, json.loads(source.metadata))
