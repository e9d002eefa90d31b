"""The checks' network in PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def convolution(filters: np.ndarray) -> Iterator[Any]:
    model = torch.nn.Conv3d(1, len(filters), 3, padding=1, bias=False)
    model.load_state_dict({"weight": torch.from_numpy(filters)})
    yield model


def sgd(model: Any, rate: float) -> Any:
    return torch.optim.SGD(model.parameters(), rate)


def filters_of(model: Any) -> Any:
    return model.weight.detach().numpy()


def gradient(model: Any, x: np.ndarray, y: np.ndarray) -> Any:
    loss = torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y).long())
    return torch.autograd.grad(loss, model.weight)[0].numpy()
