"""Which worker does what next. Pure: it knows nothing of processes, arrays or files.

Each join has a home: the worker on whose device its sums are added up. A unit leaves a part for each join
that it adds to. The worker that computes it keeps the parts whose home it is, and sends the others.
Units go to their own join's home where they can, so that few parts travel.

A worker's parts are lost with it, and computed again. Stored parts are not: they are files, which stay until
their join is written.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

MOST_DELIVERED = 64
"""The parts that one job takes in. A worker for which more are waiting gets no unit until it catches up."""
STORE_AFTER = 2
"""A unit that was lost so often stores its parts. So a run ends even if no worker lives for a whole layer."""


class Part(NamedTuple):
    """All shards that unit `source` gives to the join of `target`."""

    target: int
    source: int


class Numbering(Protocol):
    count: int
    lag: int

    def targets(self, index: int) -> set[int]: ...

    def lane(self, index: int, lanes: int) -> int: ...


@dataclass(frozen=True)
class Assignment:
    """One job for one worker."""

    worker: int
    serial: int
    """The number of jobs before it whose sums the worker must still have."""
    unit: int | None
    is_repeat: bool
    stores: bool
    kept: frozenset[int]
    sent: frozenset[int]
    """These two are the joins for which the unit's parts are wanted."""
    delivered: tuple[Part, ...]
    opened: frozenset[int]
    """The joins that the worker hears of for the first time."""
    upcoming: int | None
    """The unit that it will probably get next. With one, it may report what it sends and writes later."""


@dataclass
class _Worker:
    serial: int = 0
    held: dict[int, set[int]] = field(default_factory=dict)
    """By join, the units whose parts it has, or is to send."""
    joins: set[int] = field(default_factory=set)
    """Those that it has been told of."""
    upcoming: int | None = None
    busy: bool = False


