"""What a model and its loss hold in attributes and containers, kept so that it can be put back."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.training import changes


class Snapshot:
    """Of large arrays it keeps only which they are, and not their values."""

    def __init__(self, roots: Mapping[str, Any], learner: Learner) -> None:
        self._roots, self._learner, self.found = roots, learner, changes.survey(roots, learner)
        items = (found.item for found in self.found.values() if not isinstance(found.item, type))
        holders = (
            item if isinstance(item, dict | list | deque) else self._attributes(item) for item in items
        )
        self._held = [(each, each.copy()) for each in holders if type(each) in (dict, list, deque)]

    def _attributes(self, item: Any) -> Any:
        return None if self._learner.is_array(item) or changes.is_opaque(item) else vars(item)

    def changed(self) -> list[changes.Path]:
        """The places that hold something new, but for buffers and numbers, which are followed elsewhere."""
        values, others = changes.compare(self.found, changes.survey(self._roots, self._learner))
        paths = [*others, *(path for path, value in values.items() if not isinstance(value, int | float))]
        grown = {id(each) for each, old in self._held if isinstance(each, deque) and not _same(each, old)}
        paths += [path for path, found in self.found.items() if id(found.item) in grown]
        places = [*self._learner.saved_buffers(), *self._learner.loose_buffers().values()]
        buffers = {(id(holder), key) for holder, key in places}

        def place(path: changes.Path) -> tuple[int, Any]:
            owner = self.found[path[:-1]].item
            return id(owner if isinstance(owner, dict) else self._attributes(owner)), path[-1]

        return [path for path in paths if place(path) not in buffers]

    def restore(self) -> None:
        for holder, old in self._held:
            if not _same(holder, old):
                holder.clear()
                holder.update(old) if isinstance(holder, dict) else holder.extend(old)
        values, _ = changes.compare(self.found, changes.survey(self._roots, self._learner))
        earlier = {
            path: self.found[path].value for path in values if path in self.found and self.found[path].plain
        }
        changes.restore(earlier, self._roots, self._learner)


def _same(first: Any, second: Any) -> bool:
    items = [each.values() if isinstance(each, dict) else each for each in (first, second)]
    return list(map(id, items[0])) == list(map(id, items[1]))
