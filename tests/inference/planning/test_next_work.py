"""Who does what, without processes: seeded runs of workers that finish in any order, die, leave and come."""

import random
from collections import Counter

import pytest

from gpujobs.inference.planning.next_work import BlockQueue, Part
from gpujobs.inference.planning.plan import GridPlan
from gpujobs.inference.tiling import Windows
from gpujobs.loaders.volumes.boxes import whole
from tests.inference.planning.test_plan import layout_for, random_plan


class Worker:
    """Like a real one, it may report a job's parts and joins only with the next job."""

    def __init__(self, plan):
        self.plan, self.serial, self.joins, self.late = plan, 0, {}, ([], [])

    def run(self, job):
        self.serial += 1
        assert not job.opened & self.joins.keys()
        self.joins |= {n: {shard.source for shard in self.plan.join(n).shards} for n in job.opened}
        for target, source in (*job.delivered, *(Part(n, job.unit) for n in job.kept)):
            self.joins[target].remove(source)  # which raises for a part that comes twice
        written = [target for target, missing in self.joins.items() if not missing]
        self.joins = {target: missing for target, missing in self.joins.items() if missing}
        now, earlier = ([Part(n, job.unit) for n in job.sent], written), self.late
        self.late = ([], []) if job.upcoming is None else now
        return (earlier[0] + now[0], earlier[1] + now[1]) if job.upcoming is None else earlier


def simulate(plan, queue, ranks, ahead, lead, draw, trouble=0.0):
    """All jobs, and the joins in the order of their writing. Without `draw`, workers take turns."""
    workers, running, jobs, written = {}, [], [], []
    while queue.joined < plan.count:
        if draw and draw.random() < trouble:
            ranks = [*draw.sample(ranks, len(ranks) - 1), max(ranks) + 1]
        queue.use(ranks)
        running += filter(None, (queue.take(rank, ahead, lead) for rank in ranks))
        if not running and queue.joined == plan.count:
            break
        jobs.append(job := running.pop(draw.randrange(len(running)) if draw else 0))
        if not job.serial:
            workers[job.worker] = Worker(plan)
        if draw and draw.random() < trouble:
            queue.finish(job, [Part(n, job.unit) for n in job.kept | job.sent], [], lost=True)
        else:
            assert workers[job.worker].serial == job.serial
            sent, joins = workers[job.worker].run(job)
            queue.finish(job, sent, joins)
            written += joins
    return jobs, written


@pytest.mark.parametrize("trouble", [0, 0.01, 0.3])
def test_every_join_gets_each_of_its_parts_once_whatever_happens(trouble):
    for seed in range(80):
        draw, (plan, *_) = random.Random(seed), random_plan(seed)
        joined = draw.choice([0, draw.randint(0, plan.count)])
        beyond = {n for n in range(joined + 1, min(joined + 9, plan.count)) if draw.random() < 0.3}
        left = [n for n in range(joined, plan.count) if n not in beyond]
        stored = {Part(n, s.source) for n in left[:5] for s in plan.join(n).shards if draw.random() < 0.3}
        queue, ranks = BlockQueue(plan, joined, beyond, stored), list(range(draw.randint(1, 5)))
        jobs, written = simulate(plan, queue, ranks, draw.randint(1, 30), draw.randint(0, 9), draw, trouble)
        assert sorted(written) == [n for n in left if plan.join(n).shards], seed
        first_times = [job.unit for job in jobs if job.unit is not None and not job.is_repeat]
        assert len(set(first_times)) == len(first_times) == plan.count - queue.reused, seed
        assert len(jobs) < 100 * plan.count, seed
        assert trouble or not any(job.is_repeat for job in jobs), seed


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_neighbouring_blocks_go_to_one_worker_and_are_read_ahead(workers):
    shape = (1024, 1024, 1024)
    plan = GridPlan(
        layout_for(Windows((128,) * 3), shape, 14, seam_budget=1 << 40, on_gpu=True), shape, whole(shape)
    )
    lead = plan.cycle(workers)
    jobs, _ = simulate(plan, BlockQueue(plan), list(range(workers)), lead + 6 * workers, lead, None)
    sent, kept = (sum(len(getattr(job, name)) for job in jobs) for name in ("sent", "kept"))
    assert sent <= (workers - 1) / 14 * (sent + kept)  # a cut between two of 15 rows of windows
    units = Counter(job.worker for job in jobs if job.unit is not None)
    assert max(units.values()) <= min(units.values()) + 2
    announced = {(job.worker, job.upcoming) for job in jobs}
    assert sum((job.worker, job.unit) in announced for job in jobs) > 0.95 * plan.count
