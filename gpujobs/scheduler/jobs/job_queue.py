"""Which worker gets which jobs, what runs again, and which GPU is retired. No process or clock is here."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from gpujobs.scheduler.jobs.submission import Submission

LARGEST_BATCH = 4096
GROWTH = 8
RERUNS_AFTER_LOSS = 2
RETIRE_AFTER = 3
"""A GPU is retired once this many jobs have failed on it in a row and then succeeded on another."""
FALSE_ALARM_RATE = 1e-9
"""Where jobs fail now and then on the other GPUs too, the run of failures must also be this unlikely."""


@dataclass(frozen=True)
class FailedTry:
    gpu: str
    lost: bool


@dataclass(frozen=True, eq=False)
class JobBatch:
    """Jobs of one submission. A job that has had `failures` is always alone in its batch."""

    submission: Submission
    indices: list[int]
    jobs: list[Any]
    failures: tuple[FailedTry, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, stop: int | None = None) -> "JobBatch":
        return JobBatch(self.submission, self.indices[start:stop], self.jobs[start:stop], self.failures)

    @property
    def key(self) -> tuple[int, int]:
        return id(self.submission), self.indices[0]

    def reruns_left(self, lost: bool) -> int:
        """How often it may still run again after losing its worker or, if not `lost`, after raising."""
        allowed = RERUNS_AFTER_LOSS if lost else self.submission.options.retries
        return allowed - sum(failure.lost == lost for failure in self.failures)


@dataclass
class _FailureCount:
    """A GPU's failures since its last success."""

    unconfirmed: set[tuple[int, int]] = field(default_factory=set)
    """The keys of jobs that failed here, and whose reruns have not ended."""
    confirmed: int = 0
    """How many jobs failed here and then succeeded elsewhere."""


def next_batch_size(size: int, count: int, seconds: float, target: float) -> int:
    """The size at which a batch takes `target` seconds, now that `count` jobs took `seconds`."""
    fitting = int(target * count / max(seconds, 1e-9))
    return max(1, min(fitting, max(size, GROWTH * count), LARGEST_BATCH))


class JobQueue:
    """Jobs that wait, in the order in which they came, and the GPUs that may take them."""

    def __init__(self) -> None:
        self._fresh: deque[JobBatch] = deque()
        self._fresh_jobs = 0
        self._reruns: list[JobBatch] = []
        self._reserved: dict[int, list[JobBatch]] = {}
        """By rank, the jobs that wait for that worker alone."""
        self._gpus: dict[int, str] = {}
        self._counts: dict[str, _FailureCount] = {}
        self._successes: Counter[str] = Counter()
        self._sporadic: Counter[str] = Counter()
        """By GPU: failures after which both the job and the GPU went on to succeed."""

    def __len__(self) -> int:
        return self._fresh_jobs + len(self._reruns) + sum(map(len, self._reserved.values()))

    def join(self, rank: int, gpu: str) -> None:
        self._gpus[rank] = gpu
        self._counts.setdefault(gpu, _FailureCount())

    def leave(self, rank: int) -> None:
        del self._gpus[rank]
        for job in self._reserved.pop(rank, ()):
            (self.put_back if job.failures else self.add)(job)

    def add(self, batch: JobBatch, rank: int | None = None) -> None:
        """A single job may be for one worker, as long as that is there."""
        if rank in self._gpus:
            self._reserved.setdefault(rank, []).append(batch)
        else:
            self._fresh.append(batch)
            self._fresh_jobs += len(batch)

    def put_back(self, batch: JobBatch) -> None:
        """Return jobs that were handed out and did not run. It doesn't count as a failure."""
        if batch and batch.failures:
            self._reruns.insert(0, batch)
        elif batch:
            self._fresh.appendleft(batch)
            self._fresh_jobs += len(batch)

    def remove(self, unwanted: Callable[[Submission], bool]) -> list[JobBatch]:
        lists = [self._reruns, *self._reserved.values()]
        removed = {batch: None for batch in chain(*lists, self._fresh) if unwanted(batch.submission)}
        for batches in lists:
            batches[:] = [batch for batch in batches if batch not in removed]
        self._fresh = deque(batch for batch in self._fresh if batch not in removed)
        self._fresh_jobs = sum(map(len, self._fresh))
        return list(removed)

    def take(self, rank: int, ahead: bool = False) -> JobBatch | None:
        """What a worker should do next, if anything.

        It gets reruns and its own jobs only once it is idle, and nothing is sent `ahead` of those.
        """
        reserved = self._reserved.get(rank)
        if reserved and (ahead or reserved[0].failures):  # a last try, for which the worker must still be new
            return None if ahead else reserved.pop(0)
        for place, batch in enumerate(self._reruns):
            if self._may_rerun(batch, self._gpus[rank]):
                return None if ahead else self._reruns.pop(place)
        if reserved:
            return reserved.pop(0)
        if not self._fresh:
            return None
        batch = self._fresh.popleft()
        self._fresh_jobs -= len(batch)
        fair_share = math.ceil((self._fresh_jobs + len(batch)) / len(self._gpus))
        size = min(batch.submission.batch_size, fair_share)
        self.put_back(batch.part(size))
        return batch.part(0, size)

    def _may_rerun(self, job: JobBatch, gpu: str) -> bool:
        """Another GPU is preferred, since only that tells a bad job from a bad GPU."""
        tried = [failure.gpu for failure in job.failures]
        if gpu not in tried or set(self._gpus.values()).issubset(tried):
            return True
        count = self._counts[gpu]
        suspect = count.confirmed or count.unconfirmed - {job.key}
        last_chance = len(tried) > 1 and not job.reruns_left(job.failures[-1].lost)
        return not (self._fresh or suspect or last_chance)

    def failed(self, rank: int, job: JobBatch, lost: bool) -> bool:
        """Record that one job failed, and say whether it will run again."""
        gpu = self._gpus[rank]
        if not job.reruns_left(lost):
            for failure in job.failures:
                self._counts[failure.gpu].unconfirmed.discard(job.key)
            return False
        self._counts[gpu].unconfirmed.add(job.key)
        job = replace(job, failures=(*job.failures, FailedTry(gpu, lost)))
        if lost and not job.reruns_left(lost) and set(self._gpus.values()) == {gpu}:
            # With no other device to try, its best chance is the new worker, which has leaked nothing yet.
            self._reserved.setdefault(rank, []).insert(0, job)
        else:
            self._reruns.append(job)
        return True

    def succeeded(self, rank: int, batch: JobBatch) -> list[int]:
        """Record a success, and return the ranks of the GPUs that it shows to be bad."""
        here = self._gpus[rank]
        self._successes[here] += len(batch)
        if not batch.submission.options.light:
            self._sporadic[here] += self._counts[here].confirmed
            self._counts[here] = _FailureCount()
        bad = set()
        for gpu in {failure.gpu for failure in batch.failures}:
            count = self._counts[gpu]
            if batch.key in count.unconfirmed:
                count.unconfirmed.remove(batch.key)
                count.confirmed += 1
                if count.confirmed >= RETIRE_AFTER and self._chance_of_failures(gpu) <= FALSE_ALARM_RATE:
                    bad.add(gpu)
            else:
                self._sporadic[gpu] += 1
        return [other for other, gpu in self._gpus.items() if gpu in bad] if bad else []

    def _chance_of_failures(self, gpu: str) -> float:
        """How likely its run of failures would be if it failed as often as the other GPUs do."""
        sporadic = self._sporadic.total() - self._sporadic[gpu]
        rate = sporadic / (sporadic + self._successes.total() - self._successes[gpu])
        return rate ** self._counts[gpu].confirmed
