"""The networks of the GPU benchmarks, which need only PyTorch, and the peers' whole commands.

`python -m benchmarks.gpu_models monai|loop fp32|fp16 IN OUT` goes from one .npy file to another with its
labels, and prints the seconds that it worked, which leave out imports and the start of CUDA.
"""

import sys
import time
from importlib.util import find_spec
from itertools import product

import numpy as np
import torch
from torch import nn

from benchmarks import volume_models

WINDOW, BATCH, CLASSES = 64, 16, 4


class Residual(nn.Module):
    def __init__(self, main, shortcut):
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x):
        return self.main(x) + self.shortcut(x)


class Skip(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def plain_unet():
    """MONAI's U-Net of `volume_models`, layer for layer."""

    def activated(layer):
        return nn.Sequential(layer, nn.BatchNorm3d(layer.out_channels), nn.PReLU())

    def down(given, made, stride):
        first, second = nn.Conv3d(given, made, 3, stride, 1), nn.Conv3d(made, made, 3, 1, 1)
        shortcut = nn.Conv3d(given, made, 3, stride, 1) if stride > 1 else nn.Conv3d(given, made, 1)
        return Residual(nn.Sequential(activated(first), activated(second)), shortcut)

    def up(given, made, finish=activated):
        wider = activated(nn.ConvTranspose3d(given, made, 3, 2, 1, 1))
        return nn.Sequential(wider, Residual(finish(nn.Conv3d(made, made, 3, 1, 1)), nn.Identity()))

    torch.manual_seed(0)
    bottom = Skip(down(32, 64, 1))  # from the inside out, as MONAI draws its weights
    middle = Skip(down(16, 32, 2), bottom, up(96, 16))
    return nn.Sequential(down(1, 16, 2), middle, up(32, CLASSES, nn.Sequential)).eval()


def unet():
    """MONAI's own where it is installed, so that its slow import is charged to every contender."""
    return volume_models.unet() if find_spec("monai") else plain_unet()


def resnet():
    """ResNet-50."""

    def normed(given, made, size, stride=1):
        return [nn.Conv2d(given, made, size, stride, size // 2, bias=False), nn.BatchNorm2d(made)]

    relu = nn.ReLU(inplace=True)
    layers, given = [*normed(3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride, made = 2 if width > 64 and not block else 1, 4 * width
            main = [*normed(given, width, 1), relu, *normed(width, width, 3, stride), relu]
            shortcut = nn.Sequential(*([] if block else normed(given, made, 1, stride)))
            layers += [Residual(nn.Sequential(*main, *normed(width, made, 1)), shortcut), relu]
            given = made
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(given, 1000))


def monai(values, net):
    from monai.inferers import sliding_window_inference

    return sliding_window_inference(values[None, None], WINDOW, BATCH, net, 0.5, "gaussian")[0]


def loop(values, net):
    """Its sums are not divided by the weights, which would change no label."""
    line = torch.exp(-0.5 * ((torch.arange(WINDOW) - (WINDOW - 1) / 2) / (WINDOW / 8)) ** 2)
    weights = (line[:, None, None] * line[:, None] * line).clamp(min=1e-3).to(values.device)
    starts = [[*range(0, length - WINDOW, WINDOW // 2), length - WINDOW] for length in values.shape]
    boxes = [tuple(slice(start, start + WINDOW) for start in corner) for corner in product(*starts)]
    sums = torch.zeros(CLASSES, *values.shape, device=values.device)
    for first in range(0, len(boxes), BATCH):
        batch = boxes[first : first + BATCH]
        scores = net(torch.stack([values[box] for box in batch])[:, None]) * weights
        for box, score in zip(batch, scores, strict=True):
            sums[:, *box].add_(score)
    return sums


def main(peer, precision, source, out):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net, began = unet().to(device), time.perf_counter()
    with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=precision == "fp16"):
        scores = {"monai": monai, "loop": loop}[peer](torch.from_numpy(np.load(source)).to(device), net)
        np.save(out, scores.argmax(0).to(torch.uint8).cpu().numpy())
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
