"""Count nuclei and measure them.

    python examples/objects.py [IMAGE THRESHOLD]

Without an image, it makes a volume with 120 of them.
"""

import sys

import numpy as np
from scipy import ndimage

import gpujobs

if sys.argv[1:]:
    image, threshold = sys.argv[1], float(sys.argv[2])
else:
    rng, centres = np.random.default_rng(0), np.zeros((60, 200, 200), bool)
    cells = np.unravel_index(rng.choice(300, 120, replace=False), (3, 10, 10))
    centres[tuple(20 * np.array(cells) + rng.integers(7, 13, (3, 120)))] = True
    image, threshold = (
        100 * (ndimage.distance_transform_edt(~centres) < 5) + rng.normal(0, 20, centres.shape),
        50,
    )

# Noise crosses the threshold here and there, in specks that `min_size` drops.
labels, nuclei = gpujobs.label_objects(
    image, threshold=threshold, min_size=30, intensity=image, table="nuclei.csv"
)
print(f"median size {np.median(nuclei['voxels']):.0f} voxels; wrote nuclei.csv")
print(f"nuclei: {len(nuclei)}")
