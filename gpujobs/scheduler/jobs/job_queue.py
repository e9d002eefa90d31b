"""Which worker gets which jobs, what runs again, and which card is retired. No process or clock is here."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

LARGEST_BATCH = 4096
GROWTH = 8
RERUNS_AFTER_LOSS = 2
STRIKES = 3
"""A card is retired once this many jobs have failed on it in a row and then succeeded on another."""
BAD_LUCK = 1e-9
"""Where jobs fail now and then on the other cards too, it takes a row that is this unlikely."""


class Paced(Protocol):
    """What the schedule needs to know about a series of jobs."""

    retries: int
    batch_size: int


S = TypeVar("S", bound=Paced)


@dataclass(frozen=True)
class Setback:
    card: str
    lost: bool


@dataclass(frozen=True, eq=False)
class Batch(Generic[S]):
    """Jobs of one series. One that has had `setbacks` is always alone."""

    series: S
    indices: list[int]
    jobs: list[Any]
    setbacks: tuple[Setback, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, stop: int | None = None) -> "Batch[S]":
        return Batch(self.series, self.indices[start:stop], self.jobs[start:stop], self.setbacks)

    @property
    def key(self) -> tuple[int, int]:
        return id(self.series), self.indices[0]

    def chances(self, lost: bool) -> int:
        """How many more setbacks of this kind the job would be rerun after."""
        allowed = RERUNS_AFTER_LOSS if lost else self.series.retries
        return allowed - sum(setback.lost == lost for setback in self.setbacks)


@dataclass
class _Record:
    """A card's failures since its last success."""

    suspicions: set[tuple[int, int]] = field(default_factory=set)
    """Jobs that failed here and are still to be judged."""
    strikes: int = 0


def next_batch_size(size: int, count: int, seconds: float, target: float) -> int:
    """The size at which a batch takes `target` seconds, now that `count` jobs took `seconds`."""
    fitting = int(target * count / max(seconds, 1e-9))
    return max(1, min(fitting, max(size, GROWTH * count), LARGEST_BATCH))


class Schedule(Generic[S]):
    """Jobs that wait, in the order in which they came, and the cards that may take them."""

    def __init__(self) -> None:
        self._fresh: deque[Batch[S]] = deque()
        self._fresh_jobs = 0
        self._reruns: list[Batch[S]] = []
        self._cards: dict[int, str] = {}
        self._records: dict[str, _Record] = {}
        self._successes: Counter[str] = Counter()
        self._flukes: Counter[str] = Counter()
        """By card: failures after which both the job and the card went on to succeed."""

    def __len__(self) -> int:
        return self._fresh_jobs + len(self._reruns)

    def join(self, rank: int, card: str) -> None:
        self._cards[rank] = card
        self._records.setdefault(card, _Record())

    def leave(self, rank: int) -> None:
        del self._cards[rank]

    def add(self, batch: Batch[S]) -> None:
        self._fresh.append(batch)
        self._fresh_jobs += len(batch)

    def put_back(self, batch: Batch[S]) -> None:
        """Return jobs that were handed out and are not to blame for coming back."""
        if batch and batch.setbacks:
            self._reruns.insert(0, batch)
        elif batch:
            self._fresh.appendleft(batch)
            self._fresh_jobs += len(batch)

    def remove(self, unwanted: Callable[[S], bool]) -> list[Batch[S]]:
        removed = {batch: None for batch in (*self._reruns, *self._fresh) if unwanted(batch.series)}
        self._reruns = [batch for batch in self._reruns if batch not in removed]
        self._fresh = deque(batch for batch in self._fresh if batch not in removed)
        self._fresh_jobs = sum(map(len, self._fresh))
        return list(removed)

    def take(self, rank: int) -> Batch[S] | None:
        """What an idle worker should do next, if anything."""
        for place, batch in enumerate(self._reruns):
            if self._may_rerun(batch, self._cards[rank]):
                return self._reruns.pop(place)
        if not self._fresh:
            return None
        batch = self._fresh.popleft()
        self._fresh_jobs -= len(batch)
        fair_share = math.ceil((self._fresh_jobs + len(batch)) / len(self._cards))
        size = min(batch.series.batch_size, fair_share)
        self.put_back(batch.part(size))
        return batch.part(0, size)

    def _may_rerun(self, job: Batch[S], card: str) -> bool:
        """Another card is preferred, since only that tells a bad job from a bad card."""
        tried = [setback.card for setback in job.setbacks]
        if card not in tried or set(self._cards.values()).issubset(tried):
            return True
        record = self._records[card]
        doubted = record.strikes or record.suspicions - {job.key}
        last_chance = len(tried) > 1 and not job.chances(job.setbacks[-1].lost)
        return not (self._fresh or doubted or last_chance)

    def failed(self, rank: int, job: Batch[S], lost: bool) -> bool:
        """Record that one job failed, and say whether it will run again."""
        card = self._cards[rank]
        if not job.chances(lost):
            for setback in job.setbacks:
                self._records[setback.card].suspicions.discard(job.key)
            return False
        self._records[card].suspicions.add(job.key)
        self._reruns.append(replace(job, setbacks=(*job.setbacks, Setback(card, lost))))
        return True

    def succeeded(self, rank: int, batch: Batch[S]) -> list[int]:
        """Record a success, and return the ranks whose card that proves to be bad."""
        here = self._cards[rank]
        self._successes[here] += len(batch)
        self._flukes[here] += self._records[here].strikes
        self._records[here] = _Record()
        bad = set()
        for card in {setback.card for setback in batch.setbacks}:
            record = self._records[card]
            if batch.key in record.suspicions:
                record.suspicions.remove(batch.key)
                record.strikes += 1
                if record.strikes >= STRIKES and self._fluke_rate(card) ** record.strikes <= BAD_LUCK:
                    bad.add(card)
            else:
                self._flukes[card] += 1
        return [other for other, card in self._cards.items() if card in bad] if bad else []

    def _fluke_rate(self, but: str) -> float:
        flukes = self._flukes.total() - self._flukes[but]
        return flukes / (flukes + self._successes.total() - self._successes[but])
