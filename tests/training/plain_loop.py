"""A PyTorch set-up, run through `train_multi` and through the loop that its user would write."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from gpujobs import train_multi
from gpujobs.nested import map_leaves
from tests.training import torch_kit as kit
from tests.training.cases import assert_close, cpus


@dataclass
class Script:
    model: Any
    optimizer: Any = None
    loss: Callable[..., Any] = F.cross_entropy
    on_epoch: Callable[..., Any] | None = None

    def __post_init__(self):
        self.optimizer = self.optimizer or kit.sgd(self.model, momentum=0.5)

    def train(self, data, devices, epochs, **options):
        return train_multi(data, cpus(devices), epochs, **vars(self), **options)

    def loop(self, data, epochs):
        for epoch in range(epochs):
            for x, *targets in map_leaves(torch.tensor, data):
                self.optimizer.zero_grad()
                self.loss(self.model(*x if isinstance(x, tuple) else (x,)), *targets).backward()
                self.optimizer.step()
            if self.on_epoch:
                self.on_epoch({"epoch": epoch})
        return self

    def state(self):
        of_loss = kit.weights(self.loss) if isinstance(self.loss, torch.nn.Module) else {}
        return kit.weights(self.model) | {f"loss.{name}": array for name, array in of_loss.items()}


def assert_as_plain_loop(build, data, devices=2, epochs=3, stop_after=None, **options):
    """With `stop_after`, the script ends after so many epochs, and a new one continues its run."""
    if stop_after:
        options["run_dir"] = "run"
        build().train(data, devices % 3 + 1, stop_after, **options)
    history = (script := build()).train(data, devices, epochs, **options)
    assert_close(script.state(), build().loop(data, epochs).state(), 1e-8)
    return history
