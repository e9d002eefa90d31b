"""Batches in which every class is as frequent as any other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpujobs.errors import InputError, whole_number
from gpujobs.grouping import ceil_div
from gpujobs.loaders.arrays import Rows
from gpujobs.loaders.base import Augment, Loader, draws_only_from_rng
from gpujobs.loaders.randomness import Deck


class BalancedLoader(Loader):
    """`(x, y)` with the classes of `Y` in equal numbers, however skewed the data.

    A class repeats no sample until it has used them all, across epochs too. An epoch has `batches`
    batches: by default as many as would hold all of `X`.
    """

    def __init__(
        self,
        X: Any,
        Y: Any,
        minibatch: int = 128,
        *,
        batches: int | None = None,
        seed: int = 0,
        augment: Augment | Sequence[Augment] | None = None,
    ) -> None:
        super().__init__(seed=seed, augment=augment)
        if Y is None:
            raise InputError("Y must hold the class of each sample")
        self._rows = Rows(X, Y)
        self._minibatch = whole_number("minibatch", minibatch)
        self._batches = epoch_length(batches, len(self._rows), self._minibatch)
        self._balance = Balance(members(class_numbers(np.asarray(Y), "Y")), self.seed)

    def __len__(self) -> int:
        return self._batches

    @draws_only_from_rng
    def make(self, epoch: int, index: int, rng: np.random.Generator) -> Any:
        return self._rows.take(self._balance.draw(epoch * len(self) + index, self._minibatch, rng))


class Balance:
    """Draws from groups in turn, so that a remainder falls on each of them equally often."""

    def __init__(self, groups: Sequence[np.ndarray], seed: int) -> None:
        self._groups = groups
        self._decks = [Deck(len(group), seed, name) for name, group in enumerate(groups)]

    def draw(self, batch: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """The members of the run's `batch`-th batch."""
        count = len(self._groups)
        items = []
        for group in np.unique(np.arange(batch * size, (batch + 1) * size) % count).tolist():
            # The run's samples go to the groups in turn, so this many were this group's before and after.
            first, stop = (ceil_div(n * size - group, count) for n in (batch, batch + 1))
            items.append(self._groups[group][self._decks[group].draw(first, stop)])
        # Mixed, because each device gets a contiguous piece of the batch.
        return rng.permutation(np.concatenate(items))


def class_numbers(labels: np.ndarray, name: str) -> np.ndarray:
    """One integer for each row, from whole numbers or one-hot rows."""
    if labels.dtype.kind not in "biuf" or not np.all(np.isfinite(labels) & (labels == np.floor(labels))):
        raise InputError(f"{name} must hold classes as whole numbers; number them 0, 1, 2 and so on")
    if labels.size == len(labels):
        return labels.reshape(-1).astype(np.int64)
    if labels.ndim == 2 and labels.min() >= 0 and np.all(labels.sum(axis=1) == 1):
        return labels.argmax(axis=1)
    raise InputError(f"{name} must hold one class per sample, or one-hot rows, not shape {labels.shape}")


def members(classes: np.ndarray) -> list[np.ndarray]:
    """The rows of each class that occurs."""
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


def epoch_length(batches: int | None, samples: int, minibatch: int) -> int:
    return ceil_div(samples, minibatch) if batches is None else whole_number("batches", batches)
