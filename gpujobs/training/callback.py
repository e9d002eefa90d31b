"""Runs the callbacks, and finds out what they have changed in the model, the optimizer and the loss."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

from gpujobs.errors import InputError
from gpujobs.training import changes
from gpujobs.training.changes import Path
from gpujobs.training.messages import ReplicaSpec

_NEAR, _FAR = 3, 4
"""How deep a callback's variables are looked into: after each step, and otherwise."""


class Callback:
    def __init__(self, functions: Mapping[str, Any], spec: ReplicaSpec, schedule: Any) -> None:
        self._functions, self._spec, self._learner, self._schedule = functions, spec, spec.learner, schedule
        self._name = " or ".join(functions) or "on_epoch"
        self._schedulers = self._schedulers_in(self._own_variables()) if "on_step" in functions else {}
        self._unstepped: dict[Path, Any] = {}
        """The schedulers' values before `on_step` first changed each."""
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

    def stops(self, name: str, record: dict[str, Any]) -> bool:
        """Also for NumPy's and a tensor's True, but not for whatever else a last expression happens to be."""
        answer: Any = name in self._functions and self._functions[name](copy.deepcopy(record))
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
        """Around a call that may change anything, while the caller's objects are up to date."""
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
                note(f"{self._name}'s changes reset {self._stranded[0]} in the workers; make it a buffer")

    @contextmanager
    def watching_settings(self, note: Callable[[str], None]) -> Iterator[None]:
        """Around `on_step`, and quick enough for that. A call that fails is undone, to be made again."""
        learner, own, self.changed = self._learner, self._own_variables(_NEAR), False
        settings, before = learner.settings(), changes.survey(self._schedulers, learner)

        def stepped() -> tuple[dict[Path, Any], dict[Path, Any]]:
            values, _ = changes.compare(before, changes.survey(self._schedulers, learner))
            return values, {path: before[path].value for path in values if path in before}

        try:
            yield
        except BaseException:
            self._spec.changes.update(old := stepped()[1])
            changes.restore(old, self._schedulers, learner)
            learner.change_settings([*settings, *learner.settings()[len(settings) :]])
            raise
        new, old = stepped()
        self._spec.changes.update(new)
        self._unstepped = old | self._unstepped
        self._steers |= learner.settings() != settings
        self._follow_variables(own, note, _NEAR)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Around an `on_step` that seems not to use the model, which is behind the replicas meanwhile."""
        before = self._learner.mark()
        yield
        if self._learner.mark() != before:
            raise InputError(
                "on_step has changed the optimizer's parameters without referring to the model, "
                "so the workers can't follow; name the model in on_step, or leave the change to on_epoch"
            )

    def go_back(self, stored: Mapping[str, Any]) -> None:
        """Put the schedulers that `on_step` steps where they were at this checkpoint."""
        values = {path: stored["changes"].get(path, first) for path, first in self._unstepped.items()}
        changes.restore(values, self._schedulers, self._learner)
        self._spec.changes.update(values)

    def _follow_variables(
        self, before: dict[Path, Any], note: Callable[[str], None], depth: int = _FAR
    ) -> None:
        given = {
            id(part) for part in (self._learner.optimizer, *self._spec.parts.values()) if part is not None
        }
        for path, item in self._own_variables(depth).items():
            if (old := before.get(path, item)) is item:
                continue
            name = changes.spelt(path[1:])
            if id(old) in given:
                note(f"{path[0]} set {name} to a new object, but the run keeps the old; change that in place")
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
            "{} had changed {}, which no checkpoint holds; do the same before the call": self.lost,
            "{}'s own {} starts afresh; work it out from the record, or set it before the call": reset,
        }
        return [text.format(self._name, ", ".join(names[:3])) for text, names in notes.items() if names]

    def _own_variables(self, depth: int = _FAR) -> dict[Path, Any]:
        closed = tuple(self._spec.parts.values())
        return changes.reach(self._functions, self._learner, closed, depth)

    def _roots(self, own: dict[Path, Any]) -> dict[str, Any]:
        """The replicas' parts, and any scheduler that a callback steps."""
        return self._spec.parts | self._schedulers_in(own)

    def _schedulers_in(self, own: dict[Path, Any]) -> dict[str, Any]:
        schedulers = {
            id(item): item
            for item in own.values()
            if getattr(item, "__dict__", {}).get("optimizer") is self._learner.optimizer
            and any(name in vars(item) for name in ("last_epoch", "base_values"))
            and item is not self._schedule
        }
        return {f"scheduler{number or ''}": each for number, each in enumerate(schedulers.values())}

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