class BlockQueue:
    """The joins before `joined` and those in `beyond` are done. `stored` parts were left by an attempt."""

    def __init__(
        self, plan: Numbering, joined: int = 0, beyond: Iterable[int] = (), stored: Collection[Part] = ()
    ) -> None:
        self._plan, self._stored = plan, set(stored)
        self.joined, self.beyond = joined, set(beyond)
        self._advance()
        self._workers: dict[int, _Worker] = {}
        self._ranks: list[int] = []
        self._homes: dict[int, int] = {}
        self._lanes: dict[int, int] = {}
        self._arrived = dict.fromkeys(sorted(stored, key=lambda part: part.source))
        """The parts that wait to be delivered, oldest first."""
        self._wanted: dict[int, set[int]] = {}
        """The units to hand out, with the joins that lack their parts."""
        self._losses: Counter[int] = Counter()
        self._admitted = max(0, self.joined - plan.lag)
        self._admit(1 + max([self.joined - 1, *self.beyond, *(part.source for part in stored)]) - self.joined)
        self.reused = self._admitted - len(self._wanted)
        """The units that need not be computed again."""

    def use(self, ranks: Sequence[int]) -> None:
        """Say which workers there are."""
        for rank in [rank for rank, each in self._workers.items() if rank not in ranks and not each.busy]:
            self._lose(rank)
            del self._workers[rank]
        if ranks != self._ranks:
            self._ranks, self._lanes = list(ranks), {}
            self._workers = {rank: _Worker() for rank in ranks} | self._workers

    def take(self, rank: int, ahead: int, lead: int) -> Assignment | None:
        """A job for this worker, unless it has one or must wait.

        Units stay within `ahead` of the joins. A worker skips at most `lead` units to get to one of its own,
        since the sums of that have to wait for theirs.
        """
        worker = self._workers[rank]
        if worker.busy:
            return None
        self._admit(ahead)
        waiting = [part for part in self._arrived if self._settle(part.target) == rank]
        unit = self._choose(rank, lead) if len(waiting) <= MOST_DELIVERED else None
        if unit is None and not waiting and worker.upcoming is None:
            return None
        delivered, own = tuple(waiting[:MOST_DELIVERED]), []
        if unit is not None:
            own = [Part(target, unit) for target in self._wanted.pop(unit)]
            if Part(unit, unit) in own:
                self._homes.setdefault(unit, rank)
        losses = 0 if unit is None else self._losses[unit]
        if stores := losses >= STORE_AFTER:
            self._stored.update(own)
        kept = frozenset(part.target for part in own if self._settle(part.target) == rank and not stores)
        sent = frozenset(part.target for part in own) - kept
        opened = kept.union(part.target for part in delivered) - worker.joins
        for part in (*delivered, *own):
            self._arrived.pop(part, None)
            worker.held.setdefault(part.target, set()).add(part.source)
        worker.joins |= opened
        serial, worker.serial, worker.busy = worker.serial, worker.serial + 1, True
        worker.upcoming = upcoming = None if unit is None or stores else self._choose(rank, lead)
        return Assignment(rank, serial, unit, losses > 0, stores, kept, sent, delivered, opened, upcoming)

    def finish(
        self, job: Assignment, sent: Iterable[Part], written: Iterable[int], *, lost: bool = False
    ) -> list[Part]:
        """A job has ended. Returns the parts that won't be delivered any more.

        If it found that the worker's sums were `lost`, it has sent all its own parts and taken in none.
        """
        worker = self._workers[job.worker]
        worker.busy = False
        taken = [*job.delivered, *(Part(n, job.unit) for n in job.kept if job.unit is not None)]
        spent = [] if lost else [part for part in taken if part not in self._stored]
        for part in (*sent, *job.delivered) if lost else sent:
            self._arrived[part] = None
            worker.held[part.target].remove(part.source)
            if not worker.held[part.target]:
                del worker.held[part.target]
        for target in written:
            spent += self._stored.intersection(Part(target, source) for source in worker.held.pop(target))
            del self._homes[target]
            worker.joins.remove(target)
            self._lanes.pop(target, None)
            self.beyond.add(target)
        self._stored.difference_update(spent)
        self._advance()
        if lost:
            self._lose(job.worker)
        return spent

    def _advance(self) -> None:
        while self.joined in self.beyond:
            self.beyond.remove(self.joined)
            self.joined += 1

    def _admit(self, ahead: int) -> None:
        while (unit := self._admitted) < min(self.joined + ahead, self._plan.count):
            targets = self._plan.targets(unit)
            if unit not in targets and unit >= self.joined:  # it lies outside the region, and only adds to it
                self.beyond.add(unit)
                self._advance()
            missing = (n for n in targets if n >= self.joined and n not in self.beyond)
            if wanted := {n for n in missing if Part(n, unit) not in self._stored}:
                self._wanted[unit] = wanted
            self._admitted += 1

    def _choose(self, rank: int, lead: int) -> int | None:
        """What it has read ahead, or else its first own unit, or else one that nobody has read."""
        readers = {worker.upcoming: other for other, worker in self._workers.items()}
        last = min(self._wanted, default=0) + lead
        return min(
            self._wanted,
            key=lambda n: (readers.get(n) != rank, n in readers, n > last or self._home(n) != rank, n),
            default=None,
        )

    def _home(self, target: int) -> int:
        if target not in self._lanes:
            self._lanes[target] = self._ranks[self._plan.lane(target, len(self._ranks))]
        return self._homes.get(target, self._lanes[target])

    def _settle(self, target: int) -> int:
        return self._homes.setdefault(target, self._home(target))

    def _lose(self, rank: int) -> None:
        held = [Part(target, n) for target, sources in self._workers[rank].held.items() for n in sources]
        for part in held:
            if part in self._stored:
                self._arrived[part] = None
            else:
                self._wanted.setdefault(part.source, set()).add(part.target)
        self._losses.update({part.source for part in held if part not in self._stored})
        self._homes = {target: home for target, home in self._homes.items() if home != rank}
        self._workers[rank] = _Worker()
