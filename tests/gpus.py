"""Fixtures for code that needs a GPU. `cupy_on_host/cupy/__init__.py` says what the simulation refuses."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from importlib import import_module

import pytest

from gpujobs.devices.gpus import visible_gpus
from tests.support import ROOT

STAND_INS = ROOT / "tests" / "cupy_on_host"
_REPLACED = ("cuda_on_host", "cupy", "cupyx", "pynvml")


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _REPLACED}


@pytest.fixture
def simulated_gpus(own_folder_and_devices, monkeypatch):
    """Four simulated GPUs, here and in every process started from here. Gives the stand-in for `cupy`.

    PyTorch and ONNX Runtime see them only in those other processes, and Chainer never does.
    """
    monkeypatch.setenv("SIMULATED_GPUS", "4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS), prepend=os.pathsep if os.getenv("PYTHONPATH") else None)
    monkeypatch.syspath_prepend(STAND_INS)
    real = _take_modules()
    try:
        yield import_module("cupy")
    finally:
        _take_modules()
        sys.modules.update(real)


@pytest.fixture
def without_cupy(simulated_gpus, monkeypatch):
    """The simulated GPUs, on a machine where CuPy isn't installed."""
    monkeypatch.setenv("PYTHON_WITHOUT_CUPY", "1")  # a variable that starts so gets a forkserver of its own
    _take_modules()
    monkeypatch.setattr(sys, "meta_path", import_module("without_cupy").finders())


@dataclass
class Counts:
    waits: int = 0
    """Calls that block the host: `synchronize`, `item`, `get`, a blocking copy, `nonzero` and their like."""
    uploaded: int = 0
    downloaded: int = 0
    unpinned: int = 0
    """Those of the uploaded and downloaded bytes that were not in pinned memory."""
    waits_at: Counter = field(default_factory=Counter)
    """By the caller's `file:line`."""
    kernels: Counter = field(default_factory=Counter)
    """Launches by name, in `make test-cupy`. Otherwise only replays count, as "graph"."""


@pytest.fixture
def gpu_counts(tmp_path, monkeypatch):
    """A function that gives the simulated GPUs' `Counts` in all processes since it was last called."""
    path = tmp_path / "gpu-counts"
    monkeypatch.setenv("SIMULATED_COUNTS", str(path))

    def take():
        counts = Counts()
        for line in file:
            kind, amount, place = line.rstrip().split(" ", 2)
            assert kind != "faults", place.replace("\\n", "\n")
            if kind == "kernels":
                counts.kernels[place] += 1
            else:
                vars(counts)[kind] += int(amount)
            if kind == "waits":
                counts.waits_at[place.removeprefix(f"{ROOT}/")] += 1
        return counts

    with path.open("w+") as file:
        yield take
        take()  # for the faults that the stub driver could not raise


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """Runs a test on simulated GPUs and, where there are any, on real ones."""
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("simulated_gpus")


def need_gpus(count):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPUs")
