"""What a command depends on. When any of that changes, a finished command runs again.

A command names its outputs too, and those must not count: whatever appears or changes while it runs is one,
unless it is code or settings.
"""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from string import Template
from typing import NamedTuple

from gpujobs.scheduler.inputs import (
    OUTPUT,
    digest,
    module_files,
    package_version,
    packages_imported,
    stamp,
    variables_named,
    with_imports,
)
from gpujobs.scheduler.own_modules import is_own
from gpujobs.scheduler.shell.commands import Command
from gpujobs.scheduler.shell.statements import words_of

SMALL = 1 << 20
"""Up to this size a file counts by its content, and above it by its size and time."""
SOURCES = (".py", ".sh", ".bash", ".r", ".jl", ".m", ".pl", ".lua", ".js", ".yaml", ".yml", ".toml", ".ini")
MOST_NAMED = 2000
_QUOTED = re.compile(r"""["']([\w.*~/@+=-]{2,})["']""")
_TEMPLATE = re.compile(r"""["']([\w.~/@+=-]*(?:(?:\{[^{}"']*\}|%\w+?)[\w.~/@+=-]*)+)["']""")
_FIELD = re.compile(r"\{[^{}]*\}|%\d*[sd]")
_WORD = re.compile(r"[\w.*~/@+-]{2,}")
_PROGRAM = re.compile(r"(?:^|[;&|]\s*|\benv\s+)(?:\w+=\S*\s+)*([\w.-]+)(?=\s|$)")


class FileState(NamedTuple):
    digest: str
    modified: int = 0
    is_source: bool = False
    text: str = ""
    """Of code or settings, which may name further inputs."""


def file_state(path: str) -> FileState | None:
    """A file, a folder or a pattern's matches as they are now."""
    if not (whole := stamp(path)):
        return None
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode) and status.st_size <= SMALL:
            with open(path, "rb") as file:
                content = file.read()
            is_source = path.lower().endswith(SOURCES) or content.startswith(b"#!")
            is_read = is_source or (
                path.endswith((".json", ".cfg", ".env", ".txt")) and len(content) < 1 << 16
            )
            return FileState(digest(content), status.st_mtime_ns, is_source, os.fsdecode(content) * is_read)
    return FileState(whole)


def current_digest(name: str) -> str | None:
    """Of a path, a variable as `$NAME`, a program's place as `$(NAME)`, or a package as `import NAME`."""
    if name.startswith("import "):
        return package_version(name.removeprefix("import ")) or ""
    if not name.startswith("$"):
        return (state := file_state(name)) and state.digest
    value = shutil.which(name[2:-1]) if name.startswith("$(") else os.getenv(name[1:])
    return "" if value is None else digest(os.fsencode(value))


def inputs_of(command: Command) -> tuple[dict[str, FileState], set[str]]:
    """What it names, what its scripts import and name in turn, and their variables and packages."""
    paths = list(dict.fromkeys(candidates(command.script)))
    folders = list(dict.fromkeys(["", *_folders(command.script)]))
    searched = [*folders, *filter(None, os.getenv("PYTHONPATH", "").split(":"))]
    states, variables = {}, variables_named(command.script)
    named, seen = len(paths), set(paths)
    for path in paths:  # the list grows meanwhile
        if not (state := file_state(path)):
            continue
        states[path] = state
        if not (state.text and is_own(os.path.abspath(path))):
            continue
        variables |= variables_named(state.text)
        if path.endswith(".py"):
            variables.add("PYTHONPATH")
            searched += {os.path.dirname(path)}.difference(searched)
            more = [*with_imports([path], searched), *_QUOTED.findall(state.text)]
            more += _filled(_TEMPLATE.findall(state.text), command)
        elif path.endswith((".sh", ".bash")):
            more = list(candidates(state.text))
        else:
            more = _WORD.findall(state.text)
        more += [os.path.join(folders[-1], each) for each in more if folders[-1]]
        paths += [each for each in dict.fromkeys(more) if each not in seen][
            : max(0, named + MOST_NAMED - len(paths))
        ]
        seen.update(more)
    scripts = [path for path in states if path.endswith(".py")]
    others = {f"import {name}" for name in packages_imported(scripts) if package_version(name)}
    others.update(f"$({name})" for name in _PROGRAM.findall(command.text))
    return states, others | {f"${name}" for name in variables}


def _filled(templates: list[str], command: Command) -> Iterator[str]:
    """The files that a text such as `scans/{name}.npy` means: for a word of the command, or else any."""
    words = {word.rpartition("=")[2] for _, _, word in _expanded(command.script)} if templates else ()
    for template in templates:
        parts = _FIELD.split(template)
        if re.search(r"\w/|\.\w", "".join(parts)):
            named = [path for word in sorted(words) if word and os.path.exists(path := word.join(parts))]
            yield from named or ["*".join(parts)] * bool(parts[0].strip("/"))


def outputs_of(command: Command, inputs: dict[str, str]) -> dict[str, str]:
    """What a finished command names and has made or changed. What it appends to may be a shared log."""
    targets: dict[bool, set[str]] = {True: set(), False: set()}
    for folder, previous, word in _expanded(command.script):
        if previous in (">", "&>", "tee", ">>", "&>>", "-a"):
            targets[">>" in previous or previous == "-a"].add(os.path.join(folder, word))
    paths = targets[False].union(candidates(command.script)) - targets[True] - inputs.keys()
    made = (path for path in sorted(paths) if os.path.exists(path) and stamp(path))
    return {OUTPUT + path: "exists" for path in made}


def _folders(command: str) -> Iterator[str]:
    return (folder for folder, _, _ in _expanded(command))


def _expanded(command: str) -> Iterator[tuple[str, str, str]]:
    """Each word with its variables filled in, after the directory at that point and the word before."""
    folder, variables = "", dict(os.environ) if "$" in command else {}
    for previous, word in pairwise(["", *words_of(command)]):
        word = os.path.expanduser(Template(word).safe_substitute(variables) if "$" in word else word)
        if assignment := re.fullmatch(r"(\w+)=(.*)", word):
            variables[assignment[1]] = os.path.expanduser(assignment[2])
        if previous in ("cd", "pushd") and os.path.isdir(os.path.join(folder, word)):
            folder = os.path.join(folder, word)
        yield folder, previous, word


def candidates(command: str) -> Iterator[str]:
    """Every part of a command that might be the path of an input."""
    for folder, previous, word in _expanded(command):
        if previous == "-m":
            yield from module_files(f"{word}.__main__", [folder, *os.getenv("PYTHONPATH", "").split(":")])
        elif re.fullmatch(r"-[a-z]*c", previous) and word != command and " " in word:
            yield from candidates(word)
            yield from _QUOTED.findall(word)
            for name in re.findall(r"\b(?:import|from) ([\w.]+)", word):
                yield from module_files(name, [folder])
        if word.startswith("BASH_ARGV0="):  # the file of commands itself, whose other lines don't count
            continue
        if ">" not in previous and previous not in ("tee", "cd", "pushd"):
            value = os.path.expanduser(word.partition("=")[2])
            parts = (word, value, *(value or word).split(",")[:100])
            yield from (os.path.join(folder, part) for part in parts if part)
