"""What the script has assigned or edited in imported modules: patched functions, settings and objects.

A worker's own import would lose those. `written_names` says where to look, and the values travel as pickles.
"""

import inspect
import io
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from gpujobs.scheduler.module_constants import is_data
from gpujobs.scheduler.own_modules import OwnModule, is_own
from gpujobs.scheduler.pickling import JobPickler
from gpujobs.scheduler.written_names import written_by_calls, written_names
from gpujobs.text import note

MOST_BYTES = 64 << 20
SMALL = 64 << 10
"""A warm pool pickles a larger value again only when another object takes its place."""
_LEFT_ALONE = (
    *("sys.", "os.", "signal.", "threading.", "multiprocessing.", "multiprocess.", "gpujobs.", "__main__."),
    *(
        "logging.",
        "warnings.",
        "torch.backends.",
        "chainer.config.",
        "chainer.global_config.",
        "pandas.options.",
    ),
)
"""Those of the process itself, and those that travel as settings."""
_note_once = cache(note)


class Place(NamedTuple):
    module: str
    attributes: tuple[str, ...]
    in_place: bool

    def __str__(self) -> str:
        return ".".join([self.module, *self.attributes])

    def owner(self) -> Any:
        return reduce(getattr, self.attributes[:-1], sys.modules[self.module])

    def value(self) -> Any:
        owner = self.owner()
        return (inspect.getattr_static if isinstance(owner, type) else getattr)(owner, self.attributes[-1])


Changes = dict[Place, bytes]


_last: tuple[Any, list[tuple[str, str]]] = None, []


def changed_values(imported: frozenset[str], own: dict[str, OwnModule]) -> dict[Place, Any]:
    """The script's values, for what `loaded_modules` gives."""
    global _last
    cells = vars(sys.modules["__main__"]).get("_ih", ())  # a notebook's
    if _last[0] != (now := (imported, len(cells), [each.source for each in own.values()])):
        _last = now, sorted(_names(script_source() + "\n".join(cells).encode(errors="replace"), own))
    return {place: value for name, how in _last[1] for place, value in _found(name, how)}


class ChangeReader:
    def __init__(self) -> None:
        self._large: dict[Place, tuple[Any, bytes | None]] = {}

    def changes(self, imported: frozenset[str], own: dict[str, OwnModule]) -> Changes:
        values = changed_values(imported, own)
        return values and {place: data for place in values if (data := self._pickled(place, values))}

    def _pickled(self, place: Place, values: dict[Place, Any]) -> bytes | None:
        if place in self._large and self._large[place][0] is values[place]:
            return self._large[place][1]
        data = None
        try:
            _Pickler(file := _Bounded(), values).dump(values[place])
            data = file.getvalue()
        except Exception as error:
            _note_once(f"workers don't get the script's changes to {place} ({error}); make them in setup")
        if data is None or len(data) > SMALL:
            self._large[place] = values[place], data
        return data


@cache
def script_source() -> bytes:
    with suppress(AttributeError, OSError, TypeError):
        path = sys.modules["__main__"].__file__
        return Path(path).read_bytes() + b"\n" if path and is_own(path) else b""
    return "\n".join([*sys.orig_argv, ""]).encode(errors="replace")  # with the code of `python -c`


def _names(script: bytes, own: dict[str, OwnModule]) -> Iterator[tuple[str, str]]:
    """Each full name that may have been changed, and how."""
    modules = {
        name: written_names(module.source, getattr(sys.modules.get(name), "__package__", ""))
        for name, module in own.items()
    }
    texts = [written_names(script), *modules.values()]
    aliases = {
        f"{name}.{alias}": full for name, its in modules.items() for alias, full in its.imports.items()
    }
    assigned = {name for text in texts for name in text.assigned}
    # A module that has imported a name holds the old value or the new one, whichever was there.
    names = {(name, "assigned") for name in assigned | {a for a, full in aliases.items() if full in assigned}}
    names |= {(name, "edited") for text in texts for name in text.edited if name not in assigned}
    names |= {
        (f"{module}.{name}", "record")
        for module, its in modules.items()
        for name in its.own & vars(sys.modules.get(module, sys)).keys()
    }
    names.update(each for name in own for each in written_by_calls(script, name, own[name].source))
    for name, how in list(names):  # an object belongs to the module that made it, too
        parts = name.split(".")
        for count in range(2, len(parts) + (how != "assigned")):
            if full := aliases.get(".".join(parts[:count])):
                names.add((".".join([full, *parts[count:]]), how))
    packages = {name.partition(".")[0] for name in own}
    for name, how in names:
        top = name.partition(".")[0]
        wanted = top in packages or (top in sys.modules and how == "assigned" and not name.endswith("*"))
        if wanted and "." in name and name not in sys.modules and not name.startswith(_LEFT_ALONE):
            yield name, how


