"""Volumes from a local S3 server. It needs the packages of `make test-storage` on `PYTHONPATH`."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from unittest import mock

import numpy as np
import zarr

from benchmarks.bench_volumes import CPUS, WINDOWS
from benchmarks.harness import Row, alternate, figures, timed

SIDE, CHUNK, DELAY = 384, 64, 0.05
WORKLOADS = {"`blobs`": [], "the U-Net in windows": [*WINDOWS, "--activation", "argmax"]}


def from_s3(rounds):
    """Whole commands. The server takes its time from the same cores."""
    if not find_spec("moto"):
        return
    from tests.storage.server import serving

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ),
        serving(os.environ.__setitem__) as store,
    ):
        values = np.random.default_rng(0).integers(0, 256, (SIDE,) * 3, np.uint8)
        zarr.create_array(path := f"{folder}/v.zarr", data=values, chunks=(CHUNK,) * 3)
        url, out = store.upload(path), f"{folder}/out.zarr"

        def infer(source, out, *more):
            words = ["infer", source, "-o", out, "--log-dir", folder, "--fresh", "-q", *more, *CPUS]
            command = [sys.executable, "-m", "gpujobs", *words]
            return timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

        infer(url, out, "--roi", ",".join(["88:104"] * 3), "--normalize", "none")()
        count = len(store.chunk_requests())
        yield Row("a 16³ region in one of 216 chunks", "", f"{count} requests", "10", count <= 10)
        store.delay = DELAY
        for name, options in WORKLOADS.items():
            places = {
                "disk": (path, out),
                "from S3": (url, out),
                "from and to S3": (url, store.url("o.zarr")),
            }
            seconds = alternate({way: infer(*each, *options) for way, each in places.items()}, rounds)
            for way in list(places)[1:]:
                ratio = seconds[way] / seconds["disk"]
                yield Row(f"{name} {way}", figures(seconds), f"{ratio:.2f}× the time", "1.2×", ratio <= 1.2)


BENCHMARKS = {"from_s3": from_s3}
