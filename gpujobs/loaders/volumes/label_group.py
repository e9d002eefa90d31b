"""A result inside an OME-Zarr image, as `image.zarr/labels/NAME`, where viewers look for its labels."""

import os
from pathlib import Path


def image_around(out: Path) -> Path | None:
    """The image, if `out` is such a place."""
    image = out.parent.parent
    markers = (image / name for name in ("zarr.json", ".zgroup"))
    return image if out.parent.name == "labels" and any(map(os.path.isfile, markers)) else None


def folder_beside(out: Path) -> Path:
    """Where a result's hidden files lie. An image's own folder has them only if the one above is closed."""
    if (image := image_around(out)) is None:
        return out.parent
    return image.parent if os.access(image.parent, os.W_OK) else image
