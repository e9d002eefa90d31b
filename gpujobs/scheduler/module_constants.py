"""Constants that the script sets in a module, as in `config.RATE = 0.1`, which a worker's import would lose.

What a module computes on import, such as its device, stays the worker's own.
"""

import ast
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import PosixPath
from typing import Any

Constants = dict[str, Any]
_ATOMS = frozenset({type(None), bool, int, float, str, PosixPath})
_MOST_ITEMS = 200
_EDITS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_PURE = {"Path", "dict", "list", "tuple", "range", "int", "float", "str", "len"}


def is_data(value: Any) -> bool:
    parts = [value]
    for part in parts:  # the list grows meanwhile
        if type(part) in (list, tuple, dict, set) and len(parts) + len(part) < _MOST_ITEMS:
            parts += [*part, *part.values()] if type(part) is dict else part
        elif type(part) not in _ATOMS:
            return False
    return True


def set_constants(names: dict[str, Any], source: bytes, theirs: Constants, old: Constants) -> None:
    """In a worker: give a module's globals the caller's values, where those differ from `old`."""
    changed = {key for key, value in theirs.items() if not _same(old.get(key, ...), value)}
    for key in changed and changed & _carried(ast.parse(source), theirs):
        value = deepcopy(theirs[key])
        ours: Any = names.get(key)
        if type(value) in (list, dict, set) and type(ours) is type(value):
            ours.clear()  # in place, since other modules may have imported it by name
            (ours.extend if type(value) is list else ours.update)(value)
        else:
            names[key] = value


def changed_constants(tree: ast.Module, constants: Constants) -> Constants:
    """Those that a worker takes over, unless the source has them in so many words."""
    written: Constants = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            with suppress(ValueError, TypeError):
                written |= dict.fromkeys(_bound(statement), ast.literal_eval(statement.value))
    names = sorted(_carried(tree, constants))
    return {name: constants[name] for name in names if not _same(written.get(name, ...), constants[name])}


def _same(ours: Any, theirs: Any) -> bool:
    return type(ours) is type(theirs) and is_data(ours) and bool(ours == theirs)


def _carried(tree: ast.Module, constants: Constants) -> set[str]:
    """The names that the import always gives the same value, or none."""
    functions = {each.name: each for each in tree.body if isinstance(each, ast.FunctionDef)}
    fixed: set[str] = set()
    bound: Counter[str] = Counter()
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) or (
            isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)
        ):
            continue
        bound.update(_bound(statement))
        used = {
            node.id
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        for name in used & functions.keys():
            bound.update(2 * list(_bound(functions[name])))
        if isinstance(statement, ast.AnnAssign) and statement.value:
            used = {node.id for node in ast.walk(statement.value) if isinstance(node, ast.Name)}
        calls_method = any(isinstance(node, ast.Attribute) for node in ast.walk(statement))
        if (
            isinstance(statement, ast.Assign | ast.AnnAssign)
            and not calls_method
            and all(name in _PURE or (name in fixed and bound[name] == 1) for name in used)
        ):
            fixed.update(_bound(statement))
    carried = {
        name for name in constants if (name in fixed and bound[name] == 1) or not (bound[name] or bound["*"])
    }
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    lazy = {
        getattr(node.left, "id", "")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is)
    }
    # A flag such as `LOADED`, or a key beside a cached object, would be a lie in the worker.
    if declared & lazy or any(type(constants.get(name, True)) is bool for name in declared):
        carried -= declared.union(*map(_bound, functions.values()))
    return carried


def _bound(statement: ast.AST) -> Iterator[str]:
    """The names that it assigns, or whose contents it edits."""
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)) or (
            isinstance(node, ast.Attribute) and node.attr in _EDITS
        ):
            yield from [each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)][:1]
