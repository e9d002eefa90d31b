"""The usual pools behind one call, `run(f, jobs)`, each warm and with its ordinary settings.

This imports nothing heavy, since the peers' workers import it and one benchmark times a cold start.
"""

import sys
import time
from contextlib import contextmanager

WORKERS = 2


def empty(index):
    return index


def peek(array, index):
    return float(array[index * 1000])


def total(array, index):
    return float(array.sum()) + index


def fill(index):
    import numpy as np

    return np.full(1_000_000, float(index))


def nap(seconds):
    if seconds:
        time.sleep(seconds)
    return seconds


def die_once(marker, index):
    import os

    if index == 5 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), 9)
    return index


@contextmanager
def _gpujobs():
    from gpujobs import DevicePool

    with DevicePool(["cpu"] * WORKERS) as pool:
        yield lambda f, jobs: list(pool.imap(f, jobs))


@contextmanager
def _joblib():
    from joblib import Parallel, delayed

    with Parallel(WORKERS) as parallel:
        yield lambda f, jobs: parallel(delayed(f)(*job) for job in jobs)


@contextmanager
def _mpire():
    from mpire import WorkerPool

    with WorkerPool(WORKERS, keep_alive=True) as pool:
        yield lambda f, jobs: pool.map(f, jobs, concatenate_numpy_output=False)


@contextmanager
def _futures():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(WORKERS) as pool:
        yield lambda f, jobs: list(pool.map(f, *zip(*jobs, strict=True)))


@contextmanager
def _multiprocessing():
    from multiprocessing import Pool

    with Pool(WORKERS) as pool:
        yield pool.starmap


@contextmanager
def dask_client():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@contextmanager
def _dask():
    def run(f, jobs):
        columns = list(zip(*jobs, strict=True))
        if hasattr(columns[0][0], "nbytes"):  # one array for all jobs, which Dask's manual says to scatter
            columns[0] = [client.scatter(columns[0][0], broadcast=True, hash=False)] * len(jobs)
        return client.gather(client.map(f, *columns, pure=False))

    with dask_client() as client:
        yield run


POOLS = {
    "gpujobs": _gpujobs,
    "joblib": _joblib,
    "mpire": _mpire,
    "concurrent.futures": _futures,
    "multiprocessing.Pool": _multiprocessing,
    "Dask": _dask,
}


def _serve(name):
    """Answer each line of stdin, which names a workload, with the seconds that it took."""
    from benchmarks import pools

    with POOLS[name]() as run:
        run(pools.empty, [(0,)])
        print(time.time(), flush=True)
        for line in sys.stdin:
            f, jobs, check = pools.workload(*line.split())
            run(f, jobs[-4:] if f is not pools.nap else [(0.01,)] * 4)  # imports, in every worker
            f, jobs, check = pools.workload(*line.split())
            start = time.perf_counter()
            results = run(f, jobs)
            assert check(results), f"{name} gave wrong results"
            print(time.perf_counter() - start, flush=True)
            del results, jobs


def workload(name, marker=""):
    """A function, its jobs, and a check of their results. Arrays are new, so no pool has seen them."""
    if name in ("shared", "summed"):
        import numpy as np

        array = np.arange(8_000_000, dtype=float)
        f, jobs = peek if name == "shared" else total, [(array, i) for i in range(64)]
        last = f(*jobs[-1])
        return f, jobs, lambda got: len(got) == 64 and got[-1] == last
    if name == "results":
        # Every page is read, so that a result which is only mapped pays for its page faults.
        return (
            fill,
            [(i,) for i in range(64)],
            lambda got: all((a[::512] == i).all() for i, a in enumerate(got)),
        )
    if name == "killed":
        return die_once, [(marker, i) for i in range(20)], lambda got: got == list(range(20))
    f, values = {
        "empty": (empty, list(range(10_000))),
        "slow-first": (nap, [0.25] * 8 + [0.002] * 120),
        "slow-last": (nap, [0] * 2000 + [0.25] * 8),
    }[name]
    return f, [(value,) for value in values], lambda got: got == values


if __name__ == "__main__":
    _serve(sys.argv[1])
