"""What a kept result depends on besides its function and arguments: imported code, variables and files."""

import ast
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gpujobs.scheduler.inputs import (
    OUTPUT,
    digest,
    is_lasting,
    module_files,
    package_version,
    packages_imported,
    stamp,
    variables_named,
    with_imports,
)
from gpujobs.scheduler.module_changes import changed_values
from gpujobs.scheduler.module_constants import changed_constants
from gpujobs.scheduler.own_modules import is_own, loaded_modules

Stamps = dict[str, str]
_LOOKING_SHARE = 0.02


def imported_code(modules: Iterable[str], skipped: set[str]) -> tuple[list[Any], set[str]]:
    """The user's own modules that these lead to, without comments, and the texts that those hold."""
    folders = [os.path.abspath(each) for each in sys.path]
    loaded = {sys.modules[name].__file__: each for name, each in loaded_modules()[1].items()}
    paths = [path for name in sorted(set(modules) - skipped) for path in module_files(name, folders)]
    code, texts = [], set()
    for path in with_imports(paths, folders):
        with suppress(OSError, SyntaxError, ValueError):
            source = loaded[path].source if path in loaded else Path(path).read_bytes()
            tree = ast.parse(source)
            changed = changed_constants(tree, loaded[path].constants) if path in loaded else {}
            code.append((digest(ast.dump(tree).encode()), changed))
            constants = [*changed.values(), *(n.value for n in ast.walk(tree) if isinstance(n, ast.Constant))]
            texts |= {str(each) for each in constants if isinstance(each, str | Path)} | variables_named(
                os.fsdecode(source)
            )
    return code, texts


def surroundings(modules: set[str]) -> dict[str, Any]:
    """The installed packages that these modules are or import, and what the script has changed in any."""
    folders = [os.path.abspath(each) for each in sys.path]
    files = with_imports((path for name in modules for path in module_files(name, folders)), folders)
    packages = {name.partition(".")[0] for name in modules} | packages_imported(files)
    found: dict[str, Any] = {name: its for name in sorted(packages - {""}) if (its := package_version(name))}
    imported, own = loaded_modules()
    for place, value in changed_values(imported, own).items():
        code = getattr(value, "__code__", None)
        is_patch = isinstance(value, partial) or (code and is_own(code.co_filename))
        if place.module in own:
            if sys.modules[place.module].__file__ in files:
                found[str(place)] = value
        elif place.module.partition(".")[0] in packages and (is_patch or not callable(value)):
            found[str(place)] = value
    return found


def variables_among(texts: set[str]) -> list[tuple[str, str]]:
    return sorted(
        (name, os.environ[name])
        for name in texts
        if name.isidentifier() and name in os.environ and is_lasting(name)
    )


class NamedFiles:
    """Tells jobs' inputs from their outputs, which are the files and folders that change while they run."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = os.path.join(os.path.abspath(run_dir), "")
        self._first: dict[str, str | None] = {}
        self._next_look: dict[str, float] = {}
        self._began = time.time()
        self.outputs: set[str] = set()

    def stamps(self, texts: Iterable[str]) -> Stamps:
        """Those that are paths or patterns, each as it was when this run first looked."""
        return {text: state for text in texts if (state := self._first_stamp(text))}

    def used(self, paths: set[str]) -> Stamps:
        """Of what a job has just opened: its outputs, and what was there before this run."""
        for path in paths:
            if path.startswith(OUTPUT):
                self._first.pop(path, None)
            elif path not in self._first:
                with suppress(OSError):
                    if self._began <= os.stat(path).st_mtime <= time.time():
                        self._first[path] = None
        return self.stamps(paths)

    def changed(self, stamps: Stamps) -> str | None:
        """An input of an earlier run that is now different."""
        return next((path for path in stamps if self._first_stamp(path) != stamps[path]), None)

    def _first_stamp(self, text: str) -> str | None:
        if text not in self._first:
            state = stamp(text)
            holds_run = state and self._run_dir.startswith(os.path.join(os.path.abspath(text), ""))
            self._first[text] = None if holds_run else state
        return self._first[text]

    def new_outputs(self, paths: Iterable[str], last_look: bool = False) -> list[str]:
        """A large folder that every job names is looked at only now and then."""
        found = []
        for path in paths:
            if path not in self.outputs and (last_look or time.monotonic() >= self._next_look.get(path, 0)):
                began = time.monotonic()
                if stamp(path) != self._first[path]:
                    self.outputs.add(path)
                    found.append(path)
                self._next_look[path] = began + (time.monotonic() - began) / _LOOKING_SHARE
        return found
