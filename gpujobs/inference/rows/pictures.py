"""Pictures for a model that brings no preprocessing of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.devices.limits import usable_cores
from gpujobs.errors import InputError, require

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_BILINEAR = 2
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def open_picture(path: str, mode: str = "RGB") -> Any:
    """Upright, as a viewer shows it."""
    images, operations = (
        require(f"PIL.{name}", "images", "reading pictures") for name in ("Image", "ImageOps")
    )
    with images.open(path) as image:
        if image.mode.startswith(("I", "F")):
            raise ValueError("it has more than 8 bits a value, which would be clipped; use gpujobs infer")
        if image.format == "TIFF" and image.n_frames > 1:
            raise ValueError(f"it holds {image.n_frames} pictures; use gpujobs infer")
        return operations.exif_transpose(image).convert(mode)


def on_threads(function: Callable[[Any], Any], rows: Sequence[Any]) -> list[Any]:
    """Pillow decodes and resizes without the GIL."""
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(threads.map(function, rows))


@dataclass(frozen=True)
class PictureSteps:
    """As torchvision's `Resize`, `CenterCrop`, `ToTensor` and `Normalize`, in that order."""

    resize: tuple[int, ...] = ()
    """The shorter side, or the height and width."""
    crop: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name, sizes in (("--resize", self.resize), ("--crop", self.crop)):
            if len(sizes) > 2 or not all(0 < size <= 1 << 15 for size in sizes):
                raise InputError(f"{name} takes one or two sizes from 1 to 32768")
        if not (np.isfinite([*self.mean, *self.std]).all() and all(self.std)):
            raise InputError("--mean and --std take numbers, and --std can't be 0")

    def __call__(self, path: str, channels: int) -> np.ndarray:
        image = open_picture(path, "L" if channels == 1 else "RGB")
        if len(self.resize) == 1:
            scaled = (int(self.resize[0] * side / min(image.size)) for side in image.size)
            image = image.resize(tuple(scaled), _BILINEAR)
        elif self.resize:
            image = image.resize(self.resize[::-1], _BILINEAR)
        if self.crop:
            height, width = self.crop[0], self.crop[-1]
            if height > image.height or width > image.width:
                raise ValueError(f"it has {image.height}×{image.width} pixels, which is less than --crop")
            left, top = round((image.width - width) / 2), round((image.height - height) / 2)
            image = image.crop((left, top, left + width, top + height))
        values = np.asarray(image, np.float32).reshape(image.height, image.width, channels) / np.float32(255)
        mean, std = np.array(self.mean or 0, np.float32), np.array(self.std or 1, np.float32)
        return ((values - mean) / std).transpose(2, 0, 1)
