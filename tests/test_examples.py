"""Every example runs as its docstring says, on generated data, and ends on a figure that is right."""

import os
import subprocess
import sys

import pytest

from tests.support import DATA, ROOT, needs_data

# The framework that it needs, its arguments, and the bounds of the last number that it prints.
EXAMPLES = {
    "jobs.py": ("numpy", [], (10, 1000)),
    "volumes.py": ("numpy", [], (0.9 * 32**3, 1.1 * 32**3)),
    "training.py": ("torch", [], (0.9, 1)),
    "membranes.py": ("chainer", ["--epochs", "1"], (0.8, 1)),
}


def last_figure(name, *arguments):
    pytest.importorskip(EXAMPLES[name][0])
    environment = os.environ | {"GPUJOBS_CORES": "2"}  # two workers, however large the machine
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_example(name):
    _, arguments, (low, high) = EXAMPLES[name]
    assert low <= last_figure(name, *arguments) <= high


@needs_data
def test_membranes_are_told_from_cells_in_real_slices():
    assert last_figure("membranes.py", DATA / "em" / "train.npz", "--epochs", "1") > 0.75
