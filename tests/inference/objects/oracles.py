"""What the whole volume gives in one piece."""

import numpy as np
from scipy import ndimage


def by_scipy(volume, threshold=None, connectivity=1, min_size=0):
    classes = volume if threshold is None else volume > threshold
    labels = np.zeros(volume.shape, int)
    for value in np.unique(classes[classes != 0]):
        found, _ = ndimage.label(
            classes == value, ndimage.generate_binary_structure(volume.ndim, connectivity)
        )
        labels[found > 0] = found[found > 0] + labels.max()
    return renumbered(labels, min_size)


def renumbered(labels, min_size=0):
    ids, firsts, inverse, counts = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    kept, numbers = np.flatnonzero((ids != 0) & (counts >= min_size)), np.zeros(len(ids), int)
    numbers[kept[np.argsort(firsts[kept])]] = np.arange(1, len(kept) + 1)
    return numbers[inverse].reshape(labels.shape)


def smooth(shape, seed=0, sigma=1.5):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), sigma)
    return (values / values.std()).astype(np.float32)


def balls(shape, count, radius, seed=0):
    """Numbered ones that may touch, and their centres."""
    rng, labels, centres = np.random.default_rng(seed), np.zeros(shape, np.int32), []
    places = np.indices(shape).reshape(len(shape), -1).T
    while len(centres) < count:
        centre = rng.integers(radius, np.subtract(shape, radius))
        if all(np.linalg.norm(centre - other) > 1.8 * radius for other in centres):
            centres.append(centre)
            labels.ravel()[((places - centre) ** 2).sum(1) <= radius**2] = len(centres)
    return labels, np.array(centres)
