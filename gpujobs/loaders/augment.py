"""Ready-made steps for a loader's `augment`.

Each takes a sample `x` of shape `(C, *size)`. A target whose last axes have that size is a label map, and
moves with the image; any other target stays as it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.nested import map_leaves


class _Step(ABC):
    def __call__(self, x: Any, y: Any = None, *, rng: np.random.Generator) -> Any:
        if isinstance(x, tuple) or np.ndim(x) < 2:
            raise InputError(f"{type(self).__name__} needs samples that are one array of shape (C, *size)")
        x, y = self.apply(np.asarray(x), y, rng)
        return x if y is None else (x, y)

    @abstractmethod
    def apply(self, x: np.ndarray, y: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]: ...


@dataclass(frozen=True)
class RandomMirror(_Step):
    """Mirrors half of the samples along each of `axes`, which count the spatial axes. The default is all."""

    axes: Sequence[int] | int | None = None

    def apply(self, x: np.ndarray, y: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        chosen = tuple(axis - (x.ndim - 1) for axis in _spatial_axes(self.axes, x) if rng.random() < 0.5)
        return np.flip(x, chosen), _moved(y, x, lambda labels: np.flip(labels, chosen))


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

    def apply(self, x: np.ndarray, y: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        x = _floats(x)
        if rng.random() >= self.p:
            return x, y
        matrix = self._matrix(x.ndim - 1, _spatial_axes(self.axes, x), rng)
        return _resampled(x, matrix), _moved(y, x, lambda labels: _resampled(labels, matrix))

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

    def apply(self, x: np.ndarray, y: Any, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        x = _floats(x)
        if self.gamma and rng.random() < 0.5:
            x = np.stack([_curved(channel, (1 + self.gamma) ** rng.uniform(-1, 1)) for channel in x])
        if self.blur and rng.random() < 0.2:
            from scipy import ndimage

            x = ndimage.gaussian_filter(x, self.blur * rng.uniform(0.4, 1), axes=range(1, x.ndim))
        draws = rng.uniform(-1, 1, (2, len(x), *[1] * (x.ndim - 1)))
        x = x * np.float32(1 + self.scale * draws[0]) + np.float32(self.shift * draws[1])
        if self.noise:
            x += np.float32(self.noise * rng.random()) * rng.standard_normal(x.shape, np.float32)
        return x, y


def _curved(values: np.ndarray, exponent: float) -> np.ndarray:
    """A gamma curve over the values' own range, which keeps their mean and spread."""
    low, high = values.min(), values.max()
    if low == high:
        return values
    curved = ((values - low) / (high - low)) ** float(exponent)
    return (curved - curved.mean()) * (values.std() / curved.std()) + values.mean()


def _floats(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == np.float64 else x.astype(np.float32, copy=False)


def _check_fractions(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be between 0 and 1, not {value!r}")


def _spatial_axes(axes: Sequence[int] | int | None, x: np.ndarray) -> list[int]:
    rank = x.ndim - 1
    listed = range(rank) if axes is None else np.atleast_1d(axes).tolist()
    if not all(-rank <= axis < rank for axis in listed):
        raise InputError(f"axes {axes} don't fit a sample of shape {x.shape}, with {rank} after its channels")
    return sorted({axis % rank for axis in listed})


def _moved(y: Any, x: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> Any:
    def is_map(part: Any) -> bool:
        return isinstance(part, np.ndarray) and part.shape[1 - x.ndim :] == x.shape[1:]

    return map_leaves(lambda part: move(part) if is_map(part) else part, y)


def _resampled(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a matrix about the centre of the last axes."""
    from scipy import ndimage

    size = array.shape[-len(matrix) :]
    centre = (np.array(size) - 1) / 2
    order = int(array.dtype.kind == "f")
    planes = [
        ndimage.affine_transform(plane, matrix, centre - matrix @ centre, order=order, mode="mirror")
        for plane in array.reshape(-1, *size)
    ]
    return np.stack(planes).reshape(array.shape)
