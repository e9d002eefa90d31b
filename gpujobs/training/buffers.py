"""Buffers that a forward pass changes. Only a running mean can be put together from a batch's pieces."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.trainable import MEAN, SAME, WHOLE
from gpujobs.training import changes
from gpujobs.training.batches import Batch, Piece
from gpujobs.training.messages import Inspect, ReplicaSpec
from gpujobs.training.replica import Replica

Arrays = dict[str, np.ndarray]


class BufferWatch:
    """The caller's side. It has a replica try the model before the first step, and follows the answer."""

    def __init__(self, spec: ReplicaSpec, note: Callable[[str], None]) -> None:
        self._spec, self._learner, self._note = spec, spec.learner, note
        self._split, self._seen_changing = False, set[str]()

    def _whole(self) -> list[str]:
        return [name for name, rule in self._learner.buffer_rules.items() if rule == WHOLE]

    @property
    def need_whole_batches(self) -> bool:
        return self._spec.strategy == "sync" and self._spec.microbatch is None and bool(self._whole())

    def question(self, batch: Batch, devices: int, least: int, validated: bool) -> Inspect | None:
        pieces = batch.pieces(devices, self._spec.microbatch, least)
        self._split = devices > 1 or len(pieces) > 1
        if not self._learner.loose_buffers():
            return None
        rows = range(min(batch.samples, max(4, pieces[0].samples)))
        groups = [rows, rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        return Inspect([batch.piece(0, group) for group in groups], self._split, validated)

    def take_answer(self, answer: dict[str, Any]) -> bool:
        """Returns whether the replicas must be made anew."""
        self._seen_changing |= set(answer.get("changing", ()))
        for name, rule in answer.get("rules", {}).items():
            if rule == WHOLE or name not in self._learner.buffer_rules:
                self._learner.buffer_rules[name] = rule
        self._learner.forget()
        if self._split and (names := ", ".join(self._whole()[:3])):
            self._note(
                f"the buffer {names} is no running mean, so each batch runs whole on one device; "
                "with microbatch, all devices are used, and it follows only a batch's first piece"
                if self.need_whole_batches
                else f"the buffer {names} is no running mean, so it follows only each batch's first piece"
            )
        return bool(answer.get("touched"))

    def compare(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        """Tell of a frozen parameter that has changed, or a buffer that didn't when the model was tried."""
        if not self._split or self.need_whole_batches:
            return
        learner = self._learner
        buffers = learner.loose_buffers().keys() - self._seen_changing - learner.buffer_rules.keys()
        doubts = {
            "the buffer {} is taken for a running mean over each batch's pieces; "
            "if it is something else, train on one device": sorted(buffers),
            "the model changes its frozen {} for each piece, and not once for the whole batch; "
            "make that a buffer, or train on one device": learner.frozen(),
        }
        for text, names in doubts.items():
            shared = (name for name in names if name in before and name in after)
            if name := next((name for name in shared if not _equal(before[name], after[name])), None):
                self._note(text.format(name))


def inspect_buffers(replica: Replica, message: Inspect) -> dict[str, Any]:
    """A replica's side: each changing buffer's rule, and whether trying has `touched` this replica."""
    learner, (whole, *halves) = replica.learner, message.pieces
    places, saved = learner.loose_buffers(), {(id(holder), key) for holder, key in learner.saved_buffers()}

    def read() -> Arrays:
        return {name: np.array(learner.to_host(held[key])) for name, (held, key) in places.items()}

    def after(piece: Piece, training: bool) -> Arrays:
        """The buffers that this piece changes, which are then put back."""
        learner.watch_edits()
        # A piece of this size may be refused. If the model's own is, the first step says so.
        with suppress(Exception), learner.mode(training), learner.sample_by_sample():
            replica.passes.evaluator.evaluate(piece, "buffers")
        learner.take_edits()
        changed = {name: array for name, array in read().items() if not _equal(array, start[name])}
        for name in changed:
            learner.put(*places[name], start[name])
        return changed

    start, digest = read(), changes.digest(replica.spec.parts, learner)
    tolerance = 1e-3 if replica.spec.precision == "fp32" else 3e-2

    def rules_in(training: bool) -> dict[str, tuple[np.ndarray, str]]:
        changed = after(whole, training)
        parts = [
            (start | after(h, training), h.samples / whole.samples) for h in halves if changed and h.samples
        ]
        return {
            name: (
                array,
                _rule(start[name], array, [(part[name], share) for part, share in parts], tolerance),
            )
            for name, array in changed.items()
        }

    found = rules_in(training=True)
    for name, (array, rule) in rules_in(training=False).items() if message.validated else ():
        # In validation the replicas exchange nothing, so each must come to the same value by itself.
        alike = rule == SAME and replica.spec.microbatch is None
        found[name] = found.get(name, (array, rule)) if alike else (array, WHOLE)
    rules = {}
    for name, (array, rule) in found.items():
        holder, key = places[name]
        is_saved, resized = (id(holder), key) in saved, array.shape != start[name].shape
        summable = array.dtype.kind == "f" and not resized and np.isfinite(start[name]).all()
        counter = array.dtype.kind != "f" and array.size == 1 and not resized
        if is_saved and (summable or counter) and (rule != WHOLE or not message.split):
            continue  # as any buffer is handled
        if is_saved or not resized:  # or else it is a cache, which each replica fills for itself
            rules[name] = rule
    touched = bool(rules) or changes.digest(replica.spec.parts, learner) != digest
    return {"rules": rules, "changing": list(found), "touched": touched}


def _rule(
    start: np.ndarray, whole: np.ndarray, parts: list[tuple[np.ndarray, float]], tolerance: float
) -> str:
    if all(_equal(part, whole) for part, _ in parts) and len(parts) > 1:
        return SAME
    shapes = {start.shape, whole.shape, *(part.shape for part, _ in parts)}
    if whole.dtype.kind != "f" or len(parts) < 2 or len(shapes) > 1 or not np.isfinite(start).all():
        return WHOLE
    error = np.abs(sum(part * share for part, share in parts) - whole).max()
    rounding = 8 * np.finfo(whole.dtype).eps * np.abs(whole).max()
    return MEAN if error <= tolerance * np.abs(whole - start).max() + rounding else WHOLE


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
