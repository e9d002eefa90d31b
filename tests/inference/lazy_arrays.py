"""Lazy arrays that note each chunk that is read, and by which process. Workers import this module."""

import os
from pathlib import Path

import numpy as np
from zarr.storage import WrapperStore

SHAPE, CHUNK = (32, 32, 48), 16
COUNT = 2 * 2 * 3


def log(place):
    with open("reads", "a") as reads:
        reads.write(f"{os.getpid()} {place}\n")


def take_reads():
    """The places that the caller has read since this was last asked, and those that other processes have."""
    reads = Path("reads")
    lines = [line.split(" ", 1) for line in reads.read_text().splitlines()] if reads.exists() else []
    reads.unlink(missing_ok=True)
    own = str(os.getpid())
    return [place for pid, place in lines if pid == own], [place for pid, place in lines if pid != own]


def logged_block(block, block_id=None):
    log(block_id)
    return block


def logged(array):
    """The same Dask array."""
    return array.map_blocks(logged_block, meta=array._meta)


def load_slice(path, index):
    log(index)
    return np.load(path)[index]


class LoggedStore(WrapperStore):
    async def get(self, key, prototype, byte_range=None):
        if "c" in key.split("/"):
            log(key)
        return await super().get(key, prototype, byte_range)
