"""Checks of inference on each device against SciPy, and of a training step on all against one process."""

from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np
from scipy import ndimage

from gpujobs.checkup.verdicts import Entries, Wrong, deviation
from gpujobs.errors import GpujobsError
from gpujobs.inference.api import infer
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.kernels.blobs import SCALES
from gpujobs.kernels.model import Model
from gpujobs.text import counted
from gpujobs.training.train import train_multi

TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
"""The frameworks let recent GPUs convolve in TF32, which keeps 10 bits of each factor."""
RATE = 1.0


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _filters() -> np.ndarray:
    """The weights of the one convolution that each framework builds: 1 channel to 4, padded, no bias."""
    return _noise(4, 1, 3, 3, 3) / 4


def blobs(entries: Entries) -> str:
    volume = _noise(24, 40, 48)
    expected = np.max([-(s**2) * ndimage.gaussian_laplace(volume, s) for s in SCALES], axis=0)
    return _on_each(entries, volume, "blobs", None, expected, TOLERANCE)


def blending(entries: Entries) -> str:
    volume, model = _noise(24, 40, 48), Model(lambda batch: 2 * batch + 1, on_device=True)
    return _on_each(entries, volume, model, Windows(16), 2 * volume + 1, TOLERANCE)


def inference(entries: Entries, framework: ModuleType) -> str:
    volume, filters = _noise(24, 40, 48), _filters()
    expected = np.stack([ndimage.correlate(volume, kernel, mode="constant") for (kernel,) in filters])
    with framework.convolution(filters) as model:
        return _on_each(entries, volume, model, Tiles(halo=1, size=24), expected, TF32_TOLERANCE)


def _on_each(
    entries: Entries, volume: np.ndarray, model: Any, tiling: Any, expected: np.ndarray, tolerance: float
) -> str:
    """One run for each device: in a common run, a bad GPU might get no unit."""

    def error_on(entry: int | str) -> float:
        where = "the CPU" if entry == "cpu" else f"GPU {entry}"
        try:
            found = infer(volume, model, [entry], tiling=tiling, progress=False)
        except GpujobsError as error:
            raise Wrong(f"on {where}: {error}") from error
        return deviation(f"the result on {where}", found, expected, tolerance)

    distinct = list(dict.fromkeys(entries))
    with ThreadPoolExecutor(len(distinct)) as threads:
        return f"within {max(threads.map(error_on, distinct)):.0e} of SciPy"


def training(entries: Entries, framework: ModuleType) -> str:
    x, filters = _noise(2 * len(entries) + 1, 1, 8, 8, 8), _filters()
    y = (x[:, 0] > 0).astype(np.int32)
    with framework.convolution(filters) as model:
        expected = RATE * framework.gradient(model, x, y)
        train_multi([(x, y)], entries, 1, model=model, optimizer=framework.sgd(model, RATE), progress=False)
        error = deviation("the update", filters - framework.filters_of(model), expected, TF32_TOLERANCE)
    workers = counted(len(entries), "workers")
    return f"a step on {workers}, within {error:.0e} of one CPU process"
