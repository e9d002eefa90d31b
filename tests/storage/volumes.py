"""A volume and a model for the tests of object storage."""

import subprocess
import sys

import numpy as np
import zarr
from scipy import ndimage

from gpujobs import Tiles

CPUS = ["cpu", "cpu"]
TILES = Tiles(size=32, halo=1)


def smooth(x):
    return ndimage.uniform_filter(x, (1, 1, 3, 3, 3), mode="constant")


def noise(side=48):
    return np.random.default_rng(0).random((side,) * 3, np.float32)


def saved(values, path="v.zarr", chunks=16, **options):
    zarr.create_array(path, data=values, chunks=(chunks,) * 3, overwrite=True, **options)
    return path


def command(*words):
    words = [sys.executable, "-m", "gpujobs", *words, "--devices", *CPUS]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)
