"""Small models of arrays. Workers import this module, so it imports little."""

import os
import signal
from pathlib import Path

import numpy as np

CPUS = ["cpu", "cpu"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def unique(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def identity(x):
    return x


def box_filter(x, width=5):
    from scipy import ndimage

    return ndimage.uniform_filter(x, (1, 1, *[width] * (x.ndim - 2)), mode="constant")


def by_place(x):
    """Its output depends on the place in the window, so blending shows."""
    ramps = sum(np.ogrid[tuple(slice(n) for n in x.shape[2:])]).astype(np.float32)
    return np.concatenate([np.sin(x + 0.3 * ramps), x * ramps], axis=1)


def blobs_by_scipy(volume):
    from scipy import ndimage

    volume = volume.astype(np.float32)
    return np.max([-(s**2) * ndimage.gaussian_laplace(volume, s) for s in (1, 2, 4)], axis=0)


def patches_by_loop(volume, positions, size):
    padded = np.pad(volume, [(0, 0), *[(n, n) for n in size]])
    corners = np.asarray(positions) + size - np.array(size) // 2
    return np.stack([padded[:, *map(slice, corner, corner + size)] for corner in corners])


def logged(x):
    """`by_place`, with a byte in the file `calls` for each window. The file `trap` holds a number of
    windows and a signal, which the process in the file `victim` gets once that many are done."""
    with open("calls", "ab") as calls:
        calls.write(b"." * len(x))
    if os.path.exists("trap"):
        after, number = Path("trap").read_text().split()
        if os.path.getsize("calls") > int(after):
            if number == "raise":
                raise RuntimeError("tripped")
            os.kill(int(Path("victim").read_text()), int(number))
            signal.pause()
    return by_place(x)


def make_logged():
    return logged


def make_unable_to_write():
    from gpujobs.inference.worker.blocks import GridContext

    GridContext.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return identity


def take_calls():
    """The windows since this was last asked."""
    calls = Path("calls")
    count = calls.stat().st_size if calls.exists() else 0
    calls.unlink(missing_ok=True)
    return count
