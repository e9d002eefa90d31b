"""The network of `gpujobs devices --check`, in Chainer."""

from typing import Any

import chainer
import numpy as np


def convolution(filters: np.ndarray) -> Any:
    return chainer.links.Convolution3D(1, len(filters), 3, pad=1, nobias=True, initialW=filters)


def sgd(model: Any, rate: float) -> Any:
    return chainer.optimizers.SGD(rate).setup(model)
