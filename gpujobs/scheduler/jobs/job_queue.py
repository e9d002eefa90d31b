"""Which worker gets which jobs, what runs again, and which GPU is retired. No process or clock is here."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar

LARGEST_BATCH = 4096
GROWTH = 8
RERUNS_AFTER_LOSS = 2
STRIKES = 3
"""A GPU is retired once this many jobs have failed on it in a row and then succeeded on another."""
BAD_LUCK = 1e-9
"""Where jobs fail now and then on the other GPUs too, it takes a row that is this unlikely."""


class JobLimits(Protocol):
    """What the schedule needs to know about a series of jobs."""

    retries: int
    batch_size: int


S = TypeVar("S", bound=JobLimits)


@dataclass(frozen=True)
class FailedTry:
    gpu: str
    lost: bool


@dataclass(frozen=True, eq=False)
class JobBatch(Generic[S]):
    """Jobs of one series. One that has had `setbacks` is always alone."""

    series: S
    indices: list[int]
    jobs: list[Any]
    setbacks: tuple[FailedTry, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, stop: int | None = None) -> "JobBatch[S]":
        return JobBatch(self.series, self.indices[start:stop], self.jobs[start:stop], self.setbacks)

    @property
    def key(self) -> tuple[int, int]:
        return id(self.series), self.indices[0]

    def chances(self, lost: bool) -> int:
        """How many more setbacks of this kind the job would be rerun after."""
        allowed = RERUNS_AFTER_LOSS if lost else self.series.retries
        return allowed - sum(setback.lost == lost for setback in self.setbacks)


@dataclass
class _FailureCount:
    """A GPU's failures since its last success."""

    suspicions: set[tuple[int, int]] = field(default_factory=set)
    """Jobs that failed here and are still to be judged."""
    strikes: int = 0


def next_batch_size(size: int, count: int, seconds: float, target: float) -> int:
    """The size at which a batch takes `target` seconds, now that `count` jobs took `seconds`."""
    fitting = int(target * count / max(seconds, 1e-9))
    return max(1, min(fitting, max(size, GROWTH * count), LARGEST_BATCH))


class JobQueue(Generic[S]):
    """Jobs that wait, in the order in which they came, and the GPUs that may take them."""

    def __init__(self) -> None:
        self._fresh: deque[JobBatch[S]] = deque()
        self._fresh_jobs = 0
        self._reruns: list[JobBatch[S]] = []
        self._gpus: dict[int, str] = {}
        self._records: dict[str, _FailureCount] = {}
        self._successes: Counter[str] = Counter()
        self._flukes: Counter[str] = Counter()
        """By GPU: failures after which both the job and the GPU went on to succeed."""

    def __len__(self) -> int:
        return self._fresh_jobs + len(self._reruns)

    def join(self, rank: int, gpu: str) -> None:
        self._gpus[rank] = gpu
        self._records.setdefault(gpu, _FailureCount())

    def leave(self, rank: int) -> None:
        del self._gpus[rank]

    def add(self, batch: JobBatch[S]) -> None:
        self._fresh.append(batch)
        self._fresh_jobs += len(batch)

    def put_back(self, batch: JobBatch[S]) -> None:
        """Return jobs that were handed out and are not to blame for coming back."""
        if batch and batch.setbacks:
            self._reruns.insert(0, batch)
        elif batch:
            self._fresh.appendleft(batch)
            self._fresh_jobs += len(batch)

    def remove(self, unwanted: Callable[[S], bool]) -> list[JobBatch[S]]:
        removed = {batch: None for batch in (*self._reruns, *self._fresh) if unwanted(batch.series)}
        self._reruns = [batch for batch in self._reruns if batch not in removed]
        self._fresh = deque(batch for batch in self._fresh if batch not in removed)
        self._fresh_jobs = sum(map(len, self._fresh))
        return list(removed)

    def take(self, rank: int) -> JobBatch[S] | None:
        """What an idle worker should do next, if anything."""
        for place, batch in enumerate(self._reruns):
            if self._may_rerun(batch, self._gpus[rank]):
                return self._reruns.pop(place)
        if not self._fresh:
            return None
        batch = self._fresh.popleft()
        self._fresh_jobs -= len(batch)
        fair_share = math.ceil((self._fresh_jobs + len(batch)) / len(self._gpus))
        size = min(batch.series.batch_size, fair_share)
        self.put_back(batch.part(size))
        return batch.part(0, size)

    def _may_rerun(self, job: JobBatch[S], gpu: str) -> bool:
        """Another GPU is preferred, since only that tells a bad job from a bad GPU."""
        tried = [setback.gpu for setback in job.setbacks]
        if gpu not in tried or set(self._gpus.values()).issubset(tried):
            return True
        record = self._records[gpu]
        doubted = record.strikes or record.suspicions - {job.key}
        last_chance = len(tried) > 1 and not job.chances(job.setbacks[-1].lost)
        return not (self._fresh or doubted or last_chance)

    def failed(self, rank: int, job: JobBatch[S], lost: bool) -> bool:
        """Record that one job failed, and say whether it will run again."""
        gpu = self._gpus[rank]
        if not job.chances(lost):
            for setback in job.setbacks:
                self._records[setback.gpu].suspicions.discard(job.key)
            return False
        self._records[gpu].suspicions.add(job.key)
        self._reruns.append(replace(job, setbacks=(*job.setbacks, FailedTry(gpu, lost))))
        return True

    def succeeded(self, rank: int, batch: JobBatch[S]) -> list[int]:
        """Record a success, and return the ranks whose GPU that proves to be bad."""
        here = self._gpus[rank]
        self._successes[here] += len(batch)
        self._flukes[here] += self._records[here].strikes
        self._records[here] = _FailureCount()
        bad = set()
        for gpu in {setback.gpu for setback in batch.setbacks}:
            record = self._records[gpu]
            if batch.key in record.suspicions:
                record.suspicions.remove(batch.key)
                record.strikes += 1
                if record.strikes >= STRIKES and self._fluke_rate(gpu) ** record.strikes <= BAD_LUCK:
                    bad.add(gpu)
            else:
                self._flukes[gpu] += 1
        return [other for other, gpu in self._gpus.items() if gpu in bad] if bad else []

    def _fluke_rate(self, but: str) -> float:
        flukes = self._flukes.total() - self._flukes[but]
        return flukes / (flukes + self._successes.total() - self._successes[but])
