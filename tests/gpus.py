"""Fixtures for code that needs a GPU. `cupy_on_host/cupy/__init__.py` says what the simulation refuses."""

import os
import sys
from importlib import import_module

import pytest

from gpujobs.devices.gpus import visible_gpus
from tests.support import ROOT

STAND_INS = ROOT / "tests" / "cupy_on_host"
_REPLACED = ("cupy", "cupyx", "pynvml")


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _REPLACED}


@pytest.fixture
def simulated_gpus(own_folder_and_devices, monkeypatch):
    """Four simulated GPUs, here and in every process started from here. Gives the stand-in for `cupy`.

    PyTorch sees them only in those other processes, and Chainer and ONNX Runtime never do.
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


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """Runs a test on simulated GPUs and, where there are any, on real ones."""
    if request.param == "real":
        return pytest.importorskip("cupy")
    return request.getfixturevalue("simulated_gpus")


def need_gpus(count):
    if len(visible_gpus()) < count:
        pytest.skip(f"needs {count} GPUs")
