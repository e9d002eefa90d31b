"""The globals that `setup` assigns or edits, for the functions of the same script or notebook.

Each of those arrives with its own copy of the globals, since a worker doesn't import the script.
"""

import sys
from functools import partial
from types import FunctionType
from typing import Any

from gpujobs.scheduler.jobs.lost_edits import mark


class SetupGlobals:
    """Made before `setup` runs."""

    def __init__(self, setup: Any) -> None:
        self._names = _copied_globals(setup)
        self._before = {name: (value, _mark(value)) for name, value in self._names.items()}
        self._changed: dict[str, Any] = {}

    def setup_has_run(self) -> None:
        for name, value in self._names.items():
            old, old_mark = self._before.get(name, (self, None))
            if not name.startswith("__") and (old is not value or old_mark != _mark(value)):
                self._changed[name] = value
        self._before.clear()

    def give_to(self, function: Any) -> None:
        if self._changed and (names := _copied_globals(function)).get("__name__") == self._names["__name__"]:
            names.update(self._changed)


def _copied_globals(function: Any) -> dict[str, Any]:
    if isinstance(function, partial):  # a seeded `setup` is an argument
        return next(filter(None, map(_copied_globals, (function.func, *function.args[:1]))), {})
    names = function.__globals__ if type(function) is FunctionType else {}
    return {} if names is getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None) else names


def _mark(value: Any) -> object:
    is_object = type(value).__dictoffset__ and not isinstance(value, type | FunctionType | type(sys))
    return mark(value), is_object and mark(vars(value))
