"""Minibatches from arrays that hold one sample in each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.grouping import groupby
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng
from gpujobs.loaders.randomness import Deck
from gpujobs.nested import leaves, map_leaves


class ArrayLoader(Loader):
    """Every row once in an epoch, as `(x, y)` or, without `Y`, as `x`. The last batch may be shorter.

    `X` is an array, a memory map, an HDF5 or Zarr array, or a tuple of them for a model with several inputs.
    """

    def __init__(
        self,
        X: Any,
        Y: Any = None,
        minibatch: int = 128,
        shuffle: bool = True,
        seed: int = 0,
        *,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        self._rows = Rows(X, Y)
        self._groups = groupby(range(len(self._rows)), whole_number("minibatch", minibatch), key="mini")
        self._deck = Deck(len(self._rows), self.seed) if shuffle else None

    def __len__(self) -> int:
        return len(self._groups)

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        group, before = self._groups[index], epoch * len(self._rows)
        if self._deck is None:
            return self._rows.take(np.arange(group.start, group.stop))
        return self._rows.take(self._deck.draw(before + group.start, before + group.stop))


class Rows:
    """Inputs and targets of one length."""

    def __init__(self, X: Any, Y: Any) -> None:
        if isinstance(X, tuple) and Y is None:
            raise InputError("a tuple X holds a model's several inputs and needs Y; for (x, y), pass both")
        inputs = tuple(_indexable("X", part) for part in X) if isinstance(X, tuple) else _indexable("X", X)
        self._data = inputs if Y is None else (inputs, _indexable("Y", Y))
        lengths = [array.shape[0] for array in leaves(self._data)]
        if len(set(lengths)) > 1:
            inputs_have = " and ".join(map(str, lengths[:-1]))
            raise InputError(f"X has {inputs_have} rows and Y has {lengths[-1]}; give one row per sample")
        if not lengths[0]:
            raise InputError("X is empty; give at least one sample")
        self._length = lengths[0]

    def __len__(self) -> int:
        return self._length

    def take(self, rows: np.ndarray) -> Any:
        return map_leaves(lambda array: _take(array, rows), self._data)


def _indexable(name: str, data: Any) -> Any:
    """`data` as an array, unless it lies on a disk, where it stays."""
    on_disk = hasattr(data, "chunks") and hasattr(data, "shape")
    try:
        array = data if on_disk else np.asanyarray(data)
    except ValueError:
        raise InputError(f"the samples of {name} must have one shape; crop or pad them") from None
    if not array.shape or array.dtype.kind not in "biufc":
        found = f"{array.dtype} values" if array.shape else type(data).__name__
        raise InputError(f"{name} must be an array of numbers with one row per sample, not {found}")
    return array


def _take(data: Any, rows: np.ndarray) -> Any:
    if isinstance(data, np.ndarray):
        taken = np.asarray(data)[rows]
    else:  # HDF5 wants its rows in rising order, each once
        rising, places = np.unique(rows, return_inverse=True)
        taken = np.asarray(data[rising])[places]
    return taken.astype(taken.dtype.newbyteorder("="), copy=False)
