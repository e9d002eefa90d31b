"""The network of `gpujobs devices --check`, in PyTorch."""

from typing import Any

import numpy as np
import torch


def convolution(filters: np.ndarray) -> Any:
    model = torch.nn.Conv3d(1, len(filters), 3, padding=1, bias=False)
    model.load_state_dict({"weight": torch.from_numpy(filters)})
    return model


def sgd(model: Any, rate: float) -> Any:
    return torch.optim.SGD(model.parameters(), rate)
