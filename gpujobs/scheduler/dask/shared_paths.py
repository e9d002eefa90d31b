"""Whether a worker finds at a path what the caller does. Every host has a /tmp, and each its own.

A file is the same if its size and time are, and Python code if its text is. A folder that doesn't look the
very same gets a file with a new name, which the worker must see: results in a copy of it would be lost.
"""

import asyncio
import os
import stat
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpujobs.log.files import PARTIAL_SUFFIX, boot_id, new_token, removed_afterwards
from gpujobs.log.stored import file_fingerprint, stamp_of
from gpujobs.text import listed

LISTED_FILES, NAMED_PATHS = 1000, 3
Ask = Callable[..., Awaitable[Any]]
T = TypeVar("T")


class Look(NamedTuple):
    is_folder: bool
    facts: tuple[Any, ...]
    disk: tuple[str, str] | None = None
    """Of a folder on one of the host's own."""

    def matches(self, other: "Look") -> bool:
        """Machines that were cloned from one image agree on the facts, but each has its own disk.

        A host that serves its disk over NFS differs from those that mount it only in having one.
        """
        is_clone = self.disk and other.disk and self.disk != other.disk
        return self.facts == other.facts and not is_clone


def look(paths: list[str]) -> list[Look | None]:
    return [*map(_look, paths)]


def _look(path: str) -> Look | None:
    try:
        # NFS answers a plain `stat` from its cache, but asks the server when a file is opened.
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    status = os.fstat(fd)
    os.close(fd)
    if stat.S_ISREG(status.st_mode) and path.endswith(".py"):
        return Look(False, (file_fingerprint(Path(path)),))
    if not stat.S_ISDIR(status.st_mode):
        return Look(False, (status.st_size, status.st_mtime_ns))
    device = f"/sys/dev/block/{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    disk = (boot_id(), device) if os.path.exists(device) else None
    return Look(True, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns), disk)


def listing(folder: str) -> list[tuple[str, Any]]:
    """The first files, with their sizes and times."""

    def paths() -> Iterable[str]:
        for parent, folders, names in os.walk(folder):
            folders.sort()
            yield from (os.path.join(parent, name) for name in sorted(names))

    return [(path, os.path.exists(path) and stamp_of(path)) for path in islice(paths(), LISTED_FILES)]


async def problem_with(paths: list[str], ask: Ask) -> str:
    """What is wrong with the worker that `ask` reaches, if anything."""
    theirs = await ask("look", paths)
    if unseen := [path for path, found in zip(paths, theirs, strict=True) if not found]:
        return f"can't see {listed(unseen, NAMED_PATHS)}"
    other = []
    for path, found, ours in zip(paths, theirs, await _in_thread(look, paths), strict=True):
        if not (ours and (ours.matches(found) or (ours.is_folder and await _is_same_folder(path, ask)))):
            other.append(path)
    return f"has another {listed(other, NAMED_PATHS)} than this machine" if other else ""


async def _is_same_folder(folder: str, ask: Ask) -> bool:
    marker = Path(folder, f".{new_token()}{PARTIAL_SUFFIX}")
    with ExitStack() as stack:
        if os.access(folder, os.W_OK):
            stack.enter_context(removed_afterwards(marker))
            with suppress(OSError):
                marker.touch()
        if marker.exists():
            return bool((await ask("look", [str(marker)]))[0])
    # No result can go there, so a copy will do.
    return bool(await ask("listing", folder) == await _in_thread(listing, folder))


async def _in_thread(function: Callable[[Any], T], argument: Any) -> T:
    try:
        future = asyncio.get_running_loop().run_in_executor(None, function, argument)
    except RuntimeError:  # there are none while jobs finish at the program's exit, and workers may still join
        return function(argument)
    return await future


def lies_in(path: str, known: set[str]) -> bool:
    """Whether it is known, or lies in a known folder with no link or mount on the way."""
    for each in map(str, (Path(path), *Path(path).parents)):
        if each in known:
            return True
        if os.path.islink(each) or os.path.ismount(each):
            break
    return False
