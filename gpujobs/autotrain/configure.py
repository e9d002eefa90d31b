"""What is chosen from the data: the patch, the network, the normalisation and the mirroring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from gpujobs.kernels.sources.trained_folder import Architecture

Size = tuple[int, ...]
ClassVoxels = dict[int, np.ndarray]
"""For each class, some of the voxels that have it, as rows of indices."""

SMALLEST_LEVEL = 4
MOST_LEVELS = 6
THINNEST_VOLUME = 8
"""With fewer slices than this, they are taken one at a time."""


@dataclass(frozen=True)
class Budget:
    """What one kind of device can train in fair time and memory."""

    crop_voxels: dict[int, int]
    """The most voxels in a crop, by the number of its axes."""
    piece_voxels: int
    width: int
    widest: int


CPU = Budget({2: 128**2, 3: 40**3}, piece_voxels=2**16, width=16, widest=128)
GPU = Budget({2: 512**2, 3: 128**3}, piece_voxels=2**21, width=32, widest=320)


def crop_for(shape: Sequence[float], spacing: Sequence[float], voxels: int, multiple: int | None) -> Size:
    """As much of a typical scan as `voxels` allows, and as near to a cube in space as the scan allows.

    Each length is one that the built-in network can halve at all its levels, or else a `multiple`.
    """
    size = np.array(shape, float).round().astype(int)
    while math.prod(rounded := _divisible(tuple(size.tolist()), spacing, multiple)) > voxels:
        longest = np.argmax(size * np.array(spacing) * (size > 1))
        size[longest] -= max(1, size[longest] // 32)
    return rounded


def _divisible(size: Size, spacing: Sequence[float], multiple: int | None) -> Size:
    steps = [multiple] * len(size) if multiple else np.prod(_levels(size, spacing)[1], axis=0).tolist()
    return tuple(n // step * step or n for n, step in zip(size, steps, strict=True))


def patch_for(shape: Sequence[float], spacing: Sequence[float]) -> Size:
    """A classifier's patch. Its lengths are odd, so that a mirror leaves the centre in its place."""
    reach = {2: 16, 3: 12}[len(shape)] * min(spacing)
    radii = (int(min(round(reach / step), n // 2)) for n, step in zip(shape, spacing, strict=True))
    return tuple(2 * radius + 1 for radius in radii)


def architecture_for(
    name: str, channels: int, classes: int, size: Size, spacing: Sequence[float], width: int, widest: int
) -> Architecture:
    kernels, strides = _levels(size, spacing)
    widths = tuple(min(width << level, max(widest, width)) for level in range(len(kernels)))
    return Architecture(name, channels, classes, widths, kernels, strides)


def _levels(size: Size, spacing: Sequence[float]) -> tuple[tuple[Size, ...], tuple[Size, ...]]:
    """Each level's kernel and stride. Thick slices are left alone until the other axes are as coarse."""
    lengths, steps, stride = np.array(size), np.array(spacing, float), np.ones(len(size), int)
    kernels, strides = [], []
    while True:
        fine = steps < 2 * steps.min()
        kernels.append(tuple(np.where(fine & (lengths > 1), 3, 1).tolist()))
        strides.append(tuple(stride.tolist()))
        stride = np.where(fine & (lengths >= 2 * SMALLEST_LEVEL), 2, 1)
        if stride.max() == 1 or len(kernels) == MOST_LEVELS:
            return tuple(kernels), tuple(strides)
        lengths, steps = lengths // stride, steps * stride


def rotation_axes(size: Size, spacing: Sequence[float]) -> list[int]:
    """The axes among which a crop can be turned without distorting it or filling it with mirrored edges."""
    fine = np.array(spacing) < 1.5 * min(spacing)
    return np.flatnonzero(fine & (np.array(size) * 3 >= max(size))).tolist()


def mirror_axes(class_voxels: Sequence[ClassVoxels], shapes: Sequence[Size]) -> list[int]:
    """The axes along which no two classes keep an order from scan to scan, as left and right kidneys do."""
    offsets: dict[tuple[int, int], list[np.ndarray]] = {}
    for classes, shape in zip(class_voxels, shapes, strict=True):
        centres = {value: voxels.mean(axis=0) / shape for value, voxels in sorted(classes.items())}
        for first, second in combinations(centres, 2):
            offsets.setdefault((first, second), []).append(centres[first] - centres[second])
    ordered = np.zeros(len(shapes[0]), bool)
    for found in offsets.values():
        if 2 * len(found) >= max(map(len, offsets.values())):  # a rare class has an order by chance
            ordered |= np.abs(np.mean(found, axis=0)) > np.maximum(np.std(found, axis=0), 0.05)
    return np.flatnonzero(~ordered).tolist()


def is_hounsfield(values: np.ndarray) -> bool:
    """Whether these are the values of a CT scan, with air at about -1000."""
    low, middle = np.percentile(values, [1, 50])
    return bool(low < -800 and -1100 < middle < 500)


def intensity_window(values: np.ndarray) -> tuple[float, float] | None:
    low, high = np.percentile(values, [0.5, 99.5]).tolist()
    return (round(low, 1), round(high, 1)) if high - low >= 1 else None


def held_out(count: int, share: float, rng: np.random.Generator) -> np.ndarray:
    """A mask of about `share` of the items. Unless that is 0, neither side is empty if it can be helped."""
    number = min(max(round(count * share), 1), count - 1) if share else 0
    return rng.permutation(count) < number
