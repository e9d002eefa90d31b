"""A U-Net's windows on a GPU, from a .npy file to another with labels. `make gpu-evidence` runs these.

Commands are timed whole. Beside that stand the seconds that each worked, which leave out its start.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pynvml

from benchmarks.bench_volumes import our_command, volume_of, working_span
from benchmarks.harness import REHEARSAL, Row
from gpujobs.devices.gpus import gpu_states, visible_gpus

SHAPE = (64, 64, 112) if REHEARSAL else (512, 512, 512)
TITLE = f"U-Net, {'×'.join(map(str, SHAPE))} to labels"
MODEL = ["--model", f"{Path(__file__).with_name('gpu_models.py')}:unet", "--window", "64"]
AGREEMENT = 0.99
"""The share of labels that must be the same. Rounding decides between classes that nearly tie."""


class Run(NamedTuple):
    seconds: float
    working: float
    busy: float = float("nan")
    """The first GPU's mean load while it worked, as NVML gives it."""

    def __str__(self) -> str:
        busy = "" if np.isnan(self.busy) else f", {self.busy:.0%} busy"
        return f"{self.seconds:.3g} s ({self.working:.3g} s working{busy})"


Contender = Callable[[Path, str], Run]
"""It takes the volume, and the name under which to save the labels."""


def ours(*options: str, devices: int = 1) -> Contender:
    def run(volume: Path, name: str) -> Run:
        chosen = [*MODEL, "--activation", "argmax", "--devices", *map(str, range(devices)), *options]
        read_load, loads, began = _load_reader(), [], time.perf_counter()
        with subprocess.Popen(our_command(volume, name, chosen), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                loads.append((time.time(), read_load()))
                time.sleep(0.02)
        seconds = time.perf_counter() - began
        assert process.returncode == 0, f"{name} ended with code {process.returncode}"
        first, last = working_span(volume)
        during = [load for moment, load in loads if first <= moment <= last]
        return Run(seconds, last - first, statistics.fmean(during or [np.nan]))

    return run


def _load_reader() -> Callable[[], float]:
    """`gpu_states` asks the driver too much to be called fifty times a second."""
    states = gpu_states()
    if not states or states[0].load is None:
        return lambda: np.nan
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByUUID(states[0].uuid)
    return lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100


def peer(function: str, precision: str) -> Contender:
    def run(volume: Path, name: str) -> Run:
        files, began = [volume, volume.with_name(f"{name}.npy")], time.perf_counter()
        same_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "".join(visible_gpus()[:1])}
        command = [sys.executable, "-m", "benchmarks.gpu_models", function, precision, *files]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=same_gpu).stdout
        return Run(time.perf_counter() - began, float(printed.split()[-1]))

    return run


def race(contenders: dict[str, Contender], rounds: int) -> dict[str, Run]:
    """Each one's medians. They take turns, and must all give the first one's labels."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    with volume_of(*SHAPE) as volume:
        for name, contender in [*contenders.items()] * rounds:
            volume.with_name(f"{name}.npy").unlink(missing_ok=True)
            os.sync()  # so that nobody pays for the writes of the one before
            runs[name].append(contender(volume, name))
            print(f"{name}: {runs[name][-1]}", file=sys.stderr, flush=True)  # in case time runs out
        expected, *others = (np.load(volume.with_name(f"{name}.npy")) for name in contenders)
    assert np.mean(expected == expected.flat[0]) < AGREEMENT, "labels that are all one prove nothing"
    for name, found in zip([*contenders][1:], others, strict=True):
        assert (share := np.mean(found == expected)) >= AGREEMENT, f"{name}: only {share:.1%} agree"
    return {name: Run(*np.median(each, axis=0)) for name, each in runs.items()}


def _row(workload: str, runs: dict[str, Run], own: str, other: str, target: str = "", met=None) -> Row:
    whole, working = (runs[other][part] / runs[own][part] for part in (0, 1))
    shown = "; ".join(f"{name} {run}" for name, run in runs.items())
    return Row(f"{TITLE}, {workload}", shown, f"{whole:.2f}× {other}, {working:.2f}× working", target, met)


def beside_peers(precision: str, rounds: int) -> Iterator[Row]:
    contenders = {"the loop": peer("loop", precision), "gpujobs": ours("--precision", precision)}
    if find_spec("monai"):
        contenders["MONAI"] = peer("monai", precision)
    runs = race(contenders, rounds)
    if "MONAI" in runs:
        own, pair = runs["gpujobs"], {name: runs[name] for name in ("gpujobs", "MONAI")}
        met = bool(runs["MONAI"].seconds >= 1.5 * own.seconds and own.busy >= 0.9)
        judged = not REHEARSAL and not np.isnan(own.busy)
        yield _row(precision, pair, "gpujobs", "MONAI", "1.5×, 90% busy", met if judged else None)
    yield _row(precision, {name: runs[name] for name in ("gpujobs", "the loop")}, "gpujobs", "the loop")


def with_flags(flags: str, rounds: int) -> Iterator[Row]:
    """The first run of `--compile` fills the compiler's cache, and the others find it full."""
    precision = "fp16" if visible_gpus() else "fp32"  # most CPUs take minutes for a window in fp16
    flagged = ours("--precision", precision, *flags.split())
    first = {"their first run": flagged} if "--compile" in flags else {}
    runs = race({"the default": ours("--precision", precision), **first, "with the flags": flagged}, rounds)
    yield _row(f"{precision}, `{flags}`", runs, "with the flags", "the default")


def all_gpus(rounds: int) -> Iterator[Row]:
    count = max(2, len(visible_gpus()))
    runs = race({"one GPU": ours(), f"{count} GPUs": ours(devices=count)}, rounds)
    yield _row("fp32, all GPUs", runs, f"{count} GPUs", "one GPU")


def _given_gpus(least: int, benchmark: Callable[[int], Iterator[Row]], rounds: int) -> Iterator[Row]:
    if REHEARSAL or len(visible_gpus()) >= least:
        yield from benchmark(rounds)
    else:
        yield Row(TITLE, "", "no GPU is visible" if least == 1 else f"needs {least} GPUs", "", None)


BENCHMARKS = {
    "fp32": partial(_given_gpus, 1, partial(beside_peers, "fp32")),
    "fp16": partial(_given_gpus, 1, partial(beside_peers, "fp16")),
    "graphs": partial(_given_gpus, 1, partial(with_flags, "--cuda-graphs")),
    "compile": partial(_given_gpus, 1, partial(with_flags, "--compile")),
    "both": partial(_given_gpus, 1, partial(with_flags, "--compile --cuda-graphs")),
    "all": partial(_given_gpus, 2, all_gpus),
}
