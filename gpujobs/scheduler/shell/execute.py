"""One command, run by a worker. It inherits the worker's GPU, and ends if the worker does.

When a small file that it names changes, such as its script, it runs again. A command names its outputs too,
and those must not count: a file that appears or changes while it runs is one, unless it is code or settings.
"""

import hashlib
import os
import re
import shlex
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from gpujobs.errors import GpujobsError
from gpujobs.scheduler.shell.commands import Command
from gpujobs.scheduler.workers.process import Death

TAIL, TAIL_LINES = 4096, 12
SMALL = 1 << 20
_SOURCES = (".py", ".sh", ".bash", ".r", ".jl", ".m", ".pl", ".lua", ".js", ".yaml", ".yml", ".toml", ".ini")


class CommandError(GpujobsError):
    """It quotes the end of the log, from which the pool also recognises a GPU's own faults."""

    def __init__(self, reason: str, log_tail: str) -> None:
        super().__init__(f"{reason}\n{log_tail}".strip())
        self.reason = reason


def execute(command: Command, log: str) -> dict[str, str]:
    """Run it with its output appended to `log`. Return the digests that its inputs had when it began."""
    before = {path: state for path in dict.fromkeys(candidates(command.text)) if (state := file_state(path))}
    words = command.words or (shutil.which("bash") or "/bin/sh", "-c", command.text)
    with open(log, "a+b", buffering=0) as file:
        if file.tell():
            file.write(f"\n--- gpujobs: run again at {time.strftime('%F %T')} ---\n".encode())
        start = file.tell()
        environment = {"PYTHONUNBUFFERED": "1", **os.environ}  # or a killed script would leave an empty log
        try:
            code = subprocess.call(words, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
        except OSError as error:
            file.write(f"{words[0]}: {error.strerror}\n".encode())
            code = 127 if isinstance(error, FileNotFoundError) else 126
    if code:
        raise CommandError(str(Death(code)), last_lines(log, start))
    return {path: old.digest for path, old in before.items() if old.is_source or file_state(path) == old}


def last_lines(log: str, start: int = 0) -> str:
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - TAIL))
        return "\n".join(file.read(TAIL).decode(errors="replace").strip().splitlines()[-TAIL_LINES:])
    return ""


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
