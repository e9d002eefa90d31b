"""The one walk over nested tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from typing import Any


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | tuple | list):
        return [
            leaf for part in (tree.values() if isinstance(tree, Mapping) else tree) for leaf in leaves(part)
        ]
    return [tree]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return type(tree)(**{key: map_leaves(change, part) for key, part in tree.items()})
    if isinstance(tree, tuple | list):
        parts = [map_leaves(change, part) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return change(tree)
