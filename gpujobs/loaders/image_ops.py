"""The arithmetic of augmentation, for NumPy's arrays and for tensors on any device.

It uses only functions that both libraries name alike. It never branches on an array's values and uploads
none, so a GPU is not waited for.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

BLOCK = 2**16
"""NumPy gets this many values at a time, which keeps the intermediate arrays in a core's cache."""


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules[type(array).__module__.partition(".")[0]]


def floats(array: Any) -> Any:
    xp = library_of(array)
    return array if array.dtype == xp.float64 else xp.asarray(array, dtype=xp.float32)


def contiguous_copy(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.flatten().clone().reshape(array.shape)


def resampled(arrays: Sequence[Any], matrix: np.ndarray) -> list[Any]:
    """Apply a matrix about the centre of the last axes, which all the arrays share, and mirror the rim.

    Floats are interpolated linearly. Any other array gives its nearest value.
    """
    xp, size = library_of(arrays[0]), tuple(arrays[0].shape[-len(matrix) :])
    strides = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    moved = [axis for axis, n in enumerate(size) if n > 1 and (matrix[axis] != np.eye(len(size))[axis]).any()]
    sources = [array.ravel().reshape(-1, math.prod(size)) for array in arrays]
    results = [xp.empty_like(source) for source in sources]
    for block, places in _source_places(arrays[0], size, matrix, moved):
        lows = [xp.floor(place) for place in places]
        corner, fractions = _flat_index(lows, strides), [(strides[i], places[i] - lows[i]) for i in moved]
        for source, result in zip(sources, results, strict=True):
            linear = source.dtype.kind == "f" if xp is np else source.is_floating_point()
            index = corner if linear else _flat_index([place.round() for place in places], strides)
            for plane, out in zip(source, result, strict=True):
                out[block] = _interpolated(plane, index, fractions if linear else [])
    return [result.reshape(array.shape) for result, array in zip(results, arrays, strict=True)]


def _source_places(
    like: Any, size: tuple[int, ...], matrix: np.ndarray, moved: list[int]
) -> Iterator[tuple[slice, list[Any]]]:
    """Blocks of the flattened result, each with the coordinates that its voxels are taken from."""
    xp, row = library_of(like), math.prod(size[1:])
    # Flat indices are added up as floats, and float32 holds whole numbers only up to 2²⁴.
    real = "float64" if like.dtype == xp.float64 or math.prod(size) > 2**24 else "float32"
    grid = [
        _arange(like, 0, n, real).reshape(-1, *[1] * (len(size) - 1 - axis)) for axis, n in enumerate(size)
    ]
    # The mirrored image repeats after twice its width, so a place is first found in such periods.
    centre, terms = (np.array(size) - 1) / 2, []
    for axis, n in enumerate(size):
        factors, offset = np.eye(len(size))[axis], 0.0
        if axis in moved:
            factors, offset = matrix[axis] / (2 * n - 2), (centre - matrix @ centre)[axis] / (2 * n - 2)
        first, *others = (steps * factor for steps, factor in zip(grid, factors.tolist(), strict=True))
        terms.append((first, sum(others, float(offset))))
    # A shade less than a period, so that every place has a voxel above it.
    periods = np.nextafter(2 * np.array(size, real) - 2, np.zeros((), real)).tolist()
    for start, stop in _blocks(like, size[0], row):
        places = [(first[start:stop] + others).reshape(-1) for first, others in terms]
        for axis in moved:
            places[axis] -= places[axis].round()
            xp.abs(places[axis], out=places[axis])
            places[axis] *= periods[axis]
        yield slice(start * row, stop * row), places


def _flat_index(places: list[Any], strides: list[int]) -> Any:
    xp, total = library_of(places[0]), places[0] * strides[0]
    for place, stride in zip(places[1:], strides[1:], strict=True):
        total += place if stride == 1 else place * stride
    return xp.asarray(total, dtype=xp.int64)


def _interpolated(flat: Any, index: Any, fractions: list[tuple[int, Any]]) -> Any:
    """The values at `index`, moved towards their neighbours at each stride by its fraction."""
    if not fractions:
        # The indices are in range, and NumPy is quicker when it needn't be ready to raise.
        return flat.take(index, mode="clip") if isinstance(flat, np.ndarray) else flat.take(index)
    (stride, fraction), *others = fractions
    low, high = _interpolated(flat, index, others), _interpolated(flat[stride:], index, others)
    high -= low
    high *= fraction
    high += low
    return high


def apply_gamma(values: Any, exponent: float) -> None:
    """In place, a gamma curve over the values' own range, which keeps their mean and spread."""
    xp, mean = library_of(values), values.mean()
    values -= mean
    spread = _spread(values)
    values -= values.min()
    values /= _or_one(values.max())
    values += 1e-30  # for the logarithm, which is twice as quick as a power
    xp.log(values, out=values)
    values *= exponent
    xp.exp(values, out=values)
    values -= values.mean()
    values *= spread / _or_one(_spread(values))
    values += mean


def _spread(centred: Any) -> Any:
    return (centred * centred).mean() ** 0.5


def _or_one(divisor: Any) -> Any:
    return divisor + (divisor == 0)


def blurred(x: Any, sigma: float) -> Any:
    """A Gaussian along all axes but the first, cut off at four sigmas, with the rim reflected."""
    xp, radius = library_of(x), int(4 * sigma + 0.5)
    bell = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    weights = (bell / bell.sum()).tolist()
    for axis, n in enumerate(x.shape[1:] if radius else (), 1):
        before, repeating = (slice(None),) * axis, _arange(x, -radius, n + radius, "int64") % (2 * n)
        index = xp.minimum(repeating, 2 * n - 1 - repeating)
        padded = xp.concatenate([x[*before, index[:radius]], x, x[*before, index[-radius:]]], axis)
        x = x * weights[radius]
        for shift in range(radius):
            pair = padded[*before, shift : shift + n] + padded[*before, 2 * radius - shift :][*before, :n]
            pair *= weights[shift]
            x += pair
    return x


def add_noise(x: Any, deviation: float, key: int) -> None:
    """Add Gaussian noise to a contiguous array. No two libraries' generators agree, so it comes from a hash.

    Each SplitMix64 number gives a value in each half of the array, by the Box-Muller transform.
    """
    xp, flat = library_of(x), x.reshape(-1)
    half = (len(flat) + 1) // 2
    for start, stop in _blocks(x, half, 2):
        words = _splitmix(_arange(x, start + 1, stop + 1, "int64"), key).view(xp.int32)
        radius, angle = (xp.asarray(words[i::2], dtype=xp.float32) for i in (0, 1))
        radius = xp.sqrt(xp.log((xp.abs(radius) + 0.5) * 2.0**-31) * (-2 * deviation**2))
        angle *= math.pi * 2.0**-31
        first, second = flat[start:stop], flat[half + start : half + stop]
        first += radius * xp.cos(angle)
        second += (radius * xp.sin(angle))[: len(second)]


def _splitmix(counts: Any, key: int) -> Any:
    """In signed integers, since tensors have no unsigned arithmetic. The masks undo the sign's shift."""
    state = counts * (0x9E3779B97F4A7C15 - 2**64) + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        state ^= (state >> shift) & (2 ** (64 - shift) - 1)
        state *= factor
    return state ^ ((state >> 31) & (2**33 - 1))


def _arange(like: Any, start: int, stop: int, dtype: str) -> Any:
    xp = library_of(like)
    return xp.arange(start, stop, dtype=getattr(xp, dtype), **({} if xp is np else {"device": like.device}))


def _blocks(like: Any, rows: int, row_size: int) -> list[tuple[int, int]]:
    step = max(1, BLOCK // row_size) if isinstance(like, np.ndarray) else rows
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]
