"""What an optimizer changes outside the framework's state: its own attributes, and what its hooks use."""

from typing import Any

import numpy as np

from gpujobs.training import changes
from gpujobs.training.changes import Path
from gpujobs.training.messages import ReplicaSpec


class OptimizerParts:
    """Such as Lookahead's slow weights, or a moving average of the model that a hook keeps."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._spec, self._learner = spec, spec.learner
        self._start = {path: changes.digest(item, self._learner) for path, item in self._items().items()}

    def changed(self) -> dict[Path, Any]:
        """The arrays and numbers that have changed, now or when it was last asked."""
        found = {}
        for path, item in self._items().items():
            if changes.digest(item, self._learner) != self._start.get(path):
                found[path] = np.array(self._learner.to_host(item)) if self._learner.is_array(item) else item
                self._start.pop(path, None)
        return found

    def _items(self) -> dict[Path, Any]:
        learner, attributes = self._learner, self._learner.optimizer_attributes()
        closed = (
            *self._spec.parts.values(),
            *(attributes.get(name) for name in ("param_groups", "state", "defaults")),
        )
        found = changes.reach({"optimizer": attributes}, learner, closed)
        items = {
            path: item for path, item in found.items() if learner.is_array(item) or type(item) in (int, float)
        }
        of_parts = (
            set(map(id, filter(learner.is_array, changes.reach(self._spec.parts, learner).values())))
            if items
            else set()
        )
        return {path: item for path, item in items.items() if id(item) not in of_parts}
