"""Metrics that are no mean over samples. The caller computes them, from the outputs of whole batches."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.keywords import arguments_of, placed
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.nested import leaves, map_leaves, zip_leaves
from gpujobs.training import changes, metrics
from gpujobs.training.batches import takes_extra
from gpujobs.training.metrics import OUTPUTS, Scores, is_whole_set

CHECKED_BATCHES = 4
"""A function is taken for a mean after so many batches on which its pieces differ and their mean is right."""


def for_workers(given: Mapping[str, Any], learner: Learner) -> dict[str, Any]:
    """The metrics, with None for each that is, or calls, an object that gathers the whole set."""

    def gathers(metric: Any) -> bool:
        found = changes.reach({"metric": metric}, learner, (learner.model,), depth=3)
        return any(map(is_whole_set, found.values()))

    return {name: None if gathers(metric) else metric for name, metric in given.items()}


class CallerMetrics:
    """An object is updated batch by batch, and a function that calls one gets the whole set at once.

    Any other function whose value on a batch isn't its pieces' mean gets whole batches, as in a plain loop.
    """

    def __init__(self, given: Mapping[str, Any], learner: Learner) -> None:
        self._given, self._learner = given, learner
        self.names = [name for name, metric in for_workers(given, learner).items() if metric is None]
        self._by_batch: set[str] = set()
        self._unproven = {name: CHECKED_BATCHES for name in given if name not in self.names}

    def begin(self) -> None:
        """Before an epoch's training, and before its validation."""
        self._objects = {n: copy.deepcopy(self._given[n]) for n in self.names if is_whole_set(self._given[n])}
        for metric in self._objects.values():
            metric.reset()
            getattr(metric, "cpu", lambda: None)()
        self._kept: list[tuple[Any, int]] = []
        self._sent = self._checked = self._batches = 0

    @property
    def checking(self) -> bool:
        """Whether the replies to come may change `want_outputs`. Then at most two steps may be unanswered."""
        return bool(self._unproven) and 0 < self._sent <= CHECKED_BATCHES + 2

    def want_outputs(self, pieces: int) -> bool:
        """Whether the next batch's outputs are needed. Steps are sent ahead of the checks, so two more."""
        self._sent += pieces > 1
        checking = pieces > 1 and bool(self._unproven) and self._sent <= CHECKED_BATCHES + 2
        return bool(self.names or self._by_batch or checking)

    def take(self, pieces: list[Scores]) -> list[Scores]:
        """A batch's scores, with the outputs taken out of them."""
        outputs = [scores.pop(OUTPUTS) for scores in pieces if OUTPUTS in scores]
        if not outputs or len(outputs) < len(pieces):
            return pieces
        self._batches += 1
        samples = sum(count for _, count in outputs)
        if len(pieces) > 1 and self._checked < CHECKED_BATCHES:
            self._checked += 1
            self._check(outputs, pieces)
        if not (self.names or self._by_batch):
            return pieces
        batch = _joined(outputs)
        for metric in self._objects.values():
            self._call(getattr(metric, "update", metric), batch)
        if len(self._objects) < len(self.names):
            self._kept.append((batch, samples))
        whole = {name: (self._value(name, batch) * samples, samples) for name in self._by_batch}
        return [{name: score for name, score in scores.items() if name not in whole} for scores in pieces] + [
            whole
        ]

    def _check(self, outputs: list[tuple[Any, int]], pieces: list[Scores]) -> None:
        """Equal pieces prove nothing: an F1 score may be 0 everywhere until the model has learnt."""
        for name in list(self._unproven):
            if self._differs(name, outputs, pieces):
                self._by_batch.add(name)
            first, *others = (metrics.means({name: scores[name]})[name] for scores in pieces)
            self._unproven[name] -= not all(np.allclose(first, other, equal_nan=True) for other in others)
            if name in self._by_batch or not self._unproven[name]:
                del self._unproven[name]

    def values(self, prefix: str = "") -> dict[str, Any]:
        """Those over the whole set since `begin`. Each entry of a dict gets a name of its own."""
        if not self._batches:
            return {prefix + name: math.nan for name in self.names}
        values = {}
        for name in self.names:
            if (metric := self._objects.get(name)) is None:
                value = self._call(self._given[name], _joined(self._kept))
                value = np.divide(*map(self._plain, value)) if isinstance(value, tuple) else value
            else:
                value = metric.compute() if hasattr(metric, "compute") else metric.aggregate()
            named = (
                {f"_{key}": part for key, part in value.items()}
                if isinstance(value, Mapping)
                else {"": value}
            )
            for key, part in named.items():
                values[prefix + name + key] = map_leaves(self._plain, part)
        return values

    def _plain(self, value: Any) -> Any:
        array = self._learner.to_host(value).astype(np.float64)
        return array.item() if array.size == 1 else array.tolist()

    def _differs(self, name: str, outputs: list[tuple[Any, int]], pieces: list[Scores]) -> bool:
        learner = self._learner
        used = changes.reach({name: self._given[name]}, learner, (learner.model,)).values()
        if any(item is learner.model or changes.is_parameter(item) for item in used):
            return False  # the caller's copies of those are behind

        def same(scores: list[Scores], parts: list[tuple[Any, int]]) -> bool:
            mean = metrics.means_of({name: each[name]} for each in scores)[name]
            whole = self._value(name, _joined(parts))
            return np.allclose(mean, whole, rtol=1e-4, atol=1e-6, equal_nan=True)

        with suppress(Exception):  # it may work only on a worker's device, or give (sum, count)
            return not same(pieces, outputs) and same(pieces[:1], outputs[:1])
        return False

    def _value(self, name: str, batch: Any) -> Any:
        if isinstance(value := self._call(self._given[name], batch), tuple):
            raise InputError(f"the metric {name!r} must give either a mean or (sum, count), always")
        return self._learner.to_host(value).astype(np.float64)[()]

    def _call(self, function: Any, batch: Any) -> Any:
        output, *targets = (placed(part, self._learner.from_host) for part in batch)
        with self._learner.without_graph():
            return function(output, *arguments_of(tuple(targets))[: 1 + takes_extra(function)])


