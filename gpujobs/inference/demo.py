"""A volume to try things on: bright balls of several sizes in noise."""

from pathlib import Path

import numpy as np

from gpujobs.log.files import atomic


def write_demo_volume(path: Path, shape: tuple[int, int, int] = (192, 256, 256), spots: int = 600) -> None:
    random = np.random.default_rng(0)
    volume = random.standard_normal(shape, np.float32) * 20 + 200
    for centre, radius in zip(random.random((spots, 3)) * shape, random.uniform(1.5, 5, spots), strict=True):
        box = tuple(
            slice(max(0, int(c - 3 * radius)), min(n, int(c + 3 * radius) + 1))
            for c, n in zip(centre, shape, strict=True)
        )
        distances = sum((axis - c) ** 2 for axis, c in zip(np.ogrid[box], centre, strict=True))
        volume[box] += 600 * np.exp(-distances / (2 * radius**2))
    with atomic(path) as partial, open(partial, "wb") as file:
        np.save(file, volume.astype(np.uint16))
