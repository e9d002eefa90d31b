"""Volumes from a local S3 server. It needs the packages of `make test-storage` on `PYTHONPATH`."""

import os
import sys
import tempfile
from importlib.util import find_spec
from unittest import mock

import numpy as np
import zarr

from benchmarks.harness import Row, alternate, usage_of

SIDE, CHUNK, DELAY = 384, 64, 0.05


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
        url = store.upload(path)

        def infer(source, *more):
            words = ["infer", source, "-o", f"{folder}/out.npy", "--log-dir", folder, "--fresh", "-q", *more]
            return usage_of([sys.executable, "-m", "gpujobs", *words, "--devices", "cpu", "cpu"]).seconds

        infer(url, "--roi", ",".join(["88:104"] * 3), "--normalize", "none")
        count = len(store.chunk_requests())
        yield Row("a 16³ region in one of 216 chunks", "", f"{count} requests", "10", count <= 10)
        store.delay = DELAY
        seconds = alternate({"S3": lambda: infer(url), "disk": lambda: infer(path)}, rounds)
    figures, ratio = (
        ", ".join(f"{name} {s:.1f} s" for name, s in seconds.items()),
        seconds["S3"] / seconds["disk"],
    )
    yield Row(f"`blobs` on {SIDE}³, 50 ms a request", figures, f"{ratio:.2f}× the time", "1.2×", ratio <= 1.2)


BENCHMARKS = {"from_s3": from_s3}
