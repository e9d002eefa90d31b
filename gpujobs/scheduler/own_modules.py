"""The user's own modules, as opposed to installed ones: their source, and the constants that the script set.

A worker imports them anew, and by then a file may have been edited.
"""

import os
import re
import sys
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from gpujobs.scheduler.definitions import allow_module_proxies
from gpujobs.scheduler.module_constants import is_data
from gpujobs.text import note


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
_scanning = ContextVar("scanning", default=False)


def is_own(path: str) -> bool:
    # The audit hook of `file_use` asks about the files that `_installed` itself opens.
    if "/site-packages/" in path or "/dist-packages/" in path or _scanning.get():
        return False
    return not path.startswith(_installed(*sys.path))


@cache
def _installed(*folders: str) -> tuple[str, ...]:
    """Python, gpujobs, and what `pip install --target` has put there, perhaps beside the user's own files."""
    places = {os.path.dirname(path) + os.sep for path in (os.__file__, os.path.dirname(__file__))}
    before = _scanning.set(True)
    try:
        for folder in (each for each in folders if "-packages" not in str(each)):
            with suppress(OSError):
                for record in Path(os.path.abspath(folder)).glob("*.dist-info/RECORD"):
                    tops = re.findall(r"(?m)^\w[^/,]*/?", record.read_text(errors="replace"))
                    places.update(os.path.join(record.parents[1], top) for top in tops)
    finally:
        _scanning.reset(before)
    return tuple(places)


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
        key: deepcopy(value) for key, value in list(names.items()) if key[:1] != "_" and is_data(value)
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
