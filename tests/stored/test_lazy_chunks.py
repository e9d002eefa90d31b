"""`lazy-1` has the digests that `run(IMAGE)` left."""

import shutil
from pathlib import Path

import dask.array
import pytest

import gpujobs
from tests.stored.samples import IMAGE

SAMPLE = Path(__file__).parent / "lazy-1"


def run(image):
    gpujobs.infer(dask.array.from_array(image, 12), abs, ["cpu"], run_dir="run")


@pytest.mark.parametrize("change", [0, 1])
def test_the_digests_hold_for_just_the_same_values(change, capfd):
    shutil.copytree(SAMPLE, "run")
    run(IMAGE + change)
    assert "read again: 4 chunks" in capfd.readouterr().err
    assert (Path("run/chunks-0.bin").read_bytes() != (SAMPLE / "chunks-0.bin").read_bytes()) == change
