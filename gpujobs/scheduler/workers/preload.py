"""What a forkserver imports before it forks, so that no worker has to.

There is one server for each set of frameworks that the workers' code refers to. Our own modules and NumPy
need no server of their own: a running one imports them when a worker first asks for them.
"""

import gc
import os
import re
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from gpujobs.devices import Placement

FRAMEWORKS = {"torch": "TORCH|PYTORCH", "chainer": "CHAINER"}
"""The packages that take seconds to import, and how the names of the variables that they then read begin."""
_FOR_TRAINING = {"torch": ("torch._dynamo",)}  # an optimizer's first step imports the compiler
_CPU_ONLY = ("torch._dynamo", "chainer")
"""Importing these may start CUDA, after which no fork of the server could use a GPU."""
_MOST_OBJECTS, _MOST_PARTS = 1000, 100
_NOT_SEARCHED = sys.stdlib_module_names - {"builtins", "collections", "functools", "types"}
"""Their objects lead to the whole process, as a logger does."""


@dataclass(frozen=True)
class Preload:
    """The modules that some workers want imported. `frameworks` and `on_gpu` choose the server."""

    modules: tuple[str, ...] = ()
    frameworks: tuple[str, ...] = ()
    on_gpu: bool = False


def preload_for(placements: Sequence[Placement], modules: Iterable[str]) -> Preload:
    """`modules` are frameworks, or modules of ours that import none."""
    on_gpu = any(placement.device.is_gpu for placement in placements)
    arrays = ("numpy", "threadpoolctl") if "numpy" in sys.modules else ()
    safe = tuple(name for name in (*arrays, *modules) if not (on_gpu and name in _CPU_ONLY))
    frameworks = tuple(name for name in FRAMEWORKS if name in safe)
    return Preload(safe, frameworks, on_gpu and bool(frameworks))


def skip_slow_finalizers() -> None:
    """In the server. At a worker's exit, PyTorch would take 0.1 s to unregister its operators one by one."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (call := finalizer.peek()) and getattr(call[1], "__module__", None) == "torch.library":
            finalizer.atexit = False


def frameworks_in(*values: Any, training: bool = False) -> list[str]:
    """The frameworks that objects are made of, or that their functions refer to. A miss costs only time."""
    loaded = [name for name in FRAMEWORKS if name in sys.modules and not _names_variable(values, name)]
    objects, seen, packages = list(values), set(), set()
    for value in islice(objects, _MOST_OBJECTS if loaded else 0):  # breadth first: the list grows meanwhile
        packages.add(package := _package_of(value))
        if package not in _NOT_SEARCHED and id(value) not in seen:
            seen.add(id(value))
            objects += _parts_of(value)[:_MOST_PARTS]
    found = [name for name in loaded if name in packages]
    return found + [module for name in found if training for module in _FOR_TRAINING.get(name, ())]


def _names_variable(values: Iterable[Any], framework: str) -> bool:
    """A function such as `setup` may set one of the framework's variables, which only a later import sees."""
    constants = (each for f in values if type(f) is FunctionType for each in f.__code__.co_consts)
    return any(type(each) is str and re.match(FRAMEWORKS[framework], each) for each in constants)


def _package_of(value: Any) -> str:
    kind = type(value)  # and not `isinstance`, which a proxy object would answer with code of its own
    if issubclass(kind, ModuleType):
        return str(getattr(value, "__name__", "")).partition(".")[0]
    definition = value if issubclass(kind, type | FunctionType) else kind
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        used = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return [*used, *gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())]
    if issubclass(kind, type):
        return [*value.__bases__, *(each for each in vars(value).values() if type(each) is FunctionType)]
    return [] if issubclass(kind, ModuleType) else gc.get_referents(value)


def frameworks_imported_by(module: str) -> list[str]:
    """The frameworks that a module, or a `.py` file, imports. It is only read, since only workers run it."""
    name = module if module.endswith(".py") else f"{module.replace('.', os.sep)}.py"
    for folder in (*sys.path, "."):
        with suppress(OSError):
            source = Path(folder, name).read_text(errors="replace")
            if "environ" in source:  # it may set a variable for the framework to read on import
                return []
            return [each for each in FRAMEWORKS if re.search(rf"^\s*(import|from) {each}\b", source, re.M)]
    return []
