"""Commands that choose a GPU themselves, and so would undo the choice that was made for them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from gpujobs.scheduler.inputs import with_imports
from gpujobs.scheduler.shell.command_inputs import SMALL, SOURCES, candidates
from gpujobs.scheduler.shell.commands import Command
from gpujobs.text import note, printable

_MASK = re.compile(
    r"""^[^#\n]*?(CUDA_VISIBLE_DEVICES(=|["']\]\s*=\s*)"""
    r"""(?!=|["']?\$\{?CUDA_VISIBLE_DEVICES|["']{2}|["']?-1|\s)|unset CUDA_VISIBLE_DEVICES)""",
    re.M,
)
_NUMBER = re.compile(
    r"(?:\bcuda:|(?<!\S)(?:--?|(?=\w+=))(?:gpu|device|cuda)"
    r"(?:[-_]?(?:ids?|idx|index|device))?[= ]+)(?:\d+,)*(\d+)\b"
)
MOST_SEARCHED = 200
"""Commands whose scripts are read too."""


def warn_of_named_gpus(commands: Sequence[Command], gpus_per_job: int) -> None:
    """One note at most."""
    if remark := _in_commands(commands, gpus_per_job) or _in_scripts(commands):
        note(remark)


def _in_commands(commands: Sequence[Command], gpus_per_job: int) -> str:
    for index, command in enumerate(commands):
        if _MASK.search(command.script):
            return _overrides(f"job {index}")
        for found in _NUMBER.finditer(command.script):
            if int(found[1]) >= gpus_per_job:
                return f"job {index} names a GPU in {found[0]!r}, but a job sees only its own, as number 0"
    return ""


def _in_scripts(commands: Sequence[Command]) -> str:
    named = (path for command in islice(commands, MOST_SEARCHED) for path in candidates(command.script))
    sources = dict.fromkeys(path for path in named if path.endswith((*SOURCES, ".env")))
    for path in [*sources, *with_imports((path for path in sources if path.endswith(".py")), [""])]:
        with suppress(OSError, ValueError), open(path, errors="replace") as file:
            if "CUDA_VISIBLE_DEVICES" in (text := file.read(SMALL)) and _MASK.search(text):
                return _overrides(printable(path))
    return ""


def _overrides(who: str) -> str:
    return (
        f"{who} sets CUDA_VISIBLE_DEVICES itself, which overrides --devices "
        "and can put all jobs on one GPU; remove that"
    )
