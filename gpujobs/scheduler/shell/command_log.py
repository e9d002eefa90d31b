"""What became of each command, so that a repeated run does only the rest.

`commands.jsonl` only grows. Each line is a `CommandRecord`, and of those with one key the latest counts.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpujobs.log.stored import append_lines, read_lines, read_record

COMMAND_LOG = "commands.jsonl"


@dataclass(frozen=True)
class CommandRecord:
    key: str
    time: float
    state: Literal["waiting", "done", "failed"]
    command: str
    log: str
    worker: str = ""
    seconds: float | None = None
    reason: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """The digests of the inputs that it named."""


def read_entries(folders: Iterable[Path]) -> dict[str, CommandRecord]:
    latest: dict[str, CommandRecord] = {}
    for folder in folders:
        for line in read_lines(folder / COMMAND_LOG):
            with suppress(TypeError):  # damaged: that job runs again
                entry = read_record(CommandRecord, line)
                if entry.time >= latest.get(entry.key, entry).time:
                    latest[entry.key] = entry
    return latest


def append_entries(folder: Path, entries: Iterable[CommandRecord]) -> None:
    append_lines(folder / COMMAND_LOG, (json.dumps(vars(entry)) for entry in entries))
