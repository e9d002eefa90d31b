"""A Dask cluster on 127.0.0.1 whose workers only wait, so that all CPU time is the cost of feeding them."""

import os
import resource
import statistics
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Row
from gpujobs import DevicePool
from tests.dask_cluster import DaskCluster
from tests.slow_link import slow_link

SECONDS = 4.0
"""Of waiting, for each worker in each round."""
DASK_WORKERS = 8
"""More would fill a small machine. Ours lie under these, each with its own stream and process."""


@contextmanager
def _cluster(workers):
    with tempfile.TemporaryDirectory() as folder, DaskCluster(Path(folder)) as dask:
        dask.reset(workers)
        yield dask


@contextmanager
def _warm_pool(address, count, **options):
    def process_id(seconds):
        time.sleep(seconds)
        return os.getpid()

    with DevicePool(cluster=address, **options) as pool:
        while len(set(pool.map(process_id, [0.5] * count))) < count:
            pass
        yield pool


def _in_batches(pool, seconds, count):
    assert sum(1 for _ in pool.imap(time.sleep, (seconds for _ in range(count)))) == count


def _one_by_one(pool, seconds, count):
    for future in [pool.submit(time.sleep, seconds) for _ in range(count)]:
        future.result()


def _measure(pool, workers, feed, seconds, processes=()):
    """The busy share, and each process's CPU seconds for one job."""
    count = round(workers * SECONDS / seconds)
    before, began = [sum(each.cpu_times()[:2]) for each in processes], time.perf_counter()
    feed(pool, seconds, count)
    busy = SECONDS / (time.perf_counter() - began)
    return busy, *(
        (sum(each.cpu_times()[:2]) - old) / count for each, old in zip(processes, before, strict=True)
    )


def busy(rounds, workers=2):
    with _cluster(workers) as dask:
        for delay in (0, 0.05):
            link = slow_link(dask.address, delay) if delay else nullcontext(dask.address)
            with link as address, _warm_pool(address, workers) as pool:
                for name, feed in (("imap", _in_batches), ("submit", _one_by_one)):
                    share = statistics.median(_measure(pool, workers, feed, 0.01)[0] for _ in range(rounds))
                    title = (
                        f"jobs of 10 ms by {name}"
                        + f", {delay * 1000:g} ms added to a round trip" * bool(delay)
                    )
                    yield Row(title, f"{workers} Dask workers", f"{share:.1%} busy", "90%", share >= 0.9)


def waiting(workers, rounds, seconds=0.5):
    """The caller and the scheduler each have one thread to spend."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with (
        _cluster(DASK_WORKERS) as dask,
        _warm_pool(dask.address, workers, per_device=workers // DASK_WORKERS) as pool,
    ):
        processes = psutil.Process(), psutil.Process(dask.scheduler.pid)
        samples = [_measure(pool, workers, _one_by_one, seconds, processes) for _ in range(rounds)]
    share, caller, scheduler = map(statistics.median, zip(*samples, strict=True))
    costs = f"CPU time a unit: caller {caller * 1000:.2f} ms, scheduler {scheduler * 1000:.2f} ms"
    result = f"{share:.0%} busy; room for {1 / max(caller, scheduler):,.0f} units/s"
    yield Row(f"{workers} workers, units of {seconds:g} s", costs, result, "none", None)


BENCHMARKS = {"busy": busy, **{f"waiting{count}": partial(waiting, count) for count in (16, 64, 256)}}
