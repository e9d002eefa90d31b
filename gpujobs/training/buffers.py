"""Buffers that a forward pass changes. Only a running mean can be put together from a batch's pieces."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from gpujobs.kernels.frameworks.learner import MEAN, SAME, WHOLE
from gpujobs.scheduler.seeding import seed_host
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
        if self._spec.strategy == "async" or not self._learner.loose_buffers():
            return None
        pieces = batch.pieces(devices, self._spec.microbatch, least)
        self._split = devices > 1 or len(pieces) > 1
        rows = range(min(batch.samples, max(4, pieces[0].samples)))
        groups = [rows, rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        return Inspect([batch.piece(0, group) for group in groups], self._split, validated)

    def take_answer(self, answer: dict[str, Any]) -> bool:
        """Returns whether the replicas must be made anew."""
        self._seen_changing |= set(answer.get("changing", ()))
        self._learner.buffer_rules = (
            answer.get("rules", {})
            | self._learner.buffer_rules
            | {name: rule for name, rule in answer.get("rules", {}).items() if rule == WHOLE}
        )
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
        """Tell of a buffer that has begun to change only since the model was tried."""
        if self._split and not self.need_whole_batches:
            unknown = (
                self._learner.loose_buffers().keys() - self._seen_changing - self._learner.buffer_rules.keys()
            )
            for name in sorted(unknown & before.keys() & after.keys()):
                if not _equal(before[name], after[name]):
                    self._seen_changing.add(name)
                    self._note(
                        f"the buffer {name} is taken for a running mean over each batch's pieces; "
                        "if it is something else, train on one device"
                    )


def inspect_buffers(replica: Replica, message: Inspect) -> dict[str, Any]:
    """A replica's side: each changing buffer's rule, and whether trying has `touched` this replica."""
    learner, (whole, *halves) = replica.learner, message.pieces
    places, saved = learner.loose_buffers(), {(id(holder), key) for holder, key in learner.saved_buffers()}

    def read() -> Arrays:
        return {name: np.array(learner.to_host(held[key])) for name, (held, key) in places.items()}

    def after(piece: Piece, training: bool = True) -> Arrays:
        """The buffers that this piece changes, which are then put back."""
        seed_host(replica.spec.seed, "buffers")
        # A piece of this size may be refused. If the model's own is, the first step says so.
        with suppress(Exception), learner.mode(training), learner.sample_by_sample():
            replica.evaluate(piece)
        changed = {name: array for name, array in read().items() if not _equal(array, start[name])}
        for name in changed:
            learner.put(*places[name], start[name])
        return changed

    start, digest = read(), changes.digest(replica.spec.parts, learner)
    changed, in_validation = after(whole), after(whole, training=False) if message.validated else {}
    parts = [
        (start | after(half), half.samples / whole.samples) for half in halves if changed and half.samples
    ]
    tolerance = 1e-3 if replica.spec.precision == "fp32" else 3e-2
    rules = {}
    for name, array in (in_validation | changed).items():
        holder, key = places[name]
        is_saved, resized = (id(holder), key) in saved, array.shape != start[name].shape
        rule = _rule(start[name], array, [(part[name], share) for part, share in parts], tolerance)
        if name in in_validation:
            rule = WHOLE
        summable = array.dtype.kind == "f" and not resized and np.isfinite(start[name]).all()
        counter = array.dtype.kind != "f" and array.size == 1 and not resized
        if is_saved and (summable or counter) and (rule != WHOLE or not message.split):
            continue  # as any buffer is handled
        if is_saved or not resized:  # or else it is a cache, which each replica fills for itself
            rules[name] = rule
    touched = bool(rules) or changes.digest(replica.spec.parts, learner) != digest
    return {"rules": rules, "changing": [*changed, *in_validation], "touched": touched}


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
    return np.array_equal(first, second, equal_nan=True)
