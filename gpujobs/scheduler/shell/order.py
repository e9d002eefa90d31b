"""Which commands must wait for which: by a `wait` between them, or by a file that an earlier one writes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

from gpujobs.scheduler.shell.commands import Command

_PATH = r"""[^\s;&|<>()="',]+"""
_WRITTEN = re.compile(
    rf"""(?:>\s*|(?<!\S)(?:-o|tee|--(?:out|output|save)(?:[-_](?:dir|path|file|to))?)[= ]+)["']?({_PATH})"""
)
_POLLS = re.compile(r"\b(while|until)\b.*\bsleep\b", re.S)


class Order:
    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands
        self._writers = list(_writers(commands))
        self.stages: list[int] = []
        """For each command. A stage starts when the one before has ended."""
        floor = last = 0
        for command, writers in zip(commands, self._writers, strict=True):
            floor = last + 1 if command.waits else floor
            self.stages.append(max([floor, *(self.stages[each] + 1 for each in writers)]))
            last = max(last, self.stages[-1])

    def with_dependents(self, indices: set[int]) -> set[int]:
        """These commands, and those that may read what they write.

        Across a `wait`, that is any other program. Between runs of the same one, it only limits the load.
        """
        found = set(indices)
        programs: set[str] = set()
        awaited: set[str] = set()
        for index, command in enumerate(self._commands):
            awaited = programs.copy() if command.waits else awaited
            if not found.isdisjoint(self._writers[index]) or (awaited and awaited != {_program(command)}):
                found.add(index)
            if index in found and len(programs) < 2 and not is_trivial(command.text):
                programs.add(_program(command))
        return found


def is_trivial(text: str) -> bool:
    """Whether a command can't matter to another."""
    return bool(re.fullmatch(r"(echo|printf|sleep|date|nvidia-smi)\b[^>|;&]*", text))


def _program(command: Command) -> str:
    words = re.sub(r"^(\w+=\S*\s+)*", "", command.text).split()
    script = [word for word in words[1:3] if re.fullmatch(r"[\w./]+\.(py|sh|R|jl)", word) or words[1] == "-m"]
    return " ".join(words[:1] + script)


def _writers(commands: Sequence[Command]) -> Iterator[list[int]]:
    """For each command, the earlier ones that write a file or make a folder that it names."""
    files: defaultdict[str, list[int]] = defaultdict(list)
    folders: dict[str, int] = {}
    for index, command in enumerate(commands):
        text = command.text
        written = {os.path.normpath(path) for path in _WRITTEN.findall(text) if re.search("[A-Za-z]", path)}
        found: list[int] = []
        # One that polls may be meant to run beside the writer, and so are the jobs of a grid.
        if (files or folders) and not command.words and not _POLLS.search(text):
            for path in set(map(os.path.normpath, re.findall(_PATH, f"{_reading(command.setup)} {text}"))):
                for place in _with_parents(path):
                    found += [folders[place]] if place in folders else []
                    found += files.get(place, ()) if written.isdisjoint((path, place)) else ()
        yield found
        for path in written - {"/dev/null", "/dev/stderr", "/dev/stdout"}:
            files[path].append(index)
        if re.fullmatch(r"mkdir [^;&|\n]*", text):
            folders |= {
                os.path.normpath(path): index for path in re.findall(_PATH, text)[1:] if path[0] != "-"
            }


@lru_cache(maxsize=1)
def _reading(setup: str) -> str:
    """The set-up lines that may read a file, as `BEST=$(cat best.txt)` does."""
    return " ".join(line for line in setup.splitlines() if re.search(r"\$\(|[`<]|^(source|\.) ", line))


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
