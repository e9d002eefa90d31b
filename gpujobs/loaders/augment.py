"""Ready-made steps for a loader's `augment`.

Each takes a sample `x` of shape `(C, *size)`. A target whose last axes have that size is a label map, and
moves with the image; any other target stays as it is.

Drawing is apart from applying, so that a sample can be changed in another process, on its device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders import image_ops
from gpujobs.loaders.image_ops import floats, library_of
from gpujobs.nested import leaves, map_leaves

Change = Callable[[Any, Any], tuple[Any, Any]]
"""One draw of a step. It takes a sample's `x` and `y`, as arrays or tensors, and leaves them as they were."""


class _Step(ABC):
    def __call__(self, x: Any, y: Any = None, *, rng: np.random.Generator) -> Any:
        if isinstance(x, tuple) or np.ndim(x) < 2:
            raise InputError(f"{type(self).__name__} needs samples that are one array of shape (C, *size)")
        x, y = self.apply(np.asarray(x), y, rng)
        return x if y is None else (x, y)

    def apply(self, x: np.ndarray, y: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        return self.draw(x.shape, rng)(x, y)

    @abstractmethod
    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Change: ...


@dataclass(frozen=True)
class RandomMirror(_Step):
    """Mirrors half of the samples along each of `axes`, which count the spatial axes. The default is all."""

    axes: Sequence[int] | int | None = None

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Change:
        chosen = [axis for axis in _spatial_axes(self.axes, shape) if rng.random() < 0.5]
        return partial(_mirror, tuple(axis - (len(shape) - 1) for axis in chosen))


@dataclass(frozen=True)
class RandomAffine(_Step):
    """With probability `p`, turns by up to `degrees` in each plane of `axes` and zooms by up to `zoom`.

    Integer label maps keep their values. What comes into view from outside mirrors the rim.
    """

    degrees: float = 15.0
    zoom: float = 0.1
    p: float = 0.5
    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        _check_fractions(zoom=self.zoom, p=self.p)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Change:
        if rng.random() >= self.p:
            return partial(_resample, None)
        return partial(_resample, self._matrix(len(shape) - 1, _spatial_axes(self.axes, shape), rng))

    def _matrix(self, rank: int, axes: list[int], rng: np.random.Generator) -> np.ndarray:
        matrix = np.eye(rank)
        matrix[axes, axes] = (1 + self.zoom) ** rng.uniform(-1, 1)
        for plane in combinations(axes, 2):
            angle = np.radians(rng.uniform(-1, 1) * self.degrees)
            turn = np.eye(rank)
            turn[np.ix_(plane, plane)] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            matrix = turn @ matrix
        return matrix


@dataclass(frozen=True)
class RandomIntensity(_Step):
    """Multiplies each channel by up to 1 ± `scale`, adds up to ± `shift`, and adds Gaussian noise.

    The noise's standard deviation is drawn from 0 to `noise`. The defaults suit z-scored images. Before
    that, half of the samples get a gamma curve of up to 1 + `gamma` or its inverse, and a fifth are blurred
    by a Gaussian of up to `blur` voxels.
    """

    scale: float = 0.1
    shift: float = 0.1
    noise: float = 0.0
    gamma: float = 0.0
    blur: float = 0.0

    def __post_init__(self) -> None:
        _check_fractions(scale=self.scale, gamma=self.gamma)

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Change:
        curved = self.gamma and rng.random() < 0.5
        exponents = ((1 + self.gamma) ** rng.uniform(-1, 1, shape[0])).tolist() if curved else []
        sigma = float(self.blur * rng.uniform(0.4, 1)) if self.blur and rng.random() < 0.2 else 0.0
        scales, shifts = rng.uniform(-1, 1, (2, shape[0])) * [[self.scale], [self.shift]]
        noise = (float(self.noise * rng.random()), int(rng.integers(2**63))) if self.noise else None
        return _Intensities(exponents, sigma, (1 + scales).tolist(), shifts.tolist(), noise)


@dataclass(frozen=True)
class _Intensities:
    exponents: list[float]
    sigma: float
    scales: list[float]
    shifts: list[float]
    noise: tuple[float, int] | None
    """Its standard deviation and its key."""

    def __call__(self, x: Any, y: Any) -> tuple[Any, Any]:
        x = image_ops.contiguous_copy(floats(x))
        for channel, exponent in zip(x, self.exponents, strict=False):
            image_ops.apply_gamma(channel, exponent)
        if self.sigma:
            x = image_ops.blurred(x, self.sigma)
        for channel, scale, shift in zip(x, self.scales, self.shifts, strict=True):
            channel *= scale
            channel += shift
        if self.noise:
            image_ops.add_noise(x, *self.noise)
        return x, y


def _mirror(axes: tuple[int, ...], x: Any, y: Any) -> tuple[Any, Any]:
    return _moved(x, y, lambda arrays: [library_of(x).flip(array, axes) for array in arrays])


def _resample(matrix: np.ndarray | None, x: Any, y: Any) -> tuple[Any, Any]:
    if matrix is None:
        return floats(x), y
    return _moved(floats(x), y, partial(image_ops.resampled, matrix=matrix))


def _moved(x: Any, y: Any, move: Callable[[list[Any]], list[Any]]) -> tuple[Any, Any]:
    """Move the image and its label maps in one call, which finds the coordinates once for all."""

    def is_map(part: Any) -> bool:
        return tuple(getattr(part, "shape", ())[1 - x.ndim :]) == tuple(x.shape[1:])

    moved = iter(move([x, *(library_of(x).asarray(part) for part in leaves(y) if is_map(part))]))
    return next(moved), map_leaves(lambda part: next(moved) if is_map(part) else part, y)


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1, not {value!r}")


def _spatial_axes(axes: Sequence[int] | int | None, shape: tuple[int, ...]) -> list[int]:
    rank = len(shape) - 1
    listed = range(rank) if axes is None else np.atleast_1d(axes).tolist()
    if not all(-rank <= axis < rank for axis in listed):
        raise InputError(f"axes {axes} don't fit a sample of shape {shape}, with {rank} after its channels")
    return sorted({axis % rank for axis in listed})
