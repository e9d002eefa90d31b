"""`python -m benchmarks.soak`: kill a pool's workers at random moments, and check that nothing shows.

Kills land in jobs, between them, in the middle of a large result and while a worker starts. Three in a
row may hit one job, which then fails as documented; that is counted.
"""

import argparse
import ctypes
import faulthandler
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

from gpujobs import DevicePool, JobError

WORKERS = 3
KILLS_PER_POOL = 100
HANG_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36


def job(index, table):
    """Mostly tiny, and so batched; some slow, some with a large result, some with a shared argument."""
    if index % 97 == 0:
        time.sleep(0.004)
    if index % 211 == 0:
        return np.full(300_000, index)
    return index if table is None else int(table[index % len(table)]) - index % len(table) + index


def is_right(index, value):
    return bool(len(value) == 300_000 and (value == index).all()) if index % 211 == 0 else value == index


def kill_workers(count, rng, tally):
    """The workers are this process's grandchildren, by way of the forkserver."""
    while count:
        time.sleep(rng.expovariate(1 / 0.06))
        with suppress(psutil.Error, IndexError):
            rng.choice([each for server in psutil.Process().children() for each in server.children()]).kill()
            tally["kills"] += 1
            count -= 1


def one_pool(kills, rng, tally):
    table, given = np.arange(200_000), Counter()
    killer = threading.Thread(target=kill_workers, args=(kills, rng, tally), daemon=True)

    def jobs():
        while killer.is_alive():
            index = given["jobs"]
            given["jobs"] += 1
            yield index, table if index % 401 == 0 else None

    with DevicePool(["cpu"] * WORKERS) as pool:
        pool.submit(job, 1, None).result()
        killer.start()
        received = 0
        for received, value in enumerate(pool.imap(job, jobs(), on_error="collect"), 1):
            if received % 1000 == 0:
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            if isinstance(value, JobError):
                assert value.index == received - 1 and "SIGKILL" in value.reason, value
                tally["jobs killed three times"] += 1
            else:
                assert is_right(received - 1, value), f"job {received - 1} gave {value!r}"
    assert received == given["jobs"], f"{received} results for {given['jobs']} jobs"
    tally["jobs"] += received


def soak(kills, seed):
    rng, tally, descriptors = random.Random(seed), Counter({"jobs killed three times": 0}), []
    while tally["kills"] < kills:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        one_pool(min(KILLS_PER_POOL, kills - tally["kills"]), rng, tally)
        descriptors.append(psutil.Process().num_fds())
        print(", ".join(f"{count:,} {name}" for name, count in tally.items()), flush=True)
    assert descriptors[-1] <= descriptors[0], f"descriptors leak: {descriptors}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inner", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inner:
        soak(args.kills, args.seed)
        return
    # In a process of its own, so that what it leaves behind can be seen. Its orphans become our children.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.soak", "--inner", *sys.argv[1:]]
        subprocess.run(command, env=os.environ | {"TMPDIR": scratch}, check=True)
        _, processes = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=5)
        assert not processes and not os.listdir(scratch), f"left behind: {processes} {os.listdir(scratch)}"
    print("No result was lost, doubled or misplaced, and no process or file was left.")


if __name__ == "__main__":
    main()
