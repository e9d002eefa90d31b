"""What a job reads besides its arguments, as far as that can be told: files, imported code and variables."""

import ast
import glob
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import PathFinder
from itertools import islice

from gpujobs.devices import PLACEMENT_VARIABLES
from gpujobs.scheduler.own_modules import is_own
from gpujobs.text import note, printable

MOST_FILES = 200_000
"""Of a folder or a pattern, only so many count. Its stamp then ends in a plus."""
OUTPUT = ">"
"""Before a path that a job has written, and that counts only by being there."""
_VARIABLE = re.compile(
    r"""\$\{?([A-Za-z_]\w*)|(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)|env:(\w+)"""
    r"""|["'](\w+)["'] in os\.environ"""
)
_OF_THE_MOMENT = re.compile(
    r"(SLURM|PBS|LSB|SSH|XDG|MASTER|TMUX|GPUJOBS|DASK)_.*|_|(OLD)?PWD|SHLVL|HOSTNAME|TERM|DISPLAY|TMPDIR|COLUMNS|PATH|"
    r".*(TOKEN|SECRET|PASSWORD|_KEY).*|" + "|".join(PLACEMENT_VARIABLES)
)
"""These differ from one login or allocation to the next, in which a stopped run must still continue."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def stamp(path: str) -> str | None:
    """The sizes and times of a file, of the files in a folder, or of those that a pattern matches."""
    if not 0 < len(path) < 4096 or "\0" in path:
        return None
    if path.startswith(OUTPUT):
        return "exists" if os.path.exists(path[1:]) else None
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        is_pattern = glob.has_magic(path) and re.fullmatch(r"(?!\.\*)\S*[\w/]\S*", path)
        return (
            _stamp_of_all(sorted(islice(glob.iglob(path, recursive=True), MOST_FILES)))
            if is_pattern
            else None
        )
    if stat.S_ISDIR(status.st_mode):
        return _stamp_of_all([path])
    is_file = stat.S_ISREG(status.st_mode) and not path.startswith(
        ("/proc/", "/sys/", "/dev/std", "/dev/fd/")
    )
    return f"{status.st_size} {status.st_mtime_ns}" if is_file else None


def _stamp_of_all(paths: Sequence[str]) -> str | None:
    lines = []
    for path in islice((file for each in paths for file in _files_in(each)), MOST_FILES):
        with suppress(OSError):
            lines.append(f"{path} {(status := os.stat(path)).st_size} {status.st_mtime_ns}")
    return digest(os.fsencode("\n".join(lines))) + "+" * (len(lines) == MOST_FILES) if lines else None


def describe_change(path: str) -> str:
    return (
        f"the loss of {printable(path[1:])}" if path.startswith(OUTPUT) else f"a change to {printable(path)}"
    )


def note_unchecked(stamps: Iterable[Mapping[str, str]]) -> bool:
    """For jobs that are being reused."""
    if path := next((path for each in stamps for path in each if each[path].endswith("+")), None):
        note(f"only the first {MOST_FILES:,} files of {printable(path)} were checked for changes")
    return bool(path)


def package_version(name: str) -> str | None:
    """Something that an upgrade changes, if this is an installed package. Nothing is imported."""
    spec = None if name in sys.stdlib_module_names or name == "gpujobs" else PathFinder.find_spec(name)
    if not (spec and spec.origin) or is_own(spec.origin):
        return None
    site = os.path.dirname(os.path.dirname(spec.origin) if spec.submodule_search_locations else spec.origin)
    return " ".join(sorted(glob.glob(f"{name}-*.dist-info", root_dir=site))) or stamp(spec.origin)


def _files_in(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    # A folder such as "." or "/" holds the outputs and everything else, and is often only a separator.
    whole = os.path.join(os.path.realpath(path), "")
    if any(os.path.join(each, "").startswith(whole) for each in (os.getcwd(), tempfile.gettempdir())):
        return
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(set(folders) - {"__pycache__", ".git"})
        yield from (os.path.join(folder, name) for name in sorted(names))


def variables_named(text: str) -> set[str]:
    names = {"".join(groups) for groups in _VARIABLE.findall(text)}
    return {name for name in names if is_lasting(name)}


def is_lasting(variable: str) -> bool:
    return not _OF_THE_MOMENT.fullmatch(variable)


def module_files(name: str, folders: Iterable[str]) -> list[str]:
    """The user's own files that importing a module would run. Nothing is imported."""
    parts = name.split(".")
    for folder in () if parts[0] in sys.stdlib_module_names else folders:
        stems = [os.path.join(folder, *parts[: count + 1]) for count in range(len(parts))]
        paths = (os.path.normpath(stem + end) for stem in stems for end in (".py", "/__init__.py"))
        if found := [path for path in paths if is_own(os.path.abspath(path)) and os.path.isfile(path)]:
            return found
    return []


def with_imports(files: Iterable[str], folders: Sequence[str]) -> list[str]:
    """Python files, and the user's own that they import in turn, from beside them or from `folders`."""
    found = list(dict.fromkeys(files))
    for path in found:  # the list grows meanwhile
        for level, name in _imports(path, stamp(path)):
            here = os.path.dirname(path)
            places = [os.path.join(here, *[".."] * (level - 1))] if level else [here, *folders]
            found += [each for each in module_files(name, places) if each not in found]
    return found


def packages_imported(files: Iterable[str]) -> set[str]:
    return {
        name.partition(".")[0] for path in files for level, name in _imports(path, stamp(path)) if not level
    }


@lru_cache(maxsize=4096)
def _imports(path: str, _stamp: object) -> list[tuple[int, str]]:
    names = []
    with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:
        for node in ast.walk(ast.parse(file.read())):
            if isinstance(node, ast.Import):
                names += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [
                    (node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names
                ]
    return names
