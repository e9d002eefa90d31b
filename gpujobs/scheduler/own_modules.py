"""The user's own modules, as opposed to installed ones: their source, and the constants that the script set.

A worker imports them anew. By then a file may have been edited, and `config.RATE = 0.1` would be lost.
"""

import ast
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from functools import cache
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from gpujobs.scheduler.definitions import allow_module_proxies
from gpujobs.text import note

_INSTALLED = tuple(os.path.dirname(path) + os.sep for path in (os.__file__, os.path.dirname(__file__)))
_ATOMS = frozenset({type(None), bool, int, float, str})
_MOST_ITEMS = 200


class OwnModule(NamedTuple):
    source: bytes
    """As it was when the module was first seen after its import or reload."""
    constants: dict[str, Any]
    """Its public globals that are plain data."""


class _Seen(NamedTuple):
    spec: Any
    ids: list[int]
    module: OwnModule


_seen: dict[str, _Seen] = {}
_names: frozenset[str] = frozenset()
_lock = threading.Lock()


def is_own(path: str) -> bool:
    return not (path.startswith(_INSTALLED) or "/site-packages/" in path or "/dist-packages/" in path)


def loaded_modules() -> tuple[frozenset[str], dict[str, OwnModule]]:
    """The names of all imported modules, and the user's own ones. It is quick when little has changed."""
    global _names
    with _lock:
        new: frozenset[str] = frozenset()
        if len(_names) != len(sys.modules) or next(reversed(sys.modules)) not in _names:
            new = (names := frozenset(sys.modules)) - _names
            _names = names
            allow_module_proxies()
        for name in (*_seen, *new):
            _look_at(name)
        return _names, {name: seen.module for name, seen in _seen.items()}


def _look_at(name: str) -> None:
    try:
        names = object.__getattribute__(sys.modules[name], "__dict__")  # without waking a lazy module
        spec, seen = names["__spec__"], _seen.get(name)
        if seen and seen.spec is spec:
            source = seen.module.source
        elif name != "__main__" and type(spec.loader) is SourceFileLoader and is_own(spec.origin):
            source, seen = _source_of(spec, names), None
        else:
            return
    except (KeyError, AttributeError, OSError):
        _seen.pop(name, None)
        return
    ids = list(map(id, names.values()))
    with suppress(Exception):  # an array has taken a number's place in a list, and can't be compared
        if seen and seen.ids == ids and seen.module.constants.items() <= names.items():
            return
    constants = {
        key: deepcopy(value) for key, value in list(names.items()) if key[:1] != "_" and _is_data(value)
    }
    _seen[name] = _Seen(spec, ids, OwnModule(source, constants))


def _source_of(spec: Any, names: dict[str, Any]) -> bytes:
    with open(spec.origin, "rb") as file:
        source, modified = file.read(), os.fstat(file.fileno()).st_mtime
    if modified > _process_start() and not _defines(source, spec.origin, names):
        note(f"{spec.origin} was edited after its import, so workers run newer code; reload it")
    return source


@cache
def _process_start() -> float:
    with open("/proc/self/stat", "rb") as status:
        ticks = int(status.read().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _defines(source: bytes, path: str, names: dict[str, Any]) -> bool:
    """Whether the module's functions are those of this source. A reload leaves deleted ones behind."""
    try:
        codes = [
            each
            for each in compile(source, path, "exec", dont_inherit=True).co_consts
            if type(each) is CodeType
        ]
    except (SyntaxError, ValueError):
        return False
    defined = {each.co_qualname for each in codes} - {"<lambda>"}
    loaded = [each.__code__ for each in list(names.values()) if type(each) is FunctionType]
    return all(each in codes for each in loaded if each.co_filename == path and each.co_qualname in defined)


def _is_data(value: Any) -> bool:
    parts = [value]
    for part in parts:  # the list grows meanwhile
        if type(part) in (list, tuple, dict, set) and len(parts) + len(part) < _MOST_ITEMS:
            parts += [*part, *part.values()] if type(part) is dict else part
        elif type(part) not in _ATOMS:
            return False
    return True


def set_constants(names: dict[str, Any], theirs: OwnModule, old: dict[str, Any]) -> None:
    """In a worker: give a module's globals the caller's values, where those differ from `old`.

    What the module computes on import, such as its device, stays the worker's own.
    """
    changed = [key for key, value in theirs.constants.items() if not _same(old.get(key, ...), value)]
    for key in changed and set(changed) - _computed(theirs):
        value = deepcopy(theirs.constants[key])
        ours: Any = names.get(key)
        if type(value) in (list, dict, set) and type(ours) is type(value):
            ours.clear()  # in place, since other modules may have imported it by name
            (ours.extend if type(value) is list else ours.update)(value)
        else:
            names[key] = value


def changed_constants(module: OwnModule) -> dict[str, Any]:
    """The constants that a worker takes over, where they differ from what the source says."""
    written: dict[str, Any] = {}
    for statement in ast.parse(module.source).body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(statement.value)
                written |= {node.id: value for node in ast.walk(statement) if isinstance(node, ast.Name)}
    names = sorted(module.constants.keys() - _computed(module))
    return {
        name: module.constants[name]
        for name in names
        if not _same(written.get(name, ...), module.constants[name])
    }


def _same(ours: Any, theirs: Any) -> bool:
    return type(ours) is type(theirs) and _is_data(ours) and bool(ours == theirs)


def _computed(module: OwnModule) -> set[str]:
    """The globals that aren't simply written down once, and those that may record what a process has done."""
    tree = ast.parse(module.source)
    bound: Counter[str] = Counter()
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) or "__main__" in ast.dump(
            getattr(statement, "test", ast.Pass())
        ):
            continue
        literal = False
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            with suppress(ValueError, TypeError):
                literal = ast.literal_eval(statement.value) is not ...
        for node in ast.walk(statement):
            if isinstance(node, ast.alias):
                bound[node.asname or node.name] += 2
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound[node.id] += 1 if literal else 2
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                bound[getattr(node.value, "id", "")] += 2
    declared = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    # A flag such as `LOADED`, or a key beside a cached object, would be a lie in the worker.
    is_state = any(type(module.constants.get(name, True)) is bool for name in declared)
    return {name for name, count in bound.items() if count > 1} | (declared if is_state else set())
