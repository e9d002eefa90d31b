"""Every example runs as its docstring says, on generated data, and ends on a figure that is right."""

import runpy
import sys

import pytest

from tests.support import DATA, ROOT, needs_data

# The framework that it needs, its arguments, and the bounds of the last number that it prints.
EXAMPLES = {
    "jobs.py": ("numpy", [], (10, 1000)),
    "objects.py": ("numpy", [], (120, 120)),
    "volumes.py": ("numpy", [], (0.9 * 32**3, 1.1 * 32**3)),
    "training.py": ("torch", [], (0.9, 1)),
    "membranes.py": ("chainer", ["--epochs", "1"], (0.8, 1)),
}
IN_HUB = {"embeddings.py", "lora.py"}
"""These need the Hugging Face libraries, and run in tests/hub."""


@pytest.fixture
def last_figure(monkeypatch, capfd):
    def run(name, *arguments):
        pytest.importorskip(EXAMPLES[name][0])
        monkeypatch.setenv("GPUJOBS_CORES", "2")  # two workers, however large the machine
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return float(capfd.readouterr().out.split()[-1])

    return run


@pytest.mark.parametrize("name", sorted({path.name for path in (ROOT / "examples").glob("*.py")} - IN_HUB))
def test_example(name, last_figure):
    _, arguments, (low, high) = EXAMPLES[name]
    assert low <= last_figure(name, *arguments) <= high


@needs_data
def test_membranes_are_told_from_cells_in_real_slices(last_figure):
    assert last_figure("membranes.py", DATA / "em" / "train.npz", "--epochs", "1") > 0.75
