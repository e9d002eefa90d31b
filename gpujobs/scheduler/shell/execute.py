"""One command, run by a worker. It inherits the worker's GPU, and ends if the worker does."""

import os
import subprocess
import time
from contextlib import suppress

from gpujobs.errors import GpujobsError
from gpujobs.scheduler.shell.command_inputs import file_state, inputs_of, outputs_of
from gpujobs.scheduler.shell.commands import Command
from gpujobs.scheduler.shell.statements import bash
from gpujobs.scheduler.workers.process import Death

TAIL, TAIL_LINES = 4096, 12


class CommandError(GpujobsError):
    """It quotes the end of the log, from which the pool also recognises a GPU's own faults."""

    def __init__(self, reason: str, log_tail: str) -> None:
        super().__init__(f"{reason}\n{log_tail}".strip())
        self.reason = reason


def execute(command: Command, log: str) -> tuple[dict[str, str], set[str]]:
    """Run it with its output appended to `log`. Return the states of its files, and its variables."""
    before, variables = inputs_of(command)
    words = command.words or (bash(), "-c", command.script)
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
    files = {path: old.digest for path, old in before.items() if old.is_source or file_state(path) == old}
    return files | outputs_of(command, files), variables


def last_lines(log: str, start: int = 0) -> str:
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - TAIL))
        return "\n".join(file.read(TAIL).decode(errors="replace").strip().splitlines()[-TAIL_LINES:])
    return ""
