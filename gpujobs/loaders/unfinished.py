"""Batches whose augmentation is drawn but not yet applied, for a replica to finish on its GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.loaders.augment import Change, RandomAffine, RandomIntensity, RandomMirror
from gpujobs.loaders.image_ops import library_of

LEAST_VALUES = 2**18
"""A sample takes a few hundred kernels of its own, so for a smaller one launching them would save little."""
_TARGET_TYPES = tuple(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")))

Changes = Sequence[Sequence[Change]]
"""For each sample, what is to be done to it in turn."""


@dataclass(frozen=True)
class Unfinished:
    batch: tuple[np.ndarray, np.ndarray]
    changes: Changes


def unfinished(batch: Any, steps: Sequence[Any], rng: np.random.Generator) -> Unfinished | None:
    """The batch with the draws that augmenting it would make, or None if it is for the host to augment."""
    if not all(type(step) in (RandomAffine, RandomIntensity, RandomMirror) for step in steps):
        return None
    if not isinstance(batch, tuple) or [isinstance(part, np.ndarray) for part in batch] != [True, True]:
        return None
    x, y = batch
    if x.dtype != np.float32 or y.dtype not in _TARGET_TYPES or x.ndim < 3 or x[:1].size < LEAST_VALUES:
        return None
    return Unfinished((x, y), [[step.draw(x.shape[1:], rng) for step in steps] for _ in range(len(x))])


def finish(x: Any, y: Any, changes: Changes) -> tuple[Any, Any]:
    """These samples augmented, in their own types and on their own device."""
    if not changes:
        return x, y
    new_x, new_y = map(library_of(x).empty_like, (x, y))
    for number, own in enumerate(changes):
        sample = x[number], y[number]
        for change in own:
            sample = change(*sample)
        new_x[number], new_y[number] = sample
    return new_x, new_y
