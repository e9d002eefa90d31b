"""What has changed in a model or a loss: whether anything has, and which plain values, by their paths.

A path leads through attributes, items, closures, and the globals and classes of the user's own code.
"""

import copy
import math
import pickle
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.scheduler.bytecode import names_in
from gpujobs.scheduler.own_modules import is_own

Path = tuple[Any, ...]
MOST_ITEMS, MOST_OBJECTS = 4096, 200_000
"""The longest list or array that counts as a value, and the most objects that a survey visits."""
_GLOBAL, _CLASS = "global ", "__class__"
_ATOMS = (type(None), bool, int, float, str, np.integer, np.floating, np.bool_)


class _Digester(cloudpickle.Pickler):
    def __init__(self, learner: Learner) -> None:
        super().__init__(self, protocol=5)
        self._learner, self._layer, self.digest = learner, learner.LAYER, 0

    def write(self, data: Any) -> None:
        self.digest = zlib.crc32(pickle.PickleBuffer(data).raw(), self.digest)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) and self._learner.is_array(value):
            return tuple, (), self._learner.describe(value)
        if isinstance(value, self._layer):  # some refuse to be pickled
            return tuple, (), (type(value), vars(value))
        return super().reducer_override(value)


def digest(value: Any, learner: Learner) -> object:
    """Within one process, it changes with anything that a worker would get of the value."""
    with suppress(pickle.PickleError, TypeError, RuntimeError):
        (digester := _Digester(learner)).dump(value)
        return digester.digest
    return object()


class Found(NamedTuple):
    item: Any
    plain: bool
    value: Any
    """If it is `plain`: a copy that a checkpoint can hold."""


def reach(
    roots: Mapping[str, Any], learner: Learner, closed: tuple[Any, ...] = (), depth: int = 100
) -> dict[Path, Any]:
    """All that can be reached from the roots, without looking into the optimizer or what is `closed`."""
    found: dict[Path, Any] = {}
    seen = set(map(id, (*learner.settings_holders(), *closed)))
    waiting: deque[tuple[Path, Any]] = deque(((name,), root) for name, root in roots.items())
    while waiting and len(found) < MOST_OBJECTS:
        path, item = waiting.popleft()
        found[path] = item
        if len(path) < depth and id(item) not in seen and not _is_plain(item):
            seen.add(id(item))
            waiting.extend(((*path, label), _get(*place)) for label, place in _places(item, learner).items())
    return found


def survey(roots: Mapping[str, Any], learner: Learner) -> dict[Path, Found]:
    return {path: _found(item, learner) for path, item in reach(roots, learner).items()}


def compare(before: dict[Path, Found], after: dict[Path, Found]) -> tuple[dict[Path, Any], list[Path]]:
    """The new plain values, and the paths at which something else has come, gone or been replaced."""
    values, others = {}, [path for path in before if path not in after and path[:-1] in after]
    for path, new in after.items():
        old = before.get(path)
        if old is None and path[:-1] not in before:
            continue
        if new.plain and not (old and old.plain and _equal(old.value, new.value)):
            values[path] = new.value
        elif not new.plain and not (old and old.item is new.item):
            others.append(path)
    return values, others


def changed_numbers(before: dict[Path, Found], after: dict[Path, Found]) -> dict[Path, Any]:
    """Such as a model's count of its steps. None stands for one that may describe a cache beside it."""
    values, others = compare(before, after)
    for path, value in values.items():
        old = before[path].value if path in before else None
        if isinstance(value, np.ndarray) and getattr(old, "shape", None) != value.shape:
            others.append(path)
    owners = {path[:-cut] for path in others for cut in (1, 2)}
    return {path: None if path[:-1] in owners else v for path, v in values.items() if isinstance(v, Real)}


def outside_pickles(values: dict[Path, Any]) -> dict[Path, Any]:
    """Those in modules and classes, which a worker may import afresh."""
    return {
        path: value
        for path, value in values.items()
        if any(str(label).startswith((_GLOBAL, _CLASS)) for label in path)
        and not isinstance(value, np.ndarray)
    }


def restore(values: Mapping[Path, Any], roots: Mapping[str, Any], learner: Learner) -> list[Path]:
    """Put the values at their paths. Returns the paths that lead nowhere."""
    missed = []
    for path, value in values.items():
        try:
            _set(*_place(path, roots, learner), copy.deepcopy(value), learner)
        except (LookupError, TypeError, AttributeError, ValueError):
            missed.append(path)
    return missed


def read(path: Path, roots: Mapping[str, Any], learner: Learner) -> Any:
    return _get(*_place(path, roots, learner))


def _place(path: Path, roots: Mapping[str, Any], learner: Learner) -> tuple[Any, Any]:
    owner = roots[path[0]]
    for label in path[1:-1]:
        owner = _get(*_places(owner, learner)[label])
    return _places(owner, learner).get(path[-1]) or (owner if type(owner) is dict else vars(owner), path[-1])


