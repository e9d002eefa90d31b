"""What to hand out next. Pure: it knows nothing of workers or files."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Assignment:
    """One job: units to compute, joins to make, and finished joins whose shards can be removed."""

    units: tuple[int, ...]
    joins: range
    acknowledged: range


class _FirstMissing:
    """The first number that has not been added."""

    def __init__(self, start: int) -> None:
        self.value = start
        self._beyond: set[int] = set()

    def add(self, number: int) -> None:
        self._beyond.add(number)
        while self.value in self._beyond:
            self._beyond.remove(self.value)
            self.value += 1


class BlockQueue:
    """Joins go out in plan order, each once all units up to its own are computed.

    `joined` joins are done already, and those after them may need units from `first` on. `present` tells
    which of those an earlier attempt has left.
    """

    def __init__(self, count: int, joined: int, first: int, present: Callable[[int], bool]) -> None:
        self._count, self._present = count, present
        self._computed, self._joined = _FirstMissing(first), _FirstMissing(joined)
        self._next_unit, self._next_join, self._acknowledged = first, joined, joined

    @property
    def joined(self) -> int:
        """All joins before this one are done."""
        return self._joined.value

    def take(self, most_units: int, ahead: int) -> Assignment | None:
        """Units that are less than `ahead` past the joins, and ready joins. None if all must wait."""
        units: list[int] = []
        while len(units) < most_units and self._next_unit < min(self._count, self.joined + ahead):
            if self._present(self._next_unit):
                self._computed.add(self._next_unit)
            else:
                units.append(self._next_unit)
            self._next_unit += 1
        # Joins get the larger share, so that they catch up. Alone they spread over the idle workers.
        ready = max(0, self._computed.value - self._next_join)
        joins = range(self._next_join, self._next_join + min(ready, 2 * len(units) or 1))
        if not units and not joins:
            return None
        # Shards stay until their join is acknowledged, since a join whose worker dies is made again.
        acknowledged = range(self._acknowledged, self.joined)
        self._next_join, self._acknowledged = joins.stop, acknowledged.stop
        return Assignment(tuple(units), joins, acknowledged)

    def finish(self, assignment: Assignment) -> None:
        for unit in assignment.units:
            self._computed.add(unit)
        for join in assignment.joins:
            self._joined.add(join)
