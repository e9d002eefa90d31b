"""Mean subtraction, cropping and mirroring, as stored image batches and video clips both need them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.loaders.volumes.boxes import whole
from gpujobs.loaders.volumes.formats import is_path, open_array


class CropAndMirror:
    """For images of shape `(C, *size)`. A crop of one number is a square in the last two axes."""

    def __init__(self, mean: Any, crop: int | Sequence[int] | None, centred: bool, mirror: bool) -> None:
        if is_path(mean):
            stored = open_array(mean, None, "mean")
            mean = stored.read(whole(stored.shape))
        self._mean = np.array(0 if mean is None else mean, np.float32)
        sides: Any = () if crop is None else crop if np.ndim(crop) else (crop, crop)
        self._crop = tuple(whole_number("crop", side) for side in sides)
        self._centred, self._mirror = centred, mirror

    def common_shape(self, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        """The one shape that the images of these files end in. Refuses files that don't fit."""
        results = {self._result_shape(shape, name): name for name, shape in shapes.items()}
        if len(results) > 1:
            found = " and ".join(f"{shape} in {name}" for shape, name in list(results.items())[:2])
            raise InputError(f"the images differ in shape, {found}; set crop, or leave a file out")
        return next(iter(results))

    def _result_shape(self, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
        kept = len(shape) - len(self._crop)
        if kept < 0 or any(side > length for side, length in zip(self._crop, shape[kept:], strict=True)):
            raise InputError(f"a crop of {self._crop} doesn't fit the images of {name}, of shape {shape}")
        if self._mean.shape not in ((), shape[:1], shape):
            raise InputError(
                f"mean has shape {self._mean.shape}; for {name} it must be one number, "
                f"one for each channel, or an image of shape {shape}"
            )
        return (*shape[:kept], *self._crop)

    def apply(self, images: np.ndarray, out: np.ndarray, rng: np.random.Generator) -> bool:
        """Write one random crop of all the images `(N, C, *size)` to `out`, and say if it was mirrored."""
        room = np.subtract(images.shape[images.ndim - len(self._crop) :], self._crop).astype(int)
        starts = room // 2 if self._centred else rng.integers(room + 1)
        box: Any = (..., *map(slice, starts, starts + self._crop))
        mirrored = self._mirror and rng.random() < 0.5
        mean = self._mean.reshape(self._mean.shape + (1,) * (images.ndim - 1 - self._mean.ndim))
        mean = np.broadcast_to(mean, images.shape[1:])[box]
        flip = (..., slice(None, None, -1 if mirrored else 1))
        # Only the crop is ever converted to floats.
        np.subtract(images[box][flip], mean[flip], out=out, casting="unsafe")
        return mirrored
