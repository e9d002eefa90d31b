"""`gpujobs demo`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from gpujobs.cli import infer, options
from gpujobs.devices import gpu_required, place
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.log.files import atomic_file
from gpujobs.text import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_log_dir(parser)
    options.add_devices(parser)


def run(args: argparse.Namespace) -> int:
    if visible_gpus() and not find_spec("cupy") and not gpu_required():
        note("CuPy is missing, so the demo takes CPU workers; for the GPUs, add the extra cuda13 or cuda12")
        args.devices = ["cpu"] * (len(place(args.devices)) if args.devices else usable_cores())
    args.log_dir.mkdir(parents=True, exist_ok=True)
    volume = args.log_dir / "demo-volume.npy"
    _write_volume(volume)
    note(f"made {volume}; this is now the same as: gpujobs infer {volume}")
    parser = argparse.ArgumentParser()
    infer.add_arguments(parser)
    infer.run(
        parser.parse_args(["--fresh", "--", str(volume)], namespace=args)
    )  # with the options given here
    note("for a page on this run, with a picture of the result: gpujobs report")
    return 0


def _write_volume(path: Path, shape: tuple[int, int, int] = (192, 256, 256), spots: int = 600) -> None:
    """Bright balls of several sizes in noise."""
    import numpy as np

    random = np.random.default_rng(0)
    volume = random.standard_normal(shape, np.float32) * 20 + 200
    for centre, radius in zip(random.random((spots, 3)) * shape, random.uniform(1.5, 5, spots), strict=True):
        box = tuple(
            slice(max(0, int(c - 3 * radius)), min(n, int(c + 3 * radius) + 1))
            for c, n in zip(centre, shape, strict=True)
        )
        distances = sum((axis - c) ** 2 for axis, c in zip(np.ogrid[box], centre, strict=True))
        volume[box] += 600 * np.exp(-distances / (2 * radius**2))
    with atomic_file(path) as file:
        np.save(file, volume.astype(np.uint16))
