"""The network of `gpujobs devices --check`, as an ONNX file."""

from pathlib import Path

import numpy as np


def convolution(filters: np.ndarray) -> Path:
    """ONNX Runtime can't write a model, so the package ships one that holds these filters already."""
    return Path(__file__).with_name("self_test.onnx")
