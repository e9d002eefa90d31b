"""The collectives that a launched function calls."""

import reprlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from gpujobs.comm import arrays
from gpujobs.comm.group import Group
from gpujobs.comm.transport import UFUNCS
from gpujobs.errors import InputError, check_choice, whole_number

OPS = (*UFUNCS, "mean")


class Communicator:
    """One rank's view of its group. Every rank must make the same calls in the same order.

    Values are NumPy arrays, CuPy arrays or PyTorch tensors and, except in reductions, anything else that
    pickles. Results are new objects, and arguments are left as they were.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank, self.size, self.device = group.rank, group.size, group.device

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size} on {self.device}>"

    def broadcast(self, x: Any = None, root: int = 0) -> Any:
        """The root's `x`, on every rank."""
        root = self._rank("root", root)
        outgoing = dict.fromkeys(range(self.size), x) if self.rank == root else {}
        return self._group.deliver(f"broadcast(root={root})", outgoing)[root]

    def gather(self, x: Any, root: int = 0) -> list[Any] | None:
        """Every rank's `x` in a list by rank, on the root; None on the others. Sizes may differ."""
        root = self._rank("root", root)
        received = self._group.deliver(f"gather(root={root})", {root: x})
        return list(received.values()) if self.rank == root else None

    def scatter(self, xs: Any = None, root: int = 0) -> Any:
        """The root's `xs[rank]`, on each rank."""
        root = self._rank("root", root)
        if self.rank == root and (count := len(xs) if hasattr(xs, "__len__") else None) != self.size:
            found = repr(xs) if count is None else count
            raise InputError(f"scatter needs one item for each of the {self.size} ranks, not {found}")
        outgoing = dict(enumerate(xs)) if self.rank == root else {}
        return self._group.deliver(f"scatter(root={root})", outgoing)[root]

    def allgather(self, x: Any) -> list[Any]:
        """Every rank's `x` in a list by rank, on every rank."""
        return list(self._group.deliver("allgather()", dict.fromkeys(range(self.size), x)).values())

    def reduce(self, x: Any, root: int = 0, op: str = "sum") -> Any:
        """As `allreduce`, on the root; None on the others."""
        root = self._rank("root", root)
        total = self._reduce(f"reduce(root={root}, op={op!r})", x, op)
        return total if self.rank == root else None

    def allreduce(self, x: Any, op: str = "sum") -> Any:
        """The elementwise sum, mean, prod, min or max of the ranks' `x`, with the same bits on all."""
        return self._reduce(f"allreduce(op={op!r})", x, op)

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._group.exchange("barrier()", None)

    def group(self, ranks: Iterable[int]) -> "Communicator | None":
        """A communicator in which `ranks[i]` has rank i; None on a rank outside it, which needn't call."""
        chosen = [self._rank("a group's rank", rank) for rank in ranks]
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"a group needs one or more different ranks, not {chosen}")
        if self.rank not in chosen:
            return None
        return Communicator(self._group.world.group(tuple(self._group.members[rank] for rank in chosen)))

    def _rank(self, name: str, rank: int) -> int:
        if whole_number(name, rank, least=0) >= self.size:
            raise InputError(f"{name} must be below the number of ranks, {self.size}, not {rank}")
        return int(rank)

    def _reduce(self, call: str, x: Any, op: str) -> Any:
        check_choice("op", op, OPS)
        if (spec := arrays.describe(x)) is None:
            total = self._reduce(call, _numbers(x), op)
            return total if total.ndim else total[()] if isinstance(x, np.generic) else total.item()
        if spec.dtype in ("bfloat16", "float16"):  # a sum may overflow where its mean doesn't
            return arrays.astype(self._reduce(call, arrays.astype(x, "float32"), op), spec.dtype)
        counts_flags = spec.dtype == "bool" and op in ("sum", "mean")
        may_wrap = op == "mean" and "int" in spec.dtype and not spec.dtype.endswith("64")
        if counts_flags or may_wrap:
            return self._reduce(call, arrays.astype(x, "int64"), op)
        total = self._group.allreduce(call, x, spec, "sum" if op == "mean" else op)
        if op != "mean":
            return total
        mean = total / self.size
        return np.asarray(mean) if isinstance(mean, np.generic) else mean


def _numbers(x: Any) -> np.ndarray:
    with suppress(TypeError, ValueError):  # a ragged list, a sparse tensor
        if (array := np.asarray(x)).dtype.kind in "biufc":
            return array.astype(array.dtype.newbyteorder("="))
    raise InputError(f"a reduction needs numbers or a dense array of them, not {reprlib.repr(x)}")
