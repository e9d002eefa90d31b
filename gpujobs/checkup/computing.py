"""Checks of inference on each device against SciPy, and of a training step on all devices against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, special

from gpujobs.checkup.catalogue import Devices, WrongAnswer, deviation
from gpujobs.errors import GpujobsError
from gpujobs.inference.api import infer
from gpujobs.inference.tiling import Tiles, Windows
from gpujobs.kernels.blobs import SCALES
from gpujobs.kernels.frameworks.learner import learner_for
from gpujobs.kernels.model import Model
from gpujobs.text import counted
from gpujobs.training.train import train_multi

TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
"""The frameworks let recent GPUs convolve in TF32, which keeps 10 bits of each factor."""
FILTERS = (np.sin(np.arange(108) ** 2) / 4).astype(np.float32).reshape(4, 1, 3, 3, 3)
"""The weights of the one convolution that each framework builds: 1 channel to 4, padded, no bias.
A shipped model file holds them too, so they come from a formula: NumPy's random streams may change."""


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def blobs(devices: Devices) -> str:
    volume = _noise(24, 40, 48)
    expected = np.max([-(s**2) * ndimage.gaussian_laplace(volume, s) for s in SCALES], axis=0)
    return _on_each(devices, volume, "blobs", None, expected, TOLERANCE)


def blending(devices: Devices) -> str:
    volume, model = _noise(24, 40, 48), Model(lambda batch: 2 * batch + 1, on_device=True)
    return _on_each(devices, volume, model, Windows(16), 2 * volume + 1, TOLERANCE)


def inference(devices: Devices, self_test: ModuleType) -> str:
    volume, model = _noise(24, 40, 48), self_test.convolution(FILTERS)
    expected = np.stack([ndimage.correlate(volume, kernel, mode="constant") for (kernel,) in FILTERS])
    return _on_each(devices, volume, model, Tiles(halo=1, size=24), expected, TF32_TOLERANCE)


def _on_each(
    devices: Devices, volume: np.ndarray, model: Any, tiling: Any, expected: np.ndarray, tolerance: float
) -> str:
    """Each device gets a run of its own, since in a shared run a bad GPU might be given no work."""

    def error_on(device: int | str) -> float:
        where = "the CPU" if device == "cpu" else f"GPU {device}"
        try:
            found = infer(volume, model, [device], tiling=tiling, progress=False)
        except GpujobsError as error:
            raise WrongAnswer(f"on {where}: {error}") from error
        return deviation(f"the result on {where}", found, expected, tolerance)

    distinct = list(dict.fromkeys(devices))
    with ThreadPoolExecutor(len(distinct)) as threads:
        return f"within {max(threads.map(error_on, distinct)):.0e} of SciPy"


def training(devices: Devices, self_test: ModuleType) -> str:
    x, model = _noise(2 * len(devices) + 1, 1, 8, 8, 8), self_test.convolution(FILTERS)
    y, optimizer = (x[:, 0] > 0).astype(np.int32), self_test.sgd(model, rate=1.0)
    train_multi([(x, y)], devices, 1, model=model, optimizer=optimizer, progress=False)
    (trained,) = learner_for(model, optimizer).weights().values()
    error = deviation("the update", FILTERS - trained, _gradient(x, y), TF32_TOLERANCE)
    return f"a step on {counted(len(devices), 'workers')}, within {error:.0e} of NumPy"


def _gradient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The gradient of the convolution's mean cross-entropy with respect to its filters."""
    padded = np.pad(x[:, 0], [(0, 0), (1, 1), (1, 1), (1, 1)])
    patches = sliding_window_view(padded, (1, 3, 3, 3)).reshape(y.size, -1)
    errors = special.softmax(patches @ FILTERS.reshape(4, -1).T, axis=1) - np.eye(4)[y.ravel()]
    return (errors.T @ patches / y.size).reshape(FILTERS.shape)
