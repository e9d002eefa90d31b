"""The one walk over nested tuples, lists and dicts, such as a batch or a model's outputs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any


def leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | tuple | list):
        return [tree]
    return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(part)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same types, with each leaf changed."""
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # a subclass may have any constructor
        for key, part in tree.items():
            changed[key] = map_leaves(change, part)
        return changed
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([map_leaves(change, part) for part in tree])
    return change(tree)


def one_or_many(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def zip_leaves(combine: Callable[[Any], Any], trees: Sequence[Any]) -> Any:
    """One tree like each of `trees`, whose leaves are made from all those in their place."""
    combined = map(combine, zip(*map(leaves, trees), strict=True))
    return map_leaves(lambda _: next(combined), trees[0])
