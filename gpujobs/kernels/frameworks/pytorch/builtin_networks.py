"""The built-in PyTorch networks, in 2-D or 3-D: a U-Net and a patch classifier."""

import math
from typing import Any

import torch
from torch import nn

from gpujobs.kernels.sources.trained_folder import Architecture


def build(architecture: Architecture) -> Any:
    return {"unet": UNet, "classifier": Classifier}[architecture.name](architecture)


class UNet(nn.Module):
    """Maps `(N, channels, *size)` to logits `(N, classes, *size)`, for any size."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        rank = len(shape.kernels[0])
        self.multiple = [math.prod(along) for along in zip(*shape.strides, strict=True)]
        self.down = _encoder(shape)
        self.up, self.merge = nn.ModuleList(), nn.ModuleList()
        for level in reversed(range(len(shape.widths) - 1)):
            width, stride = shape.widths[level], shape.strides[level + 1]
            self.up.append(_layer("ConvTranspose", rank)(shape.widths[level + 1], width, stride, stride))
            self.merge.append(nn.Sequential(*_unit(width, width, shape.kernels[level])))
        self.head = _layer("Conv", rank)(shape.widths[0], shape.classes, 1)

    def forward(self, x: Any) -> Any:
        size = x.shape[2:]
        missing = [-length % multiple for length, multiple in zip(size, self.multiple, strict=True)]
        if any(missing):
            x = nn.functional.pad(x, [side for extra in reversed(missing) for side in (0, extra)])
        x, skips = _channels_last(x), []
        for level in self.down:
            x = level(x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, reversed(skips[:-1]), strict=True):
            x = merge(up(x) + skip)
        return self.head(x)[(..., *map(slice, size))]


class Classifier(nn.Module):
    """Maps patches `(N, channels, *size)` to logits `(N, classes)`."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.down = _encoder(shape)
        self.head = nn.Linear(2 * shape.widths[-1], shape.classes)

    def forward(self, x: Any) -> Any:
        x = _channels_last(x)
        for level in self.down:
            x = level(x)
        # The class is that of the patch's centre, which an average alone would lose sight of.
        centre = x[(..., *(length // 2 for length in x.shape[2:]))]
        return self.head(torch.cat([centre, x.flatten(2).mean(2)], dim=1))


def _encoder(shape: Architecture) -> Any:
    inputs = (shape.channels, *shape.widths[:-1])
    levels = zip(inputs, shape.widths, shape.kernels, shape.strides, strict=True)
    return nn.ModuleList(
        nn.Sequential(*_unit(before, width, kernel, stride), *_unit(width, width, kernel))
        for before, width, kernel, stride in levels
    )


def _unit(before: int, after: int, kernel: tuple[int, ...], stride: Any = 1) -> list[Any]:
    padding = [length // 2 for length in kernel]
    convolution = _layer("Conv", len(kernel))(before, after, kernel, stride, padding, bias=False)
    return [convolution, _layer("BatchNorm", len(kernel))(after), nn.ReLU(inplace=True)]


def _layer(kind: str, rank: int) -> Any:
    return getattr(nn, f"{kind}{rank}d")


def _channels_last(x: Any) -> Any:
    """The layout in which convolutions run fastest. Each layer passes it on."""
    return x.to(memory_format=torch.channels_last_3d if x.ndim == 5 else torch.channels_last)
