"""Which gradient may be applied when, so that none is staler than the bound and none is thrown away."""


class Staleness:
    """A gradient's staleness is the number of updates between the weights that it came from and its own.

    This keeps an invariant: if the gradients under way were applied oldest first, all would keep the bound.
    So the oldest can always be applied, and a faster device waits only if going first would break that.
    """

    def __init__(self, bound: int) -> None:
        self._bound = bound
        self.version = 0
        """The number of updates so far."""
        self._bases: dict[int, int] = {}
        """The version that each busy rank took, oldest first."""

    def may_begin(self) -> bool:
        return len(self._bases) <= self._bound

    def begin(self, rank: int) -> None:
        self._bases[rank] = self.version

    def may_apply(self, rank: int) -> bool:
        others = (base for other, base in self._bases.items() if other != rank)
        return all(turn - base <= self._bound for turn, base in enumerate(others, start=self.version + 1))

    def apply(self, rank: int) -> int:
        """Count the rank's update, and return its staleness."""
        staleness = self.version - self._bases.pop(rank)
        self.version += 1
        return staleness

    def forget(self, rank: int) -> None:
        self._bases.pop(rank, None)
