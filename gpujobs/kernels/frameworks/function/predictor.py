"""Inference with a plain function."""

from collections.abc import Callable
from typing import Any

from gpujobs.devices import Device
from gpujobs.kernels.device_arrays import HostArrays
from gpujobs.kernels.frameworks import FRAMEWORKS, is_instance
from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, refuse_options, with_keys
from gpujobs.nested import map_leaves


class FunctionPredictor(Predictor):
    def __init__(self, function: Callable[[Any], Any], options: PredictorOptions) -> None:
        refuse_options(options, "a plain function")
        self._function = function
        self._on_device = options.on_device

    def arrays(self, device: Device) -> HostArrays:
        return super().arrays(device) if self._on_device else HostArrays()

    def __call__(self, batch: Any) -> Any:
        return map_leaves(_to_array, with_keys(self._function(batch)))


def _to_array(value: Any) -> Any:
    """A function that calls a framework may well return that framework's own array type."""
    for framework in FRAMEWORKS:
        if is_instance(value, framework.array_class):
            return framework.module("common").to_array(value)
    return value
