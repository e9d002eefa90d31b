"""The table of process-wide settings that workers take over from the script.

Only those that differ from their defaults travel, as plain values, so that none makes a worker import a
library. To add one, add a row.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter, call
from typing import Any

from gpujobs.scheduler.workers.settings.libraries import LIBRARIES
from gpujobs.scheduler.workers.settings.python import PYTHON
from gpujobs.scheduler.workers.settings.pytorch import TORCH

SETTINGS = PYTHON | {"torch": TORCH} | LIBRARIES
Values = dict[tuple[str, str], Any]
"""By module and name."""


def read_settings(modes: bool = True) -> Values:
    """This thread's settings, where they are not the defaults."""
    rows = _rows(modes)
    return {key: value for key, _, value in rows if value != SETTINGS[key[0]][key[1]].default}


def _rows(modes: bool) -> Iterator[tuple[tuple[str, str], Callable[[], Any], Any]]:
    """For each setting of a loaded library: its key, a function that reads it, and its value."""
    for library, rows in SETTINGS.items():
        for name, row in rows.items() if (module := sys.modules.get(library)) else ():
            with suppress(Exception):  # this version of the library lacks it
                if modes or row.kind != "mode":
                    read = attrgetter(row.getter)(module) if row.getter else partial(row.read, module)
                    yield (library, name), read, read()


class SettingsWatcher:
    """`read_settings` for the libraries that are loaded now, made quick for when nothing has changed."""

    def __init__(self) -> None:
        self._readers = [read for _, read, _ in _rows(True)]
        self._raw: list[Any] = []
        self._values: Values = {}

    def now(self) -> Values:
        if (raw := list(map(call, self._readers))) != self._raw:
            self._raw, self._values = raw, read_settings()
        return self._values


def write_settings(old: Values, new: Values) -> None:
    """Make the changes from `old` to `new` in the libraries that are loaded. The rest stays as it is."""
    for key in old | new:
        library, name = key
        setting = SETTINGS[library][name]
        value = new.get(key, setting.default)
        if value != old.get(key, setting.default) and (module := sys.modules.get(library)):
            setting.write(module, value)


def result_settings() -> Values:
    """Those that can change what a job returns."""
    return {key: value for key, value in read_settings().items() if SETTINGS[key[0]][key[1]].kind != "report"}
