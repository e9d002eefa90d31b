"""Networks for the adapters' tests, with their own frameworks' results to hold ours against."""

import numpy as np
import torch
from torch import nn


def small_net(rank=3, channels=1, seed=0):
    torch.manual_seed(seed)
    conv, norm = (nn.Conv3d, nn.BatchNorm3d) if rank == 3 else (nn.Conv2d, nn.BatchNorm2d)
    net = nn.Sequential(
        conv(channels, 4, 3, padding=1), norm(4), nn.ReLU(), nn.Dropout(), conv(4, 2, 3, padding=1)
    )
    net[1].running_mean.normal_()
    return net


def one_pass(net, values):
    """For `(C, *size)`."""
    with torch.no_grad():
        return net.eval()(torch.from_numpy(np.ascontiguousarray(values[None], np.float32)))[0].numpy()


def meshnet(weights=None):
    dilations = (1, 2, 4, 8, 16, 8, 4, 2, 1)
    convs = [nn.Conv3d(5 if i else 1, 5, 3, padding=d, dilation=d) for i, d in enumerate(dilations)]
    convs.append(nn.Conv3d(5, 3, 1))
    for i, conv in enumerate(convs if weights is not None else ()):
        conv.load_state_dict(
            {name: torch.from_numpy(weights[f"conv{i}.{name}"]) for name in ("weight", "bias")}
        )
    return nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU())][:-1])
