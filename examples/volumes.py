"""Run a function over a volume in tiles, from one file to another: `python volumes.py [VOLUME]`."""

import sys

import numpy as np
from scipy import ndimage

import gpujobs


def smooth(batch):
    """A model maps (N, C, Z, Y, X) to (N, K, Z, Y, X). A PyTorch module or an ONNX file does as well."""
    return ndimage.gaussian_filter(batch, sigma=(0, 0, 2, 2, 2), radius=8)


if len(sys.argv) > 1:
    volume = sys.argv[1]
else:
    volume = np.random.default_rng(0).normal(scale=0.5, size=(64, 96, 96)).astype(np.float32)
    volume[16:48, 32:64, 32:64] += 1

# The halo covers the filter's reach, so no seam shows between the tiles.
result = gpujobs.infer(volume, smooth, tiling=gpujobs.Tiles(halo=8, size=48), out="smooth.npy")
print(f"wrote smooth.npy, of shape {result.shape}")
print(f"voxels above 0.5: {np.count_nonzero(result[...] > 0.5)}")
