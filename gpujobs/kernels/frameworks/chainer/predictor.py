"""Inference with Chainer links."""

import copy
from typing import Any

import chainer
import cloudpickle
import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.chainer.checkpoints import load_weights
from gpujobs.kernels.frameworks.chainer.common import check_device, to_array
from gpujobs.kernels.frameworks.predictor import (
    Predictor,
    PredictorOptions,
    Signature,
    refuse_compiling,
    with_keys,
)
from gpujobs.nested import map_leaves


class ChainerPredictor(Predictor):
    input_errors = (*Predictor.input_errors, chainer.utils.type_check.InvalidType)

    def __init__(self, link: Any, options: PredictorOptions) -> None:
        if options.precision == "bf16":
            raise InputError("Chainer has no bf16; use fp16 or fp32")
        refuse_compiling(options, "a Chainer link")
        check_device(options.device)
        # A Classifier wants labels as well and returns a loss; the network is its predictor.
        self._link = link = link.predictor if isinstance(link, chainer.links.Classifier) else link
        if options.weights is not None:
            load_weights(link, options.weights, options.weights_key)
        unset = [name for name, parameter in link.namedparams() if parameter.array is None]
        if unset:
            raise InputError(
                f"the link's parameter {unset[0]} has no values yet; give weights, or call it once"
            )
        double = {parameter.dtype.name for parameter in link.params()} == {"float64"}
        self._dtype = np.dtype(
            "float16" if options.precision == "fp16" else "float64" if double else "float32"
        )
        _cast(link, self._dtype)
        if options.device.is_gpu:
            link.to_device(int(options.device))
        self.signature = Signature.of_weights(p.ndim for name, p in link.namedparams() if name.endswith("/W"))

    @staticmethod
    def pack(link: Any) -> bytes:
        return cloudpickle.dumps(link if link.xp is np else copy.deepcopy(link).to_device("@numpy"))

    @staticmethod
    def identity(link: Any) -> list[Any]:
        return list(link.links())

    def __call__(self, batch: Any) -> Any:
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            return map_leaves(to_array, with_keys(self._link(batch.astype(self._dtype, copy=False))))

    def weights(self) -> Any:
        return {name: chainer.cuda.to_cpu(parameter.array) for name, parameter in self._link.namedparams()}


def _cast(root: Any, dtype: np.dtype[Any]) -> None:
    for link in root.links():
        if isinstance(link, chainer.links.BatchNormalization) and dtype == np.float16:
            continue  # it takes half-precision input, and keeps its statistics in float32
        for name in link._params:
            parameter = getattr(link, name)
            parameter.cleargrad()
            parameter.array = parameter.array.astype(dtype, copy=False)
        for name in link._persistent:
            value = getattr(link, name)
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                setattr(link, name, value.astype(dtype, copy=False))
