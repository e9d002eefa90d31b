"""Alternating measurements, and the table that they end in."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

REHEARSAL = "GPUJOBS_REHEARSAL" in os.environ
"""Set by `make gpu-evidence` without a GPU. Benchmarks for GPUs then take a small size, and judge nothing."""


@dataclass(frozen=True)
class Row:
    workload: str
    figures: str
    result: str
    target: str
    met: bool | None
    """None where this machine can't tell."""

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: "not judged"}[self.met]
        return f"| {self.workload} | {self.figures} | {self.result} | {self.target} | {verdict} |"


def timed(action: Callable[[], object]) -> Callable[[], float]:
    """Turn an action into a contender that returns its wall time."""

    def contender() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return contender


def alternate(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's median. They take turns, so that a change in the machine's load hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(contender())
    return {name: statistics.median(values) for name, values in samples.items()}


def figures(seconds: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {value:.3g} s" if value >= 1 else f"{name} {value * 1000:.3g} ms"
        for name, value in seconds.items()
    )


def speedup(workload: str, seconds: dict[str, float], peer: str, target: float, ours: str = "gpujobs") -> Row:
    """The row for "at least `target` times as fast as `peer`"."""
    ratio = seconds[peer] / seconds[ours]
    return Row(workload, figures(seconds), f"{ratio:.2f}× {peer}", f"{target:g}×", ratio >= target)


class Usage(NamedTuple):
    seconds: float
    memory: int
    """The peak of anonymous and shared memory over all processes."""
    written: int
    """The bytes that they sent to a disk."""


def usage_of(command: list[str], environment: dict[str, str] | None = None) -> Usage:
    peak, written, start = 0, 0, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
                peak = max(peak, sum(map(_anonymous, family)) + _shared(family))
                # The count of a process that has ended passes to its parent.
                written = max(written, sum(each.io_counters().write_bytes for each in family))
            time.sleep(0.05)
    assert process.returncode == 0
    return Usage(time.perf_counter() - start, peak, written)


def _anonymous(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def _shared(family: list[psutil.Process]) -> int:
    """Also what nobody has mapped just now."""
    links = [link for each in family for link in Path(f"/proc/{each.pid}/fd").iterdir()]
    segments = [link.stat() for link in links if os.readlink(link).startswith("/memfd:")]
    return sum({each.st_ino: 512 * each.st_blocks for each in segments}.values())
