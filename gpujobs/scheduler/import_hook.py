"""Acting when a module is imported, for what a worker can't do to a library before it needs that library."""

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Execute = Callable[[ModuleType], None]


class ImportHook:
    """While installed, `around(name)` may give a function of `execute` and the module, to run its code."""

    def __init__(self, around: Callable[[str], Callable[[Execute, ModuleType], None] | None]) -> None:
        self._around = around
        self._finding: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if target or name in self._finding or not (wrapper := self._around(name)):
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # a loader of this module alone

            def execute(inner: Execute, module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                wrapper(inner, module)

            loader.exec_module = partial(execute, loader.exec_module)
        return spec
