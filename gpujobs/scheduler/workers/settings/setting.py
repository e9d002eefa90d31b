"""One row of the table of settings."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Literal, NamedTuple


class Setting(NamedTuple):
    default: Any
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    kind: Literal["result", "report", "mode"] = "result"
    """A "report" changes no result. A "mode" reaches jobs only: inference and training set their own."""
    getter: str = ""
    """The module's function that `read` calls, if that is all it does. A pool calls it directly."""


def attribute(path: str, default: Any, kind: Any = "result") -> Setting:
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent) if parent else lambda module: module
    return Setting(default, attrgetter(path), lambda module, value: setattr(owner(module), name, value), kind)


def functions(read: str, write: str, default: Any, kind: Any = "result") -> Setting:
    get, put = attrgetter(read), attrgetter(write)
    return Setting(
        default, lambda module: get(module)(), lambda module, value: put(module)(value), kind, read
    )
