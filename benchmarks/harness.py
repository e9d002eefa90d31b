"""Alternating measurements, and the table that they end in."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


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