def _found(name: str, how: str) -> Iterator[tuple[Place, Any]]:
    module, *parts = name.split(".")
    with suppress(Exception):  # no such name, or not yet
        while len(parts) > 1 and _is_module(inner := getattr(sys.modules[module], parts[0])):
            module, parts = inner.__name__, parts[1:]
        place = Place(module, tuple(part for part in parts if part != "*"), how != "assigned")
        value = place.value() if place.attributes else sys.modules[module]
        if parts[-1] == "*" or (place.in_place and isinstance(value, type)):
            for key, each in list(vars(value).items()) if isinstance(value, type | ModuleType) else ():
                if key[0] != "_" and is_data(each):
                    yield Place(module, (*place.attributes, key), False), each
        elif _travels(place, value, how):
            yield place, value


def _travels(place: Place, value: Any, how: str) -> bool:
    if f"{place}.".startswith(_LEFT_ALONE):
        return False
    if place.in_place:
        return _can_be_refilled(value) and (how != "record" or _is_record(value))
    is_private = place.attributes[-1][0] == "_"  # in a library, that is its state rather than a setting
    return callable(value) or not is_private or is_own(getattr(sys.modules[place.module], "__file__", ""))


def _is_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value


def _can_be_refilled(value: Any) -> bool:
    if isinstance(value, ModuleType | FunctionType) or type(value).__module__.startswith(
        ("logging", "argparse")
    ):
        return type(value).__name__ == "Namespace"
    return isinstance(value, list | dict | set) or hasattr(value, "__dict__") or hasattr(value, "__setitem__")


def _is_record(value: Any, depth: int = 3) -> bool:
    """Whether an object holds only plain data, as a configuration does."""
    parts = vars(value).values() if hasattr(value, "__dict__") and depth and not callable(value) else None
    return parts is not None and all(is_data(part) or _is_record(part, depth - 1) for part in parts)


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES >> 20} MB")
        return super().write(data)


class _Pickler(JobPickler):
    """A patch often takes the name of the function that it replaces, and calls that function."""

    def __init__(self, file: io.BytesIO, values: dict[Place, Any]) -> None:
        super().__init__(file, None, None)
        self._patches = set(map(id, values.values()))

    def reducer_override(self, value: Any) -> Any:
        if callable(value) and isinstance(name := getattr(value, "__qualname__", None), str):
            name, named = f"{getattr(value, '__module__', '')}:{name}", None
            with suppress(Exception):
                named = pkgutil.resolve_name(name)
            if id(named) in self._patches and not name.startswith("__main__:"):
                home = getattr(value, "__globals__", {})
                is_wrapper = home and home["__name__"] != value.__module__ and hasattr(value, "__wrapped__")
                if is_wrapper and is_own(value.__code__.co_filename):
                    return self._dynamic_function_reduce(value)
                return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


class ChangeWriter:
    """A worker's side. A change waits until its module is imported."""

    def __init__(self) -> None:
        self._waiting: Changes = {}
        self._originals: dict[Place, Any] = {}

    def expect(self, old: Changes, new: Changes) -> None:
        self._waiting |= {place: data for place, data in new.items() if old.get(place) != data}
        for place in list(self._waiting):
            if place.module.partition(".")[0] in sys.stdlib_module_names:  # no hook sees built-in ones
                __import__(place.module)

    def write(self, module: str | None = None) -> None:
        """Those of one module, or of all that are imported."""
        for place in list(self._waiting):
            is_due = place.module == module if module else place.module in sys.modules
            if is_due and (data := self._waiting.pop(place, None)):
                try:
                    self._write(place, self._load(data))
                except Exception as error:
                    note(f"a worker can't take the script's changes to {place} ({error}); make them in setup")

    def _load(self, data: bytes) -> Any:
        """Names in the pickle mean the functions as they were imported."""
        patches = {place: place.value() for place in self._originals}
        try:
            _assign(self._originals)
            return pickle.loads(data)
        finally:
            _assign(patches)

    def _write(self, place: Place, value: Any) -> None:
        try:
            ours = place.value()
        except AttributeError:
            ours = None
        if ours is value:
            return
        if place.in_place and type(ours) is type(value):
            _refill(ours, value)
            return
        code = getattr(ours, "__code__", None)
        is_same_wrapper = code and code.co_freevars and code == getattr(value, "__code__", None)
        if is_same_wrapper and place not in self._originals:
            return  # an import has made this patch here too, and it mustn't wrap itself
        if callable(ours):
            self._originals.setdefault(place, ours)
        _assign({place: value})


def _assign(values: dict[Place, Any]) -> None:
    for place, value in values.items():
        setattr(place.owner(), place.attributes[-1], value)


def _refill(ours: Any, value: Any) -> None:
    """In place, since other modules may have imported the object by name."""
    for base in (list, dict, set):
        if isinstance(ours, base):  # past a subclass's methods, which may refuse changes
            kind: Any = type(ours) if type(ours).__module__ == "collections" else base
            kind.clear(ours)
            (kind.extend if base is list else kind.update)(ours, value)
    if hasattr(ours, "shape") and type(ours).__name__ in ("ndarray", "Tensor", "Parameter"):
        (ours.data if hasattr(ours, "grad") else ours)[...] = value
    elif hasattr(ours, "__dict__"):
        if vars(ours) is not ours:
            vars(ours).clear()
        vars(ours).update(vars(value))
