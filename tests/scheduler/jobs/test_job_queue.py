"""Scheduling decisions without processes: seeded random runs of workers that succeed, fail, die and leave."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gpujobs.scheduler.jobs.job_queue import GROWTH, LARGEST_BATCH, JobBatch, JobQueue, next_batch_size
from gpujobs.scheduler.jobs.submission import JobOptions


@dataclass(eq=False)
class Jobs:
    options: JobOptions = field(default_factory=JobOptions)
    batch_size: int = 1


class Simulation:
    """`outcome(index, gpu)` is "ok", "raises" or "dies". Workers finish in any order, and give jobs back."""

    def __init__(self, rng, gpus, count, retries, outcome):
        self.rng, self.gpus, self.outcome = rng, dict(enumerate(gpus)), outcome
        self.queue, self.submission = JobQueue(), Jobs(JobOptions(retries=retries))
        self.held, self.ended, self.retired, self.failures = {}, {}, set(), Counter()
        for rank, gpu in self.gpus.items():
            self.queue.join(rank, gpu)
        for start in range(0, count, 17):
            indices = list(range(start, min(start + 17, count)))
            self.queue.add(JobBatch(self.submission, indices, indices))

    def run(self, churn=0.0):
        while self.queue or self.held:
            self.submission.batch_size = self.rng.choice([1, 2, 50])
            for rank in sorted(self.gpus.keys() - self.held.keys()):
                if batch := self.queue.take(rank):
                    assert batch.jobs == batch.indices and len(batch) <= self.submission.batch_size
                    self.held[rank] = batch
            assert self.held, "jobs wait, and no worker may take them"
            rank = self.rng.choice(sorted(self.held))
            if self.rng.random() < churn:
                self._replace(rank)
            else:
                self._work(rank)
        return self

    def _replace(self, rank):
        newcomer = max(self.gpus) + 1
        self._remove(rank)
        self.gpus[newcomer] = f"new {newcomer}"
        self.queue.join(newcomer, self.gpus[newcomer])

    def _remove(self, rank):
        if rank in self.held:
            self.queue.put_back(self.held.pop(rank))
        del self.gpus[rank]
        self.queue.leave(rank)

    def _work(self, rank):
        batch = self.held.pop(rank)
        job, (index, *_) = batch.part(0, 1), batch.indices
        self.queue.put_back(batch.part(1))
        outcome = self.outcome(index, self.gpus[rank])
        if outcome == "ok":
            for bad in self.queue.succeeded(rank, job):
                self.retired.add(self.gpus[bad])
                self._remove(bad)
        else:
            self.failures[index, outcome] += 1
            if self.queue.failed(rank, job, lost=outcome == "dies"):
                return
        assert index not in self.ended
        self.ended[index] = outcome


def seeded(count):
    for seed in range(count):
        rng = random.Random(seed)
        yield rng, [rng.choice("abcd") for _ in range(rng.randint(1, 6))], rng.randint(0, 3)


def test_every_job_ends_exactly_once_and_is_rerun_as_often_as_promised():
    for rng, gpus, retries in seeded(300):
        count, outcomes = rng.randint(0, 60), ["ok"] * rng.randint(1, 6) + ["raises", "dies"]
        run = Simulation(
            rng, gpus, count, retries, lambda *_, rng=rng, outcomes=outcomes: rng.choice(outcomes)
        )
        run.run(churn=0.03)
        assert sorted(run.ended) == list(range(count)) and run.gpus
        for index, outcome in run.ended.items():
            for kind, allowed in (("raises", retries), ("dies", 2)):
                seen = run.failures[index, kind]
                assert seen == allowed + 1 if outcome == kind else seen <= allowed


def test_bad_jobs_never_retire_a_gpu():
    for rng, gpus, retries in seeded(200):
        outcomes = rng.choices(["ok", "raises", "dies"], k=50)
        run = Simulation(rng, gpus, 50, retries, lambda index, _, outcomes=outcomes: outcomes[index]).run()
        assert run.ended == dict(enumerate(outcomes)) and not run.retired


@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_a_bad_gpu_is_retired_and_costs_no_job(fault):
    for rng, gpus, retries in seeded(200):
        workers = [*gpus, *["bad"] * rng.randint(1, 2)]
        run = Simulation(rng, workers, 150, retries + 1, lambda _, gpu: fault if gpu == "bad" else "ok").run()
        assert set(run.ended.values()) == {"ok"} and run.retired == {"bad"}


def test_few_jobs_are_spread_over_all_workers_whatever_the_batch_size():
    queue = JobQueue()
    for rank in range(4):
        queue.join(rank, str(rank))
    queue.add(JobBatch(Jobs(batch_size=1000), list(range(4)), list(range(4))))
    assert [queue.take(rank).indices for rank in range(4)] == [[0], [1], [2], [3]]


def test_removing_a_submission_leaves_the_others_in_order():
    queue, kept, dropped = JobQueue(), Jobs(), Jobs()
    queue.join(0, "a")
    for index, submission in enumerate([kept, dropped, kept]):
        queue.add(JobBatch(submission, [index], [index]))
    assert [batch.indices for batch in queue.remove(lambda submission: submission is dropped)] == [[1]]
    assert len(queue) == 2 and [queue.take(0).indices for _ in range(2)] == [[0], [2]]


def test_batches_grow_gradually_and_never_outlast_their_target():
    rng = random.Random(0)
    for _ in range(2000):
        size, each = rng.randint(1, LARGEST_BATCH), 10 ** rng.uniform(-8, 1)
        count = rng.randint(1, size)
        after = next_batch_size(size, count, count * each, 0.008)
        assert 1 <= after <= min(LARGEST_BATCH, GROWTH * size)
        assert after == 1 or after * each <= 0.008 * (1 + 1e-9)


@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_jobs_that_fail_at_random_retire_the_bad_gpu_and_no_other(rate):
    rng = random.Random(0)

    def outcome(_, gpu):
        return "raises" if gpu == "bad" or rng.random() < rate else "ok"

    assert Simulation(rng, [*"abcd", "bad"], 5000, 20, outcome).run().retired == {"bad"}


def test_a_job_for_one_worker_waits_for_it_until_it_leaves():
    queue = JobQueue()
    for rank in range(3):
        queue.join(rank, "cpu")
    for index, rank in enumerate([1, 2, 7]):
        queue.add(JobBatch(Jobs(), [index], [index]), rank)
    assert len(queue) == 3 and queue.take(0).indices == [2] and queue.take(0) is None
    queue.leave(2)
    assert queue.take(0).indices == [1] and queue.take(1).indices == [0] and not queue


@pytest.mark.parametrize("is_replaced", [True, False])
def test_on_one_device_a_jobs_last_try_goes_to_the_new_worker(is_replaced):
    queue = JobQueue()
    for rank in range(3):
        queue.join(rank, "cpu")
    queue.add(JobBatch(Jobs(), [0], [0]))
    for rank in (0, 1):
        assert queue.failed(rank, queue.take(rank), lost=True)
    assert queue.take(2) is None
    if not is_replaced:
        queue.leave(1)
    assert queue.take(1 if is_replaced else 2).indices == [0]


@pytest.mark.parametrize("light", [True, False])
def test_only_a_job_that_asks_something_of_a_gpu_clears_it(light):
    queue, retired = JobQueue(), []
    queue.join(0, "good")
    queue.join(1, "bad")
    for index in range(3):
        assert queue.failed(1, JobBatch(Jobs(), [index], [index]), lost=True)
        retired += queue.succeeded(0, queue.take(0))
        queue.succeeded(1, JobBatch(Jobs(JobOptions(light=light)), [0], [0]))
    assert retired == [1] * light
