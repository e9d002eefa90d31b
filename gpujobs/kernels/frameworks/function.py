"""Plain functions of NumPy or CuPy arrays."""

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, refuse_options
from gpujobs.nested import map_leaves

pack = cloudpickle.dumps
unpack = pickle.loads


def identity(function: Any) -> list[Any]:
    """What a fingerprint has to cover."""
    return [function]


class FunctionPredictor(Predictor):
    def __init__(self, function: Callable[[Any], Any], options: PredictorOptions) -> None:
        refuse_options(options, "a plain function")
        self._function = function
        self.takes_device_arrays = options.on_device

    def __call__(self, batch: Any) -> Any:
        return map_leaves(_unwrapped, self._function(batch))


def _unwrapped(value: Any) -> Any:
    """A function that calls a framework may well return that framework's own array type."""
    if hasattr(value, "detach"):
        return value.detach().float().cpu().numpy()
    return value.array if hasattr(value, "unchain") else value


adapt = FunctionPredictor
