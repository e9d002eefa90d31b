"""Networks for the predictors' tests, with their own frameworks' results to hold ours against."""

import numpy as np
import torch
from torch import nn

from gpujobs.devices import Device
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import resolve


def on_worker(model):
    """The model as a worker holds it, in this process."""
    return Ensemble(resolve(model), Device(), 1)


def loaded(model, values):
    return on_worker(model)(values[None].copy())[None][0]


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


class ResidualUNet(nn.Module):
    """It is 2-D and halves the size twice, so it takes only multiples of 4."""

    def __init__(self, channels=1, levels=2):
        super().__init__()
        self.down, self.block = nn.Conv2d(channels, 4, 3, 2, 1), small_net(rank=2, channels=4)
        self.inner = ResidualUNet(4, levels - 1) if levels > 1 else nn.Conv2d(4, 2, 3, padding=1)
        self.up = nn.ConvTranspose2d(6, 2, 3, 2, 1, output_padding=1)

    def forward(self, x):
        x = self.down(x).relu()
        return self.up(torch.cat([x, self.block(x) + self.inner(x)], dim=1))


def meshnet(weights=None, layer=nn.Conv3d):
    dilations = (1, 2, 4, 8, 16, 8, 4, 2, 1)
    convs = [layer(5 if i else 1, 5, 3, padding=d, dilation=d) for i, d in enumerate(dilations)]
    convs.append(layer(5, 3, 1))
    for i, conv in enumerate(convs if weights is not None else ()):
        conv.load_state_dict(
            {name: torch.from_numpy(weights[f"conv{i}.{name}"]) for name in ("weight", "bias")}
        )
    return nn.Sequential(*[layer for conv in convs for layer in (conv, nn.ReLU())][:-1])
