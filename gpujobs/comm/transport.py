"""What moves and sums large flat arrays among the ranks of one group. All of them make the same calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpujobs.comm import sum_order
from gpujobs.grouping import groupby

Transfers = Sequence[tuple[int, Any]]
"""Pairs of a rank and a flat array. Those between two ranks are matched in order."""

UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


class Transport(ABC):
    xp: Any = np

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @abstractmethod
    def swap(self, outgoing: Transfers, incoming: Transfers) -> None:
        """Send the `outgoing` arrays, and fill the `incoming` ones."""

    def buffer(self, count: int, dtype: Any) -> Any:
        """A long-lived flat array for `reduce_in_place`."""
        return self.xp.zeros(count, dtype)

    def reduce_in_place(self, buffers: Sequence[Any], layout: sum_order.Layout, op: str = "sum") -> None:
        """Leave the tree's total in every rank's `buffers[0]`, and overwrite the other buffers.

        A rank's buffers hold its nodes of `layout`; one without nodes still brings a buffer. Each rank
        finishes the tree for one slice of the elements, and hands that slice to the others.
        """
        slices = [groupby(buffer, self.size) for buffer in buffers]
        result, own_nodes = slices[0][self.rank], layout[self.rank]
        others = [rank for rank in range(self.size) if rank != self.rank]
        sums = {node: self.xp.empty_like(result) for rank in others for node in layout[rank]}
        self.swap(
            [(rank, slices[i][rank]) for rank in others for i in range(len(own_nodes))],
            [(rank, sums[node]) for rank in others for node in layout[rank]],
        )
        sums |= {node: slices[i][self.rank] for i, node in enumerate(own_nodes)}
        if (total := sum_order.fold(sums, self.combiner(op))) is not result:
            result[...] = total
        self.swap([(rank, result) for rank in others], [(rank, slices[0][rank]) for rank in others])

    def allreduce(self, flat: Any, op: str) -> Any:
        """A new array with the ranks' arrays combined in the tree's order."""
        result = flat.copy()
        self.reduce_in_place([result], sum_order.share_out(self.size, self.size), op)
        return result

    def sum_in_any_order(self, buffer: Any) -> None:
        """Sum one buffer of each rank in place, as fast as this transport can."""
        self.reduce_in_place([buffer], sum_order.share_out(self.size, self.size))

    def combiner(self, op: str) -> Callable[[Any, Any], Any]:
        """Combines two arrays into the first."""
        ufunc = getattr(self.xp, UFUNCS[op])
        return lambda left, right: ufunc(left, right, out=left)
