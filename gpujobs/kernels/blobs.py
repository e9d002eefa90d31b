"""The built-in model `blobs`: the strongest response of a scale-normalised Laplacian of Gaussian."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.predictor import Predictor, PredictorOptions, Signature, refuse_options

SCALES = (1, 2, 4)
TRUNCATE = 4
"""Where the Gaussian is cut off, in standard deviations: SciPy's default."""
BAND = 16
"""Output rows per matrix product. More rows multiply more zeros, and fewer are too small for BLAS."""

Band = tuple[slice, slice, np.ndarray, np.ndarray]


class Blobs(Predictor):
    """Filters each channel by itself."""

    signature = Signature(halo=TRUNCATE * max(SCALES))

    def __init__(self, options: PredictorOptions) -> None:
        refuse_options(options, "blobs")
        self._device = options.device

    def __call__(self, batch: Any) -> Any:
        result = self._device.xp.empty_like(batch)
        for index in np.ndindex(batch.shape[:2]):
            if self._device.is_gpu:
                from cupyx.scipy import ndimage

                _by_filters(batch[index], result[index], self._device.xp, ndimage)
            elif np.isfinite(batch[index]).all():
                _by_products(batch[index], result[index])
            else:  # the zeros of a band would spread a NaN further than the filter reaches
                from scipy import ndimage

                _by_filters(batch[index], result[index], np, ndimage)
        return result

    def working_bytes(self, batch: Any) -> int:
        return 4 * int(batch.nbytes)


def _by_filters(image: Any, out: Any, xp: Any, ndimage: Any) -> None:
    out[...] = -np.inf
    for scale in SCALES:
        xp.maximum(out, -(scale**2) * ndimage.gaussian_laplace(image, scale), out=out)


def _by_products(image: np.ndarray, out: np.ndarray) -> None:
    """The same filters as banded matrix products, which BLAS does many times faster than SciPy's loops."""
    for scale in SCALES:
        for rows, response in _slabs(image, scale):
            if scale == SCALES[0]:
                out[rows] = response
            else:
                np.maximum(out[rows], response, out=out[rows])


def _slabs(image: np.ndarray, scale: int) -> Iterator[tuple[slice, np.ndarray]]:
    """The response in slabs along the first axis, each of which stays in the cache for the other axes."""
    flat = image.reshape(len(image), -1)
    thickness = BAND if image.ndim == 3 else 4 * BAND
    for rows, sources, gauss, curve in _bands(len(image), scale, thickness):
        # `smooth` is blurred along every axis so far; `laplace` sums the second derivatives so far.
        smooth = (gauss @ flat[sources]).reshape(-1, *image.shape[1:])
        laplace = (curve @ flat[sources]).reshape(-1, *image.shape[1:])
        if image.ndim == 3:
            smooth, laplace = _along_rows(smooth, laplace, scale)
        yield rows, _along_columns(smooth, laplace, scale)


def _along_rows(smooth: np.ndarray, laplace: np.ndarray, scale: int) -> tuple[np.ndarray, np.ndarray]:
    new_smooth, new_laplace = np.empty_like(smooth), np.empty_like(smooth)
    for rows, sources, gauss, curve in _bands(smooth.shape[1], scale, BAND):
        np.matmul(gauss, smooth[:, sources], out=new_smooth[:, rows])
        np.add(gauss @ laplace[:, sources], curve @ smooth[:, sources], out=new_laplace[:, rows])
    return new_smooth, new_laplace


def _along_columns(smooth: np.ndarray, laplace: np.ndarray, scale: int) -> np.ndarray:
    shape = smooth.shape
    smooth, laplace = smooth.reshape(-1, shape[-1]), laplace.reshape(-1, shape[-1])
    first, second = np.empty_like(smooth), np.empty_like(smooth)
    for columns, sources, gauss, curve in _bands(shape[-1], scale, 2 * BAND):
        np.matmul(laplace[:, sources], gauss.T, out=first[:, columns])
        np.matmul(smooth[:, sources], curve.T, out=second[:, columns])
    first += second
    return first.reshape(shape)


@lru_cache(maxsize=64)
def _bands(length: int, scale: int, thickness: int) -> list[Band]:
    """Output rows, the input rows they depend on, and the matrices of the Gaussian and of -s² times its
    second derivative. Edges reflect, as in SciPy."""
    radius = TRUNCATE * scale
    offsets = np.arange(-radius, radius + 1)
    gauss = np.exp(-0.5 * (offsets / scale) ** 2)
    gauss /= gauss.sum()
    curve = gauss * (1 - (offsets / scale) ** 2)
    bands = []
    for start in range(0, length, thickness):
        rows = np.arange(start, min(start + thickness, length))[:, None]
        sources = (rows + offsets) % (2 * length)
        sources = np.minimum(sources, 2 * length - 1 - sources)
        low, high = int(sources.min()), int(sources.max()) + 1
        matrices = np.zeros((2, len(rows), high - low))
        for matrix, kernel in zip(matrices, (gauss, curve), strict=True):
            np.add.at(matrix, (rows - start, sources - low), np.broadcast_to(kernel, sources.shape))
        gauss_rows, curve_rows = matrices.astype(np.float32)
        bands.append((slice(start, start + len(rows)), slice(low, high), gauss_rows, curve_rows))
    return bands
