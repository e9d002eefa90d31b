"""Digests of functions and their arguments that are the same in every process, as pickles are not.

A function counts by its bytecode, defaults, closure and attributes, and by the globals that it uses, followed
through the functions and classes of its own module and of `__main__`. Comments and line numbers don't count.
Other modules count by name only. They and the texts that were met are noted, for a caller that looks further.
"""

import copyreg
import hashlib
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from gpujobs.scheduler.bytecode import steps_in
from gpujobs.scheduler.large_arguments import is_large
from gpujobs.scheduler.tensors import reduce_tensor

SIZE = 16
_ATOMS = (type(None), bool, float, complex, str, type(...))
_CLASS_NOISE = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__doc__", "_abc_impl"}


class Fingerprinter:
    """Digests for one function's jobs. If `fixed`, large arrays don't change meanwhile, and are read once."""

    def __init__(self, functions: Iterable[Any], fixed: bool) -> None:
        self.homes = {"__main__", *(module for function in functions for module in _homes(function))}
        self._fixed = fixed
        self.modules: set[str] = set()
        self.texts: set[str] = set()
        self._names: dict[int, Any] = {}
        self._large: dict[Any, tuple[bytes, Any]] = {}
        self._seen: dict[int, tuple[bytes, Any]] = {}

    def __call__(self, value: Any) -> bytes:
        self.modules, self.texts = set(), set()
        try:
            return self._digest(value)
        finally:
            self._names.clear()
            self._seen.clear()

    def _digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int or kind in _ATOMS:
            return _hash((hex(value) if kind is int else repr(value)).encode())
        if id(value) not in self._seen:
            self._seen[id(value)] = (b"cycle", value)  # held, so that no other object gets its id
            self._seen[id(value)] = (_hash(kind.__name__.encode(), *self._contents(value)), value)
        return self._seen[id(value)][0]

    def _contents(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in (bytes, bytearray):
            return [value]
        if kind in (set, frozenset):
            return sorted(map(self._digest, value))
        if kind.__module__ == "numpy" and kind.__name__ in ("ndarray", "memmap"):
            return [self._array(value)]
        return map(self._digest, self._parts(value))

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) in (tuple, list):
            if id(value) not in self._names:
                self.texts.update(part for part in value if type(part) is str)
            return list(value)
        if type(value) is dict:
            self.texts.update(part for part in value.values() if type(part) is str)
            return [part for item in value.items() for part in item]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, CodeType):
            counts = (value.co_argcount, value.co_kwonlyargcount, value.co_flags)
            names = value.co_names, value.co_varnames
            self._names.update((id(each), each) for each in names)
            return [value.co_code, value.co_exceptiontable, value.co_consts, *names, counts]
        if isinstance(value, PurePath):
            self.texts.add(os.fspath(value))
            reduction = _reduced(value)
            self._names[id(reduction[1])] = reduction[1]  # its parts name other places
            return reduction
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget, value.fset]
        return _reduced(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        yield from (function.__module__, function.__qualname__, function.__code__)
        yield from (function.__defaults__, function.__kwdefaults__, getattr(function, "__wrapped__", None))
        if self._is_ours(function) or "<locals>" in function.__qualname__:
            yield [_content(cell) for cell in function.__closure__ or ()]
        if self._is_ours(function):
            self.modules |= _imported_names(function.__code__)
            names = sorted(_global_names(function.__code__) & function.__globals__.keys())
            yield {name: function.__globals__[name] for name in names}
            yield from (item for item in vars(function).items() if item[0] != "__wrapped__")

    def _class(self, kind: type) -> Iterator[Any]:
        yield from (kind.__module__, kind.__qualname__)
        if self._is_ours(kind):
            yield kind.__bases__
            yield {name: value for name, value in vars(kind).items() if name not in _CLASS_NOISE}

    def _is_ours(self, definition: Any) -> bool:
        self.modules.add(str(definition.__module__))
        return definition.__module__ in self.homes or definition.__module__ not in sys.modules

    def _array(self, array: Any) -> bytes:
        if array.dtype.hasobject:
            return self._digest((array.shape, array.tolist()))
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if key in self._large and self._large[key][1]() is not None:
            return self._large[key][0]
        flat = sys.modules["numpy"].ascontiguousarray(array).reshape(-1)
        layout = repr((array.shape, array.dtype.descr)).encode()
        digest = _hash(layout, flat.view("u1") if flat.nbytes else b"")
        if self._fixed and is_large(array):
            self._large[key] = (digest, weakref.ref(array))
        return digest


def _hash(*parts: Any) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()[:SIZE]


def _homes(function: Any) -> Iterator[str]:
    """The modules that define a callable and whatever it wraps."""
    while function is not None:
        if not isinstance(function, partial):
            yield getattr(function, "__module__", "")
        function = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", None)


def _content(cell: CellType) -> Any:
    with suppress(ValueError):  # not assigned yet
        return cell.cell_contents
    return None


def _global_names(code: CodeType) -> set[str]:
    return {step.argval for step in steps_in(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _imported_names(code: CodeType) -> set[str]:
    names, module = set(), ""
    for step in steps_in(code):
        if step.opname == "IMPORT_NAME":
            names.add(module := step.argval)
        elif step.opname == "IMPORT_FROM":
            names.add(f"{module}.{step.argval}")
    return names


def _reduced(value: Any) -> list[Any]:
    """An object's parts as pickle sees them. One that can't travel, such as a lock, has only its type."""
    reduction = reduce_tensor(value)
    try:
        if reduction is NotImplemented:
            reduction = _reduction(value)
    except Exception:
        return [type(value)]
    if isinstance(reduction, str):  # a global, such as a built-in or a cached function
        return [reduction, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduction]


def _reduction(value: Any) -> Any:
    with suppress(TypeError):
        reducer = copyreg.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(4)
    # cloudpickle also sends a dict's views, read-only mappings and memory views. It is asked second because
    # it gives a type variable a new number in each process.
    return cloudpickle.Pickler.dispatch_table[type(value)](value)
