"""The one order in which numbered terms are summed, so that the bits don't depend on who holds which.

This binary tree depends only on the number of terms. A node is the range `(start, stop)` of its terms.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from gpujobs.grouping import groupby

Node = tuple[int, int]
Layout = Sequence[Sequence[Node]]
"""For each rank, the nodes whose sums it holds."""
T = TypeVar("T")


def children(node: Node) -> tuple[Node, Node]:
    """The left child takes the largest power of two that leaves something for the right."""
    start, stop = node
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return (start, middle), (middle, stop)


def covering(held: range, node: Node) -> list[Node]:
    """The largest nodes under `node` that lie within `held`, from left to right."""
    start, stop = node
    if max(start, held.start) >= min(stop, held.stop):
        return []
    if held.start <= start and stop <= held.stop:
        return [node]
    return [found for child in children(node) for found in covering(held, child)]


@lru_cache
def share_out(terms: int, ranks: int) -> Layout:
    """The layout when each rank sums a contiguous share of the terms, as far as the tree allows."""
    return [covering(held, (0, terms)) for held in groupby(range(terms), ranks)]


def fold(sums: Mapping[Node, T], combine: Callable[[T, T], T], node: Node | None = None) -> T:
    """Combine nodes that together cover every term, or those of `node`."""
    node = node or (0, max(stop for _, stop in sums))
    if node in sums:
        return sums[node]
    left, right = children(node)
    return combine(fold(sums, combine, left), fold(sums, combine, right))
