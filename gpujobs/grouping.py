"""Cutting a sequence into groups."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any, Literal, TypeVar

from gpujobs.errors import InputError, whole_number

T = TypeVar("T")
Key = TypeVar("Key")


def groupby(items: Iterable[Any], n: int, key: Literal["num", "mini"] = "num") -> list[Any]:
    """Cut `items` into contiguous groups, which are slices of it where it can be sliced.

    `key="num"` gives exactly `n` groups whose sizes differ by at most one, larger first.
    `key="mini"` gives groups of `n`, of which the last may be shorter.
    """
    n = whole_number("n", n)
    sliceable = hasattr(items, "__len__") and hasattr(items, "__getitem__") and not isinstance(items, Mapping)
    sequence: Any = items if sliceable else list(items)
    if key == "num":
        size, larger = divmod(len(sequence), n)
        bounds = [i * size + min(i, larger) for i in range(n + 1)]
    elif key == "mini":
        bounds = [*range(0, len(sequence), n), len(sequence)]
    else:
        raise InputError(f"key must be 'num' (n groups) or 'mini' (groups of n), not {key!r}")
    try:
        return [sequence[start:stop] for start, stop in pairwise(bounds)]
    except TypeError:  # indexed by integers only, like a deque
        return groupby(list(sequence), n, key)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Groups of `size`, of which the last may be shorter. Unlike `groupby`, it reads no further than that."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def ceil_div(value: int, divisor: int) -> int:
    """The number of groups of `divisor` that hold `value` items."""
    return -(-value // divisor)


def by_key(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    """The items that have each key, all in the order in which they came."""
    groups: dict[Key, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
