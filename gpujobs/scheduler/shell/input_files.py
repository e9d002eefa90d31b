"""The small files that a command names, such as its script. When one changes, the command runs again.

A command names its outputs too, and those must not count. They are told apart by what happens: a file
that appears or changes while the command runs is an output, unless it is code or settings.
"""

import hashlib
import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

SMALL = 1 << 20
_SOURCES = (".py", ".sh", ".bash", ".r", ".jl", ".m", ".pl", ".lua", ".js", ".yaml", ".yml", ".toml", ".ini")


class FileState(NamedTuple):
    digest: str
    modified: int
    is_source: bool


def file_state(path: str) -> FileState | None:
    """A small regular file as it is now."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= SMALL:
            with open(path, "rb") as file:
                content = file.read()
            is_source = path.lower().endswith(_SOURCES) or content.startswith(b"#!")
            return FileState(hashlib.sha256(content).hexdigest()[:32], status.st_mtime_ns, is_source)
    return None


def file_states(command: str) -> dict[str, FileState]:
    return {path: state for path in dict.fromkeys(candidates(command)) if (state := file_state(path))}


def inputs(before: dict[str, FileState]) -> dict[str, str]:
    """Once the command has ended: the digests that its inputs had when it began."""
    return {
        path: state.digest for path, state in before.items() if state.is_source or file_state(path) == state
    }


def candidates(command: str) -> Iterator[str]:
    """Every part of a command that might be the path of an input."""
    folder = ""
    for previous, word in pairwise(["", *_split(command)]):
        if previous == "cd":
            folder = os.path.join(folder, _expand(word))
        elif previous == "-m":
            yield os.path.join(folder, word.replace(".", "/") + ".py")
        elif re.fullmatch(r"-[a-z]*c", previous) and word != command and " " in word:
            yield from candidates(word)
        if ">" not in previous and previous != "tee":
            yield from (
                os.path.join(folder, _expand(part)) for part in (word, word.partition("=")[2]) if part
            )


def _expand(word: str) -> str:
    return os.path.expandvars(os.path.expanduser(word))


def _split(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:  # quoting that only the shell understands, or an apostrophe in a comment
        return command.split()
