"""The built-in networks' optimizer: Muon (Jordan et al., 2024) for hidden filters, and AdamW for the rest.

`torch.optim.Muon` takes neither convolutions nor a second kind of parameter, and computes in bf16, which most
CPUs emulate.
"""

from typing import Any

import torch

from gpujobs.kernels.frameworks.objectives import BETAS, WEIGHT_DECAY

FILTER_RATE = 4
"""The filters' learning rate, as a multiple of AdamW's."""
QUINTIC, ROUNDS = (3.4445, -4.775, 2.0315), 5
"""Muon's Newton-Schulz iteration. It takes singular values from 0.002 up to between 0.68 and 1.21."""


class Muon(torch.optim.Optimizer):
    def __init__(self, network: Any, rate: float) -> None:
        filters = {p: None for p in network.parameters() if p.ndim > 2 and p is not network.head.weight}
        groups = [
            {"params": [p for p in network.parameters() if p not in filters]},
            {"params": list(filters), "lr": FILTER_RATE * rate},
        ]
        super().__init__(groups, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group, direction in zip(self.param_groups, (_adam, _muon), strict=True):
            for p in group["params"]:
                if p.grad is not None:
                    p.mul_(1 - group["lr"] * WEIGHT_DECAY)
                    p.sub_(direction(p.grad, self.state[p]), alpha=group["lr"])


def _adam(gradient: Any, state: dict[str, Any]) -> Any:
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["step"] += 1
    mean, square = (
        state[name].lerp_(value, 1 - beta) / (1 - beta ** state["step"])
        for name, value, beta in zip(("mean", "square"), (gradient, gradient.square()), BETAS, strict=True)
    )
    return mean / (square.sqrt() + 1e-8)


def _muon(gradient: Any, state: dict[str, Any]) -> Any:
    if not state:
        state.update(mean=torch.zeros_like(gradient))
    ahead = gradient.lerp(state["mean"].lerp_(gradient, 1 - BETAS[0]), BETAS[0]).flatten(1)
    return orthogonal(ahead).reshape(gradient.shape) * max(1, len(ahead) / ahead.shape[1]) ** 0.5


def orthogonal(matrix: Any) -> Any:
    """The matrix with its singular values near 1. The rounds work on its small Gram matrix alone."""
    if len(matrix) > matrix.shape[1]:
        return orthogonal(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    for _ in range(ROUNDS):
        factor = QUINTIC[0] * identity + QUINTIC[1] * gram + QUINTIC[2] * gram @ gram
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix
