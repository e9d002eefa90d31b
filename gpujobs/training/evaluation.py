"""A piece's way through the model, the loss and the metrics."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from gpujobs.devices import Device
from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.keywords import Keywords, arguments_of, own_loss, placed
from gpujobs.kernels.frameworks.late import Late
from gpujobs.kernels.frameworks.losses import CountingLoss, Mean
from gpujobs.loaders.unfinished import finish
from gpujobs.nested import leaves, map_leaves
from gpujobs.scheduler.seeding import seed_host
from gpujobs.training.batches import Piece, joined, takes_extra
from gpujobs.training.messages import ReplicaSpec
from gpujobs.training.metrics import OUTPUTS, Scores


class Rows(NamedTuple):
    """What the loss gets of one piece, on the host."""

    outputs: list[np.ndarray | None]
    """For each leaf of the model's output. None stands for one that has no row for each sample."""
    targets: tuple[Any, ...]


Others = Callable[[Any], dict[int, Rows]]
"""Given a piece's output, it gives the rows of all the batch's pieces."""


class Evaluated(NamedTuple):
    loss: Any
    output: Any
    targets: tuple[Any, ...]
    """The target, with any extra item."""
    by_sample: bool = False
    operations: int = 0


class Evaluator:
    def __init__(self, spec: ReplicaSpec, device: Device) -> None:
        self._spec, self._learner, self._device = spec, spec.learner, device
        self._take_extra = {name for name, f in {"loss": spec.loss, **spec.metrics}.items() if takes_extra(f)}
        self._on_start_result: tuple[Any, ...] = ()

    @cached_property
    def _positional_loss(self) -> CountingLoss:
        return self._learner.counting_loss(_as_it_is if self._spec.on_batch else self._spec.loss)

    @cached_property
    def _keyword_loss(self) -> CountingLoss:
        return self._learner.counting_loss(own_loss if self._spec.loss is None else self._spec.loss)

    def start(self) -> None:
        """Run the user's callback for a process that will compute."""
        if self._spec.on_start:
            self._on_start_result = (self._spec.on_start(self._device),)

    def seed(self, *key: int | str) -> None:
        seed = seed_host(self._spec.seed, *key)
        if self._device.is_gpu:
            self._learner.seed_gpu(seed)

    def evaluate(self, piece: Piece, key: int | str, others: Others | None = None) -> Evaluated:
        """With `others`, the loss is the whole batch's. `key` decides the random numbers."""
        x, targets = self._on_device(piece)
        counting = self._keyword_loss if isinstance(x, Keywords) else self._positional_loss
        if others is None:
            self.seed(key, piece.index)
            loss, output = counting(partial(self._forward, x), x, *self._targets_of("loss", targets))
            return Evaluated(loss, output, targets, counting.by_sample, counting.operations)
        if isinstance(x, Keywords) and self._spec.loss is None:
            raise InputError("loss_on='batch' needs loss=; the model's own loss sees only what it is given")
        self.seed(key, piece.index)
        pieces = others(output := self._forward(x))
        whole = self._among(pieces, piece, output)
        parts = joined([rows.targets for rows in pieces.values()])
        batch = tuple(placed(part, self._learner.to_device) for part in parts)
        self.seed(key, "loss")  # each piece must find the same loss
        loss, _ = counting(lambda: whole, (), *self._targets_of("loss", batch))
        if isinstance(loss, tuple) and len(loss) == 2:
            loss = loss[0] / (1 if loss[1] is None else float(loss[1]) or 1)
        return Evaluated(loss.value if isinstance(loss, Mean) else loss, output, targets)

    def output(self, piece: Piece, key: int | str) -> Any:
        self.seed(key, piece.index)
        return self._forward(self._on_device(piece)[0])

    def _on_device(self, piece: Piece) -> tuple[Any, tuple[Any, ...]]:
        """The input and the targets, with any augmentation that the loader has left to do."""
        x = placed(piece.x, self._learner.to_device)
        if self._spec.on_batch:
            return x, ()
        if isinstance(x, Keywords):
            return x, (x,)
        y, *extra = map_leaves(self._learner.to_device, _targets(piece))
        x, y = finish(x, y, piece.changes)
        return x, (y, *extra)

    def rows(self, piece: Piece, output: Any) -> Rows:
        def has_rows(leaf: Any) -> bool:
            return self._learner.is_array(leaf) and leaf.shape[:1] == (piece.samples,)

        targets = map_leaves(self._to_host, self._on_device(piece)[1]) if piece.changes else _targets(piece)
        return Rows([self._to_host(a) if has_rows(a) else None for a in leaves(output)], targets)

    def _among(self, pieces: dict[int, Rows], piece: Piece, output: Any) -> Any:
        """The whole batch's output, in which only this piece's rows have a gradient.

        Each piece's loss is weighted by its share, so that the loss's own parameters, and terms that the
        model has computed, count once in all. The rows' gradient makes up for that weight.
        """
        place, by_leaf = (
            list(pieces).index(piece.index),
            zip(*(r.outputs for r in pieces.values()), strict=True),
        )

        samples = sum(len(leaves(rows.targets)[0]) for rows in pieces.values())

        def widen(own: Any) -> Any:
            parts = list(next(by_leaf))
            if any(part is None for part in parts):
                return own
            return self._learner.among(parts[:place], own, parts[place + 1 :], samples / piece.samples)

        return map_leaves(widen, output)

    def _forward(self, x: Any) -> Any:
        if self._spec.on_batch:
            with self._learner.mixed_precision():
                return self._spec.on_batch(self._learner.model, x, *self._on_start_result)
        output = self._learner.forward(x)
        if self._spec.loss is None and not isinstance(x, Keywords) and not self._learner.is_array(output):
            raise InputError(
                f"the model gave a {type(output).__name__}, but the default loss takes one array; "
                "for several outputs, pass loss=, which gets them as they are"
            )
        return output

    def _targets_of(self, name: str, targets: tuple[Any, ...]) -> tuple[Any, ...]:
        return arguments_of(targets)[: 1 + (name in self._take_extra)]

    def loss_score(self, piece: Piece, evaluated: Evaluated) -> Late[Scores]:
        return self._score("loss", evaluated.loss, piece, lambda array: float(array.item()))

    def metric_scores(self, piece: Piece, evaluated: Evaluated) -> list[Late[Scores]]:
        (_, output, targets, *_), metrics = evaluated, self._spec.metrics
        if not (metrics or piece.keep_outputs):
            return []
        scores, results = [], []
        with self._learner.without_graph():
            output = map_leaves(self._learner.detach, output)
            for name, metric in metrics.items():
                if metric is not None:
                    results.append(metric(output, *self._targets_of(name, targets)))
                    scores.append(self._score(name, results[-1], piece, _numbers))
        counted = len(results) == len(metrics) and all(isinstance(each, tuple) for each in results)
        if piece.keep_outputs and not counted:
            # Only on the host do keywords have a form in which the caller can join them.
            on_host = [copy.deepcopy(piece.x)] if isinstance(piece.x, Keywords) else []
            scores.append(self._outputs((output,) if on_host else (output, *targets), on_host, piece.samples))
        return scores

    def _outputs(self, nest: Any, on_host: list[Any], samples: int) -> Late[Scores]:
        is_array = self._learner.is_array
        form = map_leaves(lambda leaf: ... if is_array(leaf) else self._to_host(leaf), nest)

        def filled(*arrays: np.ndarray) -> Scores:
            waiting = iter(arrays)
            read = map_leaves(lambda leaf: next(waiting) if leaf is ... else leaf, form)
            return {OUTPUTS: ((*read, *on_host), samples)}

        return self._learner.read_later(list(filter(is_array, leaves(nest))), filled)

    def _to_host(self, value: Any) -> Any:
        if self._learner.is_array(value):
            return np.array(self._learner.to_host(value))
        return None if value is None else type(value).__name__

    def _score(
        self, name: str, result: Any, piece: Piece, plain: Callable[[np.ndarray], Any]
    ) -> Late[Scores]:
        """A loss's or metric's result as a sum and a count."""
        if isinstance(result, Mean):
            count = piece.samples if result.count is None else result.count
            value, factor = result.value, result.total_per_value(piece.samples)
        elif not isinstance(result, tuple):
            value, factor, count = result, piece.samples, piece.samples
        elif len(result) == 2:
            value, factor, count = result[0], 1, piece.share if result[1] is None else result[1]
        else:
            raise InputError(
                "a loss or metric must give a mean or (sum, count); add up a loss's several terms"
            )
        return self._learner.read_later((value, count), lambda v, c: {name: (plain(v) * factor, plain(c))})


def _numbers(array: np.ndarray) -> Any:
    return array.astype(np.float64) if array.ndim else float(array)


def _targets(piece: Piece) -> tuple[Any, ...]:
    return (piece.y,) if piece.extra is None else (piece.y, piece.extra)


def _as_it_is(loss: Any) -> Any:
    return loss
