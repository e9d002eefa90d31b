"""Which files a job opens and which folders it lists, for jobs whose results are kept.

Python's audit events tell, whoever put the path together. They don't tell of a C library's own reads.
"""

import os
import sys
from operator import getitem
from typing import Any, NamedTuple

from gpujobs.scheduler.inputs import OUTPUT
from gpujobs.scheduler.jobs.messages import arguments_of
from gpujobs.scheduler.own_modules import is_own

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.rename", "sqlite3.connect"})
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/run/", "/usr/lib", "/usr/share/")


class WithFiles(NamedTuple):
    value: Any
    paths: set[str]


class Watched:
    """Arrives in a worker as the function itself, and has that worker watch files from then on."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((watcher, self._function), 1)


class _Watcher:
    def __init__(self) -> None:
        self.is_on = False
        self._paths: set[str] = set()
        self._common: set[str] = set()
        self._is_first = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _start, ()

    def begin_job(self) -> None:
        if self._is_first:  # what `setup` and imports have read matters to every job
            self._common |= {path for path in self._paths if not path.startswith(OUTPUT)}
        self._paths.clear()

    def end_job(self, job: Any, value: Any) -> Any:
        paths = self._paths | self._common
        if self._is_first:  # it may have loaded something for later jobs, unless its arguments led there
            args = arguments_of(job)
            words = [os.path.basename(str(arg)) for arg in args if isinstance(arg, str | int | os.PathLike)]
            tails = {path: "/".join(path.split("/")[-2:]) for path in paths if not path.startswith(OUTPUT)}
            self._common |= {path for path in tails if not any(word in tails[path] for word in words)}
            self._is_first = False
        return WithFiles(value, paths) if paths else value

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not isinstance(
            path := args[event == "os.rename"], str | bytes | os.PathLike
        ):
            return
        flags = args[2] if event == "open" else os.O_WRONLY * (event == "os.rename")
        caller = sys._getframe().f_back
        if flags & os.O_APPEND or (caller and "importlib" in caller.f_code.co_filename):
            return
        try:
            whole, here = os.path.abspath(os.fsdecode(path)), os.path.join(os.getcwd(), "")
        except (OSError, TypeError):  # the job's own call reports that
            return
        if is_own(whole + "/") and not whole.startswith(_SYSTEM) and not whole.endswith((".py", ".pyc")):
            self._paths.add(
                OUTPUT * bool(flags & os.O_WRONLY or flags & os.O_CREAT) + whole.removeprefix(here)
            )


watcher = _Watcher()


def _start() -> None:
    if not watcher.is_on:
        watcher.is_on = True
        sys.addaudithook(watcher._hear)