def is_parameter(item: Any) -> bool:
    return type(item).__name__.endswith("Parameter")


def spelt(path: Path) -> str:
    labels = [str(label).removeprefix(_GLOBAL) for label in path]
    return ".".join(label for label in labels if label not in ("_modules", "_parameters", "_buffers", _CLASS))


def _is_plain(item: Any, depth: int = 3) -> bool:
    if type(item) in (list, tuple):
        return depth > 0 and len(item) <= MOST_ITEMS and all(_is_plain(part, depth - 1) for part in item)
    return isinstance(item, _ATOMS) and (type(item) in _ATOMS or isinstance(item, np.generic))


def _found(item: Any, learner: Learner) -> Found:
    if _is_plain(item):
        return Found(item, True, copy.deepcopy(item) if isinstance(item, list | tuple) else item)
    is_array = isinstance(item, np.ndarray) or learner.is_array(item)
    with suppress(TypeError, RuntimeError):  # one without values, or of a type that NumPy lacks
        small = is_array and not is_parameter(item) and math.prod(item.shape) <= MOST_ITEMS
        if small and (array := np.array(learner.to_host(item))).dtype.kind in "biufc":
            return Found(item, True, array)
    return Found(item, False, None)


def _equal(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) or isinstance(new, np.ndarray):
        return type(old) is type(new) and (old.shape, old.tobytes()) == (new.shape, new.tobytes())
    return old is new or repr(old) == repr(new)


class _Attributes(NamedTuple):
    """Marks an object whose places are attributes, and not items."""

    of: Any


def _get(holder: Any, key: Any) -> Any:
    with suppress(ValueError):  # a closure's variable that isn't assigned yet
        return getattr(holder.of, key) if isinstance(holder, _Attributes) else holder[key]
    return None


def _set(holder: Any, key: Any, value: Any, learner: Learner) -> None:
    old: Any = holder.get(key) if isinstance(holder, dict) else _get(holder, key)
    if isinstance(old, np.ndarray) and old.shape == np.shape(value):
        old[...] = value
    elif isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(value, np.ndarray) and learner.is_array(old) and old.shape == value.shape:
        learner.put([old], 0, value)
    else:
        if isinstance(value, np.ndarray) and not isinstance(old, np.ndarray):
            value = learner.from_host(value)
        (partial(setattr, holder.of) if isinstance(holder, _Attributes) else holder.__setitem__)(key, value)


def _places(item: Any, learner: Learner) -> dict[Any, tuple[Any, Any]]:
    """Where an object's parts lie, by their labels in a path."""
    if isinstance(item, OrderedDict) and all(type(key) is int for key in item):
        return {index: (item, key) for index, key in enumerate(item)}  # hooks, whose keys differ by run
    if isinstance(item, dict):
        return {key: (item, key) for key in list(item) if type(key) in (str, int)}
    if isinstance(item, list | tuple):
        return {index: (item, index) for index in range(len(item) if len(item) <= MOST_ITEMS else 0)}
    if isinstance(item, FunctionType):
        return dict(_variables(item))
    if isinstance(item, type):
        names = [name for name in vars(item) if name == "__call__" or not name.startswith(("__", "_abc"))]
        bases = {f"{_CLASS}{index}": (item.__bases__, index) for index in range(len(item.__bases__))}
        return (
            {name: (_Attributes(item), name) for name in names if _is_stable(item, name)} | bases
            if _is_users(item.__module__)
            else {}
        )
    if isinstance(item, partial | MethodType) or learner.is_array(item):
        parts = ("func", "args", "keywords") if isinstance(item, partial) else ("__self__", "__func__")
        return {
            name: (_Attributes(item), name)
            for name in (learner.switches(item) if learner.is_array(item) else parts)
        }
    if is_opaque(item):
        return {}
    held = vars(item)
    return {name: (held, name) for name in list(held)} | {_CLASS: (_Attributes(item), _CLASS)}


def is_opaque(item: Any) -> bool:
    """Whether it has no attributes that are part of a model's state."""
    held = getattr(item, "__dict__", None)
    return isinstance(item, ModuleType) or type(held) is not dict or type(item).__module__ == "logging"


def _is_stable(kind: type, name: str) -> bool:
    """Unlike a class method, which is a new object each time."""
    return getattr(kind, name, None) is vars(kind)[name]


def _variables(function: FunctionType) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, (_Attributes(cell), "cell_contents")
    yield from ((name, (vars(function), name)) for name in vars(function))
    names = names_in(function.__code__) if _is_users(function.__module__) else []
    for name in (name for name in names if name in function.__globals__):
        yield _GLOBAL + name, (function.__globals__, name)
        if isinstance(module := function.__globals__[name], ModuleType) and _is_users(module.__name__):
            yield from (
                (f"{_GLOBAL}{name}.{part}", (vars(module), part)) for part in names if part in vars(module)
            )


@cache
def _is_users(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return bool(file and is_own(file))
