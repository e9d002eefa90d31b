"""The checks' network in Chainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import chainer
import numpy as np


@contextmanager
def convolution(filters: np.ndarray) -> Iterator[Any]:
    yield chainer.links.Convolution3D(1, len(filters), 3, pad=1, nobias=True, initialW=filters)


def sgd(model: Any, rate: float) -> Any:
    return chainer.optimizers.SGD(rate).setup(model)


def filters_of(model: Any) -> Any:
    return model.W.array


def gradient(model: Any, x: np.ndarray, y: np.ndarray) -> Any:
    return chainer.grad([chainer.functions.softmax_cross_entropy(model(x), y)], [model.W])[0].array
