"""Volumes, beside MONAI, Dask and a hand-written loop. Commands are timed whole, from file to file."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import gpujobs
from benchmarks import volume_models
from benchmarks.harness import Row, alternate, figures, speedup, timed, usage_of
from gpujobs.text import size

MODELS = volume_models.__file__
CPUS = ["--devices", "cpu", "cpu"]
UNET = ["--model", f"{MODELS}:unet"]
WINDOWS = [*UNET, "--window", "64"]
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"}


@contextmanager
def volume_of(*shape: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path, random = Path(folder, "volume.npy"), np.random.default_rng(0)
        volume = np.lib.format.open_memmap(path, "w+", np.float32, shape)
        for plane in volume:
            plane[...] = random.standard_normal(plane.shape, np.float32)
        volume.flush()
        yield path


def our_command(volume: Path, name: str, options: list[str]) -> list[str]:
    places = ["-o", str(volume.with_name(f"{name}.npy")), "--log-dir", str(volume.with_name("log"))]
    return [sys.executable, "-m", "gpujobs", "infer", str(volume), *places, "--fresh", "--quiet", *options]


def working_span(volume: Path) -> tuple[float, float]:
    """When the last run of `our_command` began its first block, and ended its last."""
    logs = volume.with_name("log").glob("*/events.jsonl")
    events = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    begun = max(event["time"] for event in events if event["event"] == "start")
    work = [event for event in events if event["event"] == "work" and event["start"] >= begun]
    return min(event["start"] for event in work), max(event["end"] for event in work)


def contender(command: list[str], out: Path, environment: dict[str, str] | None = None):
    def run() -> float:
        out.unlink(missing_ok=True)
        os.sync()  # so that nobody pays for the writes of the one before
        return timed(
            lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        )()

    return run


def ours(volume: Path, name: str, options: list[str]):
    return contender(our_command(volume, name, options), volume.with_name(f"{name}.npy"))


def peer(volume: Path, name: str, environment: dict[str, str] | None = ON_CPU):
    out = volume.with_name(f"{name}.npy")
    return contender([sys.executable, MODELS, name, str(volume), str(out)], out, environment)


def check_same(volume: Path, name: str, other: str, tolerance: float) -> None:
    result, expected = (np.load(volume.with_name(f"{each}.npy"), "r") for each in (name, other))
    assert abs(result - expected).max() <= tolerance * np.ptp(expected), f"{name} differs from {other}"


def unet(rounds: int) -> Iterator[Row]:
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()
    with volume_of(320, 320, 320) as volume:
        contenders = {
            "MONAI": peer(volume, "monai"),
            "fp32": ours(volume, "fp32", [*WINDOWS, *CPUS]),
            "tiles": ours(volume, "tiles", [*UNET, *CPUS]),
        }
        if has_bf16:
            contenders["bf16"] = ours(volume, "bf16", [*WINDOWS, *CPUS, "--precision", "bf16"])
        seconds = alternate(contenders, rounds)
        check_same(volume, "fp32", "monai", 1e-5)
    for name, workload, target in (
        ("fp32", "windows, fp32", 1.5),
        ("bf16", "windows, bf16", 2),
        ("tiles", "exact tiles", 3),
    ):
        if name in seconds:
            yield speedup(
                f"U-Net, 320³, {workload}",
                {"MONAI": seconds["MONAI"], "gpujobs": seconds[name]},
                "MONAI",
                target,
            )
    if not has_bf16:
        yield Row("U-Net, 320³, windows, bf16", "", "this CPU has no bf16", "2×", None)


def blobs(rounds: int) -> Iterator[Row]:
    with volume_of(256, 256, 256) as volume:
        seconds = alternate({"Dask": peer(volume, "dask"), "gpujobs": ours(volume, "blobs", CPUS)}, rounds)
        check_same(volume, "blobs", "dask", 1e-5)
    yield speedup("blobs, 256³", seconds, "Dask", 2)


def points(rounds: int) -> Iterator[Row]:
    """The loop's time depends on its allocator's past, so it gets a new process, and both settings."""
    net, (image, positions) = volume_models.patch_classifier(), volume_models.patch_inputs()
    results = {}

    def loop(folder: str, **settings: str) -> float:
        command = [sys.executable, MODELS, "loop", f"{folder}/loop.npy"]
        return float(
            subprocess.run(command, check=True, stdout=subprocess.PIPE, env=ON_CPU | settings).stdout
        )

    def call() -> None:
        results["gpujobs"] = gpujobs.multi_inference(image, positions, net, ["cpu", "cpu"], patch=61)[0]

    gpujobs.multi_inference(image, positions[:9], net, ["cpu"], patch=61)  # the fork server imports PyTorch
    kept = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            "loop": partial(loop, folder),
            "loop with our heap settings": partial(loop, folder, **kept),
            "gpujobs": timed(call),
        }
        seconds = alternate(contenders, rounds)
        np.testing.assert_allclose(results["gpujobs"], np.load(f"{folder}/loop.npy"), atol=1e-5)
    yield speedup("100,000 patches of 61²", seconds, "loop", 1.4)


def memory(rounds: int) -> Iterator[Row]:
    options = [
        "--model",
        f"{MODELS}:many_classes",
        "--window",
        "64",
        "--overlap",
        "0.25",
        "--activation",
        "argmax",
    ]
    measured = []
    for depth in (128, 1280):
        with volume_of(depth, 256, 256) as volume:
            command = our_command(volume, "labels", [*options, *CPUS])
            measured.append(np.median([usage_of(command) for _ in range(rounds)], axis=0))
    (small_time, small, _), (large_time, large, _) = measured
    yield Row(
        "32 classes to labels, 1280×256×256",
        f"{size(large)} in {large_time:.3g} s; at a tenth the depth {size(small)} in {small_time:.3g} s",
        f"{size(large)}, {large / small:.2f}× the tenth",
        "under 1 GB and 1.25×",
        large < 1e9 and large < 1.25 * small,
    )


def cluster(rounds: int) -> Iterator[Row]:
    from tests.dask_cluster import DaskCluster

    with (
        volume_of(320, 320, 320) as volume,
        tempfile.TemporaryDirectory() as folder,
        DaskCluster(Path(folder)) as dask,
    ):
        dask.reset(2)
        contenders = {
            "local": ours(volume, "local", [*WINDOWS, *CPUS]),
            "Dask": ours(volume, "dask", [*WINDOWS, "--cluster", dask.address]),
        }
        seconds = alternate(contenders, rounds)
        check_same(volume, "dask", "local", 0)
    ratio = seconds["Dask"] / seconds["local"]
    yield Row(
        "U-Net, 320³, through Dask",
        figures(seconds),
        f"{ratio:.2f}× the time",
        "at most 1.15×",
        ratio <= 1.15,
    )


BENCHMARKS = {run.__name__: run for run in (unet, blobs, points, memory, cluster)}
