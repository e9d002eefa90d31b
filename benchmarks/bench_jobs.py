"""Jobs beside the usual pools, two workers each. Every pool lives in a process of its own."""

import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

from benchmarks import pools
from benchmarks.harness import Row, alternate, figures, speedup
from gpujobs import DevicePool

HANG = 10.0
PEERS = [name for name in pools.POOLS if name != "gpujobs"]


@contextmanager
def _started(name, **options):
    """A process with that pool, which is warm, and the seconds from its launch to its first result."""
    launched = time.time()
    command = [sys.executable, "-m", "benchmarks.pools", name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process, float(process.stdout.readline()) - launched
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _ask(process, workload):
    print(workload, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _race(workload, rounds, names=pools.POOLS):
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_started(name))[0] for name in names}
        return alternate({name: partial(_ask, each, workload) for name, each in processes.items()}, rounds)


def empty(rounds):
    yield speedup("10,000 empty jobs", _race("empty", rounds), "joblib", 1.5)


def shared(rounds):
    yield speedup("64 jobs indexing one 64 MB array", _race("shared", rounds), "joblib", 1.5)


def summed(rounds):
    seconds = _race("summed", rounds, ["gpujobs", "joblib"])
    yield speedup("64 jobs each summing all of that array", seconds, "joblib", 1.5)


def results(rounds):
    seconds = _race("results", rounds)
    yield speedup("64 jobs returning 8 MB each", seconds, min(PEERS, key=seconds.get), 2)


def _near_ideal(title, workload, ideal, margin, rounds):
    seconds = _race(workload, rounds)
    over = seconds["gpujobs"] / ideal - 1
    yield Row(title, figures(seconds), f"{over:.1%} over {ideal:g} s", f"{margin:.0%}", over <= margin)


def start(rounds):
    def first_result(name):
        with _started(name) as (_, seconds):
            return seconds

    seconds = alternate({name: partial(first_result, name) for name in pools.POOLS}, rounds)
    yield speedup("from launching Python to the first result", seconds, "joblib", 1)


def killed(rounds):
    def fate(name):
        with (
            tempfile.TemporaryDirectory() as folder,
            _started(name, stderr=subprocess.DEVNULL) as (process, _),
        ):
            print(f"killed {folder}/died", file=process.stdin, flush=True)
            if not select.select([process.stdout], [], [], HANG)[0]:
                return "hangs"
            return "finishes" if process.stdout.readline() else "fails"

    fates = {name: fate(name) for name in pools.POOLS}
    listed = ", ".join(f"{name} {each}" for name, each in fates.items())
    yield Row("one worker killed", listed, fates["gpujobs"], "finishes", fates["gpujobs"] == "finishes")


def million(rounds):
    memory, began = [], time.perf_counter()
    with DevicePool(["cpu"] * pools.WORKERS) as pool:
        for index, value in enumerate(pool.imap(pools.empty, iter(range(1_000_000))), 1):
            assert value == index - 1
            if index % 100_000 == 0:
                memory.append(psutil.Process().memory_info().rss / 1e6)
    seconds = time.perf_counter() - began
    seen = f"{seconds:.2f} s; {memory[0]:.1f} MB after 100,000 jobs, then at most {max(memory):.1f} MB"
    growth = max(memory) - memory[0]
    yield Row("a million jobs through imap", seen, f"grew {growth:.1f} MB", "flat (under 5 MB)", growth < 5)


BENCHMARKS = {
    "empty": empty,
    "shared": shared,
    "summed": summed,
    "results": results,
    "slow_first": partial(_near_ideal, "8 jobs of 0.25 s, then 120 of 2 ms", "slow-first", 1.12, 0.05),
    "slow_last": partial(_near_ideal, "2,000 empty jobs, then 8 of 0.25 s", "slow-last", 1.0, 0.3),
    "start": start,
    "killed": killed,
    "million": million,
}
