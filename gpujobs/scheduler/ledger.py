"""What became of each command, so that a repeated run does only the rest.

`commands.jsonl` only grows. Each line is an `Entry`, and of those with one key the latest counts.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

LEDGER = "commands.jsonl"


@dataclass(frozen=True)
class Entry:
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


def read_entries(folders: Iterable[Path]) -> dict[str, Entry]:
    latest: dict[str, Entry] = {}
    for folder in folders:
        with suppress(FileNotFoundError), open(folder / LEDGER, "rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # cut short by a crash: that job runs again
                    entry = Entry(**json.loads(line))
                    if entry.time >= latest.get(entry.key, entry).time:
                        latest[entry.key] = entry
    return latest


def append_entries(folder: Path, entries: Iterable[Entry]) -> None:
    with open(folder / LEDGER, "a+b") as file:
        if file.tell():
            file.seek(-1, 1)
            file.write(b"" if file.read(1) == b"\n" else b"\n")
        file.writelines(json.dumps(vars(entry)).encode() + b"\n" for entry in entries)
