"""Fixtures for code that needs a GPU. `cupy_on_host/cupy/__init__.py` says what the simulation refuses."""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import pytest

from gpujobs.devices.gpus import visible_gpus
from tests.cupy_on_host.without_cupy import finders
from tests.support import ROOT

STAND_INS = ROOT / "tests" / "cupy_on_host"
_REPLACED = ("cuda_on_host", "cupy", "cupyx", "pynvml")


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _REPLACED}


@pytest.fixture
def simulated_gpus(request, own_folder_and_devices, monkeypatch):
    """Four simulated GPUs, here and in every process started from here. Gives the stand-in for `cupy`.

    PyTorch and ONNX Runtime see them only in those other processes, and Chainer never does.
    """
    assert not request.node.get_closest_marker("gpu"), "a simulated test must not count as a real one"
    monkeypatch.setenv("SIMULATED_GPUS", "4")
    monkeypatch.setenv("SIMULATED_PROCESSES", os.getcwd() + "-processes")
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
    monkeypatch.setattr(sys, "meta_path", finders())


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
def gpu_counts(request, tmp_path, monkeypatch):
    """A function that gives the simulated GPUs' `Counts` in all processes since it was last called.

    Real GPUs count nothing, so a test's run on them gets None.
    """
    if request.node.get_closest_marker("gpu"):
        yield None
        return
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


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request, own_folder_and_devices, monkeypatch):
    """Likewise, with CuPy hidden. Gives a device list of four, which repeats GPUs where there are fewer."""
    if request.param == "simulated":
        request.getfixturevalue("without_cupy")
    elif not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch can't use the GPUs")
    else:
        # Last, so that the simulation keeps its own `sitecustomize` when `make gpu-evidence` rehearses.
        path = filter(None, [os.getenv("PYTHONPATH"), str(ROOT / "tests" / "cupy_hidden"), str(ROOT)])
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(path))
        monkeypatch.setenv("PYTHON_WITHOUT_CUPY", "1")
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # the tests' tolerances are for whole float32
        monkeypatch.setattr(sys, "meta_path", finders())
        monkeypatch.delitem(sys.modules, "cupy", raising=False)
    return [worker % len(visible_gpus()) for worker in range(4)]


def put_on_gpu(number, *pids):
    """Have NVML show these processes on a simulated GPU, in place of any others."""
    (folder := Path(os.environ["SIMULATED_PROCESSES"])).mkdir(exist_ok=True)
    (folder / "new").write_text(" ".join(map(str, pids)))
    (folder / "new").rename(folder / str(number))


def need_card():
    """For a test marked `gpu` that the simulation can't rehearse."""
    if "SIMULATED_GPUS" in os.environ:
        pytest.skip("needs CUDA itself")


def need_gpus(count):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPUs")
