"""What a volume may be. Headers are checked against these before any voxel is read."""

import math
from collections.abc import Sequence

import numpy as np

from gpujobs.errors import InputError

MAX_VALUES = 1 << 44
MAX_CHUNK_BYTES = 2 << 30
# Larger chunks are unpacked once, and not again by every worker for every block.
DIRECT_CHUNK_BYTES = 64 << 20
# No valid stream expands further: deflate reaches 1032 to 1, and Zstandard 32,768 to 1.
DEFLATE_RATIO = 1040
ANY_RATIO = 40_000


def check_array(name: str, shape: Sequence[int], dtype: np.dtype) -> None:
    if dtype.kind == "c":
        raise InputError(f"{name} holds complex numbers ({dtype}): save its magnitude or real part instead")
    if dtype.kind not in "buif":
        held = "Python objects" if dtype.hasobject else f"values of type {dtype}"
        raise InputError(f"{name} holds {held}, not numbers: save it as one numeric array")
    if any(length < 1 for length in shape):
        raise InputError(f"{name} is empty: its shape is {tuple(shape)}")
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"{name} claims the shape {tuple(shape)}, more than the limit of 2**44 values")


def check_length(name: str, needed: int, present: int) -> None:
    if present < needed:
        raise InputError(
            f"{name} is cut short: it has {present:,} of {needed:,} bytes. Copy or save it again"
        )


def check_expansion(name: str, claimed: int, stored: int, ratio: int) -> None:
    if claimed > stored * ratio:
        raise InputError(
            f"{name} is cut short or damaged: {stored:,} compressed bytes can't hold the {claimed:,} that "
            "its header claims. Copy or save it again"
        )


def check_chunk(name: str, chunks: Sequence[int], dtype: np.dtype) -> None:
    size = math.prod(chunks) * dtype.itemsize
    if size > MAX_CHUNK_BYTES:
        raise InputError(
            f"{name} is stored in pieces of {size:,} bytes, more than the limit of 2 GiB: "
            "save it with smaller chunks or tiles"
        )
