"""A command of `gpujobs run`, and those that a grid makes from a template."""

import itertools
import math
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from gpujobs.errors import InputError

MOST_COMMANDS = 100_000

_PLACEHOLDER = re.compile(r"\{\{(\w[\w.-]*)\}\}|(?<!\$)\{(\w[\w.-]*)\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh"}


@dataclass(frozen=True)
class Command:
    text: str
    """As a shell would take it."""
    words: tuple[str, ...] = ()
    """If there are any, they are run as they are, and no shell sees them."""
    setup: str = ""
    """The lines that its shell runs first."""
    waits: bool = False
    """It starts, as do all later ones, only when those before it have ended."""

    @property
    def script(self) -> str:
        return self.setup + self.text


def check_count(count: int, source: str) -> None:
    if count > MOST_COMMANDS:
        raise InputError(f"{source} has {count:,} commands; the limit for one run is {MOST_COMMANDS:,}")


def check_programs(commands: Sequence[Command]) -> None:
    for program in {command.words[0] for command in commands}:
        if not shutil.which(program):
            hint = "; give the command as separate words, since no shell reads it" * (" " in program)
            hint = hint or f"; to set a variable, write env {program}" * ("=" in program)
            raise InputError(f"{program!r} is not a program that can be run{hint}")


def expand_grid(axes: Sequence[str], template: Sequence[str]) -> list[Command]:
    """The template for every combination of `name=value,value` axes, of which the last varies fastest."""
    grid = _parse_axes(axes)
    _check_placeholders(grid, template)
    _check_shell_scripts(grid, template)
    check_count(math.prod(map(len, grid.values())), "the grid")
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    filled = (tuple(_fill(word, point) for word in template) for point in points)
    return [Command(shlex.join(words), words) for words in filled]


def _fill(word: str, point: dict[str, str]) -> str:
    return _PLACEHOLDER.sub(
        lambda found: f"{{{found[1]}}}" if found[1] else point.get(found[2], found[0]), word
    )


def _parse_axes(axes: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for axis in axes:
        name, equals, listed = (part.strip() for part in axis.partition("="))
        if not (equals and re.fullmatch(r"\w[\w.-]*", name)):
            raise InputError(f"--grid takes NAME=VALUE,VALUE without spaces, not {axis!r}")
        if name in grid:
            raise InputError(f"--grid names {name} twice; list all its values at once")
        grid[name] = [value.strip().replace("\\,", ",") for value in re.split(r"(?<!\\),", listed)]
        if "" in grid[name]:
            raise InputError(f"--grid {axis} has an empty value; write NAME=VALUE,VALUE without spaces")
    return grid


def _names_in(word: str) -> list[str]:
    return [found[2] for found in _PLACEHOLDER.finditer(word) if found[2]]


def _check_placeholders(grid: dict[str, list[str]], template: Sequence[str]) -> None:
    # Braces in a piece of code, such as an f-string, are that code's own.
    simple = [word for word in template if not re.search(r"""[\s'"(]""", word)]
    if grid and (unknown := [name for word in simple for name in _names_in(word) if name not in grid]):
        name = unknown[0]
        raise InputError(
            f"the command has {{{name}}}, which --grid lacks; write {{{{{name}}}}} for plain braces"
        )
    used = {name for word in template for name in _names_in(word)}
    if unused := [name for name in grid if name not in used]:
        raise InputError(f"--grid has {unused[0]}, but the command has no {{{unused[0]}}} to take its values")


def _check_shell_scripts(grid: dict[str, list[str]], template: Sequence[str]) -> None:
    """The script of a `sh -c` is the one place where a plain argument is still read as shell syntax."""
    shells = [place for place, word in enumerate(template) if os.path.basename(word) in _SHELLS]
    after_shell = template[shells[0] + 1 :] if shells else []
    scripts = [
        word for flag, word in itertools.pairwise(after_shell) if re.fullmatch(r"-[a-z]*c[a-z]*", flag)
    ]
    for name in (name for script in scripts for name in _names_in(script)):
        for value in grid.get(name, ()):
            if not re.fullmatch(r"[\w@%+=:,./-]+", value):
                raise InputError(
                    f"the shell would read the grid value {value!r} as syntax; "
                    f"""pass it as an argument: sh -c '... "$1"' sh {{{name}}}"""
                )