@dataclass(frozen=True)
class _LeftBehind:
    """Stands for a part of the model's output that is no array, and stays in the worker."""

    kind: str


def _joined(parts: Sequence[tuple[Any, int]]) -> Any:
    """One nest of arrays from those of consecutive samples. A single number becomes its mean."""
    counts = [count for _, count in parts]
    # Beside arrays, another object is no obstacle: a language model's output has a cache.
    has_arrays = any(isinstance(leaf, np.ndarray) for leaf in leaves(parts[0][0][0]))

    def join(arrays: tuple[Any, ...]) -> Any:
        if isinstance(arrays[0], str) and has_arrays:
            return _LeftBehind(arrays[0])
        if isinstance(arrays[0], _LeftBehind):
            return arrays[0]
        if isinstance(arrays[0], str):
            raise InputError(
                f"for a metric over the whole set, the model must give arrays, not a {arrays[0]}"
            )
        if arrays[0] is None or len(arrays) == 1:
            return arrays[0]
        if not arrays[0].ndim:
            return np.asarray(np.average(arrays, weights=counts))
        if any(len(array) % count for array, count in zip(arrays, counts, strict=True)):
            raise InputError("for a metric over the whole set, each output's first axis must be the samples'")
        if len({array.shape[1:] for array in arrays}) > 1:
            raise InputError(
                "a function over the whole set needs batches of one shape; pad them to one length, "
                "or pass an object with reset, update and compute, which gets one batch at a time"
            )
        return np.concatenate(arrays)

    return zip_leaves(join, [nest for nest, _ in parts])
