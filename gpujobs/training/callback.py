"""Runs `on_epoch`, and finds out what it has changed in the model, the optimizer and the loss."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from gpujobs.training import changes
from gpujobs.training.changes import Path
from gpujobs.training.messages import ReplicaSpec


class Callback:
    def __init__(
        self, on_epoch: Callable[[dict[str, Any]], Any] | None, spec: ReplicaSpec, schedule: Any
    ) -> None:
        self._on_epoch, self._spec, self._learner, self._schedule = on_epoch, spec, spec.learner, schedule
        self.changed = False
        """Whether the last call changed anything that the replicas have, besides the optimizer's settings."""
        self.lost: list[str] = []
        """The changes so far that a checkpoint can't hold."""
        self.numbers: dict[str, Any] = {}
        """Those of its own variables that it has changed, once it has also changed the training."""
        self._own_changes: dict[str, Any] = {}
        self._stranded: list[str] = []
        """Numbers that only the replicas have."""
        self._left_in_eval = self._steers = False

    def stops(self, record: dict[str, Any]) -> bool:
        """Also for NumPy's and a tensor's True, but not for whatever else a last expression happens to be."""
        answer: Any = self._on_epoch and self._on_epoch(copy.deepcopy(record))
        return (answer.item() if getattr(answer, "ndim", None) == 0 else answer) is True

    @contextmanager
    def optimizer_in_training(self) -> Iterator[None]:
        """For the whole run. Afterwards the optimizer has the mode that the script last gave it."""
        self._left_in_eval = self._learner.switch_optimizer(training=True)
        try:
            yield
        finally:
            if self._left_in_eval:
                self._learner.switch_optimizer(training=False)

    @contextmanager
    def watching(self, note: Callable[[str], None]) -> Iterator[None]:
        if self._on_epoch is None:
            yield
            return
        learner, own = self._learner, self._own_variables()
        roots, settings = self._roots(own), learner.settings()
        self._learner.take_stock(self._spec.functions)
        with learner.layers_as_trained():
            digest, before = changes.digest(self._spec, learner), changes.survey(roots, learner)
        try:
            yield
        finally:
            self._left_in_eval |= learner.switch_optimizer(training=True)
            learner.take_stock(self._spec.functions)
            self._steers |= learner.settings() != settings
            with learner.layers_as_trained(), self._with_settings(settings):
                self.changed = changes.digest(self._spec, learner) != digest
                values, others = changes.compare(before, changes.survey(roots, learner))
            self.changed |= any(path[0] in self._spec.parts for path in changes.outside_pickles(values))
            self._spec.changes.update(values)
            self.lost = list(dict.fromkeys([*self.lost, *map(changes.spelt, others)]))[:20]
            self._steers |= self.changed
            self._follow_variables(own, note)
            if self.changed and self._stranded:
                note(f"on_epoch's changes reset {self._stranded[0]} in the workers; make it a buffer")

    def _follow_variables(self, before: dict[Path, Any], note: Callable[[str], None]) -> None:
        given = {
            id(part) for part in (self._learner.optimizer, *self._spec.parts.values()) if part is not None
        }
        for path, item in self._own_variables().items():
            if (old := before.get(path, item)) is item:
                continue
            name = changes.spelt(path[1:])
            if id(old) in given:
                note(f"on_epoch set {name} to a new object, but the run keeps the old; change that in place")
            elif isinstance(item, int | float) and isinstance(old, Real) and old != item:
                self._own_changes[name] = item
        self.numbers = dict(self._own_changes) if self._steers else {}

    def take_numbers(self, numbers: Mapping[Path, Any]) -> None:
        """Give the caller's objects the plain numbers that a replica has changed, so that they last."""
        self.restore({path: value for path, value in numbers.items() if value is not None})
        self._stranded = [changes.spelt(path) for path, value in numbers.items() if value is None]

    def restore(self, values: Mapping[Path, Any]) -> list[Path]:
        """Give the caller's objects these values. Returns the paths of those that have no place."""
        if not values:
            return []
        with self._learner.layers_as_trained():
            missed = changes.restore(
                values, self._spec.roots | self._roots(self._own_variables()), self._learner
            )
        self._learner.take_stock(self._spec.functions)
        self._spec.changes.update(values)
        return missed

    def resume(self, stored: Mapping[str, Any]) -> list[str]:
        """Make the changes that a checkpoint's state holds. Returns notes on what the run now lacks."""
        missed = self.restore(stored.get("changes", {}))
        self.lost = [*stored.get("lost_changes", []), *map(changes.spelt, missed)]
        now = {changes.spelt(path[1:]): item for path, item in self._own_variables().items()}
        numbers = stored.get("callback_numbers", {}).items()
        reset = [name for name, value in numbers if isinstance(now.get(name), Real) and now[name] != value]
        notes = {
            "on_epoch had changed {}, which no checkpoint holds; do the same before the call": self.lost,
            "on_epoch's own {} starts afresh; work it out from the record, or set it before the call": reset,
        }
        return [text.format(", ".join(names[:3])) for text, names in notes.items() if names]

    def _own_variables(self) -> dict[Path, Any]:
        closed = tuple(self._spec.parts.values())
        return changes.reach({"on_epoch": self._on_epoch}, self._learner, closed, depth=4)

    def _roots(self, own: dict[Path, Any]) -> dict[str, Any]:
        """The replicas' parts, and any scheduler that the callback steps."""
        schedulers = {
            id(item): item
            for item in own.values()
            if getattr(item, "__dict__", {}).get("optimizer") is self._learner.optimizer
            and any(name in vars(item) for name in ("last_epoch", "base_values"))
            and item is not self._schedule
        }
        return self._spec.parts | {
            f"scheduler{number or ''}": each for number, each in enumerate(schedulers.values())
        }

    @contextmanager
    def _with_settings(self, earlier: list[dict[str, Any]]) -> Iterator[None]:
        """Settings travel with each step, so new ones need no new replicas."""
        now = self._learner.settings()
        if len(now) != len(earlier):
            yield
            return
        groups = list(zip(earlier, now, strict=True))
        edited = [[name for name in old if name in new and old[name] != new[name]] for old, new in groups]
        self._learner.change_settings(
            [{n: old[n] for n in names} for names, old in zip(edited, earlier, strict=True)]
        )
        try:
            yield
        finally:
            self._learner.change_settings(
                [{n: new[n] for n in names} for names, new in zip(edited, now, strict=True)]
            )
