"""What the script has set up in its process, and how a worker follows it.

A worker makes only the changes from one state to the next, so what its `setup` has set stays until the script
changes that same thing.
"""

import importlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gpujobs.devices import PLACEMENT_VARIABLES
from gpujobs.scheduler.import_hook import Execute, ImportHook
from gpujobs.scheduler.module_changes import ChangeReader, Changes, ChangeWriter
from gpujobs.scheduler.module_constants import set_constants
from gpujobs.scheduler.own_modules import OwnModule, loaded_modules
from gpujobs.scheduler.workers.log_records import (
    Loggers,
    LoggerWatcher,
    loggers_kept,
    read_loggers,
    write_loggers,
)
from gpujobs.scheduler.workers.settings import (
    SETTINGS,
    SettingsWatcher,
    Values,
    read_settings,
    write_settings,
)

_QUIET = sys.stdlib_module_names | {"gpujobs"}
"""Importing these changes no setting."""


class ScriptState(NamedTuple):
    settings: Values
    loggers: Loggers
    imported: frozenset[str]
    own: dict[str, OwnModule]
    changes: Changes
    directory: str = ""
    path: tuple[str, ...] = ()
    variables: tuple[tuple[str, str | None], ...] = ()
    """These three hold only what has changed since the pool started."""

    def with_code_of(self, other: "ScriptState") -> "ScriptState":
        new = {name: its for name, its in other.own.items() if self.own.get(name, its).source != its.source}
        return self._replace(own=other.own | self.own | new)


def script_state(modes: bool = False) -> ScriptState:
    modules = loaded_modules()
    return ScriptState(read_settings(modes), read_loggers(), *modules, ChangeReader().changes(*modules))


class ScriptWatcher:
    """A pool's view of its caller. `now` gives the same object for as long as nothing changes."""

    def __init__(self) -> None:
        self._last = ScriptState({}, {}, frozenset(), {}, {})
        self._first = os.getcwd(), sys.path[:]
        self._variables = dict(vars(os.environ)["_data"])  # undecoded, which compares a hundred times faster
        self._loggers, self._changes = LoggerWatcher(), ChangeReader()
        self._lock = threading.Lock()

    def now(self) -> ScriptState:
        with self._lock:
            directory, variables = self._last.directory, self._last.variables
            try:  # noqa: SIM105, since this runs at every `submit`
                directory = here if (here := os.getcwd()) != self._first[0] or directory else ""
            except FileNotFoundError:
                pass
            first = self._first[1]
            path = () if sys.path == first else tuple(each for each in sys.path if each not in first)
            if (current := vars(os.environ)["_data"]) != self._variables:
                changed = {os.fsdecode(name) for name, _ in current.items() ^ self._variables.items()}
                names = sorted(changed.union(dict(variables)).difference(PLACEMENT_VARIABLES))
                variables, self._variables = tuple((name, os.getenv(name)) for name in names), dict(current)
            imported, own = loaded_modules()
            if imported is not self._last.imported:
                self._settings = SettingsWatcher()
            changes = self._changes.changes(imported, own)
            state = (
                self._settings.now(),
                self._loggers.now(),
                imported,
                own,
                changes,
                directory,
                path,
                variables,
            )
            if state != self._last:
                self._last = ScriptState(*state)
            return self._last


class _Follower:
    """A worker's side. As an import hook, it also sets up the modules that are imported only later."""

    def __init__(self) -> None:
        self._state = ScriptState({}, {}, frozenset(), {}, {})
        self._hook, self._changes = ImportHook(self._around), ChangeWriter()
        self._importing = False
        self._kept: Values = {}
        """The settings that the running import is to leave behind."""
        self._started = 0.0
        self._first_directory = ""
        self._first_variables: dict[str, str] = {}

    def follow(self, new: ScriptState) -> None:
        if not self._started:
            self._hook.install()
            self._started, self._first_directory, self._first_variables = (
                time.time(),
                os.getcwd(),
                dict(os.environ),
            )
        old, self._state = self._state, new
        self._move(old, new)
        write_settings(old.settings, new.settings)
        write_loggers(old.loggers, new.loggers)
        for name, module in new.own.items():
            if name in sys.modules and module != old.own.get(name):
                names = vars(sys.modules[name])
                set_constants(names, *module, old.own[name].constants if name in old.own else names)
        self._changes.expect(old.changes, new.changes)
        self._changes.write()

    def _move(self, old: ScriptState, new: ScriptState) -> None:
        if new.directory != old.directory:
            with suppress(FileNotFoundError):  # a cluster's worker may not see it
                os.chdir(new.directory or self._first_directory)
        sys.path[:0] = [each for each in new.path if each not in sys.path]
        if new.imported != old.imported:
            importlib.invalidate_caches()  # a module's file may be new
        dropped = {name: self._first_variables.get(name) for name, _ in old.variables}
        for name, value in (dropped | dict(new.variables)).items() - set(old.variables):
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def has_other_code(self, new: ScriptState) -> bool:
        """Whether this process has imported another version of a module than the script has."""
        for name in new.own.keys() & sys.modules.keys():
            if old := self._state.own.get(name):
                if old.source != new.own[name].source:
                    return True
            else:  # a job imported it before the script did
                with suppress(OSError):
                    if os.stat(sys.modules[name].__file__ or "").st_mtime > self._started:
                        return True
        return False

    def _around(self, name: str) -> Callable[[Execute, ModuleType], None] | None:
        if name in self._state.imported and not self._importing and name.partition(".")[0] not in _QUIET:
            return partial(self._import_again, name)
        return partial(self._import, name) if name in SETTINGS or name in self._state.own else None

    def _import(self, name: str, execute: Execute, module: ModuleType) -> None:
        own, path = self._state.own.get(name), getattr(module, "__file__", "")
        if own and Path(path).read_bytes() != own.source:
            exec(compile(own.source, path, "exec", dont_inherit=True), vars(module))
        else:
            execute(module)
        if own:
            set_constants(vars(module), *own, vars(module))
            self._changes.write(name)
        if name in SETTINGS:
            write_settings({}, {key: value for key, value in self._state.settings.items() if key[0] == name})
            # With what it has read from variables, which `setup` may have set.
            self._kept |= {key: value for key, value in read_settings().items() if key[0] == name}

    def _import_again(self, name: str, execute: Execute, module: ModuleType) -> None:
        """The script has made this import, heard its warnings, and perhaps overridden what it sets."""
        self._kept = {key: value for key, value in read_settings().items() if key[0] != name}
        self._importing, mask = True, os.getenv("CUDA_VISIBLE_DEVICES")
        try:
            with warnings.catch_warnings(action="ignore"), loggers_kept(self._state.loggers):
                self._import(name, execute, module)
        finally:
            self._importing = False
        if mask is not None:  # a module that picks a GPU would put every worker on that one
            os.environ["CUDA_VISIBLE_DEVICES"] = mask
        filters = ("warnings", "filters")  # which the block has put back
        now = {key: value for key, value in read_settings().items() if key[0] in self._state.imported}
        write_settings(now, self._kept | {filters: now.get(filters)})
        self._changes.write()  # only now, as a library's own modules took its functions before any patch


_follower = _Follower()
follow, has_other_code = _follower.follow, _follower.has_other_code
