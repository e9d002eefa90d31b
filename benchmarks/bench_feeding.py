"""How fast the host can feed a device: 512³ in 128³ windows to labels, with a model that only waits."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.bench_volumes import MODELS, ON_CPU, our_command, volume_of, working_span
from benchmarks.harness import Row, Usage, usage_of
from benchmarks.volume_models import WAIT
from gpujobs.text import size

WINDOWS = 7**3
OPTIONS = ["--model", f"{MODELS}:waiting", "--window", "128", "--activation", "argmax"]


def _ours(volume: Path, classes: int, workers: int = 1) -> Usage:
    os.sync()
    command = our_command(volume, "labels", [*OPTIONS, "--devices", *["cpu"] * workers])
    return usage_of(command, os.environ | {"CLASSES": str(classes)})


def _monai(volume: Path, classes: int) -> Usage:
    command = [sys.executable, MODELS, "monai_waiting", str(volume), str(volume.with_name("monai.npy"))]
    return usage_of(command, ON_CPU | {"CLASSES": str(classes)})


def _busy(volume: Path) -> float:
    """The model's share of the last run's time, from its first block on."""
    first, last = working_span(volume)
    return WINDOWS * WAIT / (last - first)


def _median(runs: list[Usage]) -> Usage:
    return Usage(*np.median(runs, axis=0))


def _shown(usage: Usage) -> str:
    return f"{usage.seconds:.3g} s, {size(usage.memory)} of memory, {size(usage.written)} written"


def two_classes(rounds: int) -> Iterator[Row]:
    with volume_of(512, 512, 512) as volume:
        usage, busy = _median([_ours(volume, 2) for _ in range(rounds)]), _busy(volume)
    beyond = max(0, usage.written - 512**3)
    result = f"{size(beyond)} beyond the labels, {busy:.0%} busy"
    yield Row("a waiting model, 2 classes", _shown(usage), result, "no seam files", beyond < 512**3 / 4)


def fourteen_classes(rounds: int) -> Iterator[Row]:
    with volume_of(512, 512, 512) as volume:
        runs = [(_monai(volume, 14), _ours(volume, 14)) for _ in range(rounds)]
        (peer, usage), busy = (_median([*each]) for each in zip(*runs, strict=True)), _busy(volume)
    ratio = peer.seconds / usage.seconds
    yield Row(
        "a waiting model, 14 classes",
        f"{_shown(usage)}; MONAI {peer.seconds:.3g} s, {size(peer.memory)}",
        f"{ratio:.2f}× MONAI, {busy:.0%} busy",
        "1×, under 1 GB written",
        ratio >= 1 and usage.written < 1e9,
    )


def whole_body(rounds: int) -> Iterator[Row]:
    """One run each, since they take minutes and only their bytes are judged."""
    with volume_of(512, 512, 512) as volume:
        for workers, words in ((1, "one worker"), (2, "two workers")):
            usage = _ours(volume, 105, workers)
            met = usage.memory < 16e9 and usage.written < 10e9
            workload = f"a waiting model, 105 classes, {words}"
            yield Row(workload, _shown(usage), size(usage.memory), "16 GB, under 10 GB written", met)


BENCHMARKS = {run.__name__: run for run in (two_classes, fourteen_classes, whole_body)}
