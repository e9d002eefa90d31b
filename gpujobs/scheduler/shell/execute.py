"""One command, run by a worker. It inherits the worker's GPU, and ends if the worker does."""

import os
import subprocess
from contextlib import suppress
from functools import partial

from gpujobs.errors import GpujobsError
from gpujobs.scheduler.shell.command_inputs import file_state, inputs_of, outputs_of
from gpujobs.scheduler.shell.commands import Command
from gpujobs.scheduler.shell.statements import bash, is_plain
from gpujobs.scheduler.workers.process import Death
from gpujobs.scheduler.workers.termination import rerun_line, start_failure

TAIL, TAIL_LINES = 4096, 12
_SHELLS_OWN = {
    *("echo", "printf", "test", "pwd", "kill", "time", "command", "type", "hash", "read", "wait", "cd"),
    *("alias", "unalias", "umask", "ulimit", "getopts", "jobs", "fg", "bg", "fc"),
}
"""Bash does these itself, and some systems have a program of the same name that behaves otherwise."""


class CommandError(GpujobsError):
    """It quotes the end of the log, from which the pool also recognises a GPU's own faults."""

    def __init__(self, reason: str, log_tail: str) -> None:
        super().__init__(f"{reason}\n{log_tail}".strip())
        self.reason = reason


def execute(command: Command, log: str) -> tuple[dict[str, str], set[str]]:
    """Run it with its output appended to `log`. Return the states of its files, and its variables."""
    before, variables = inputs_of(command)
    with open(log, "a+b", buffering=0) as file:
        if file.tell():
            file.write(rerun_line())
        start = file.tell()
        code = _call(command, file.fileno())
    if code:
        raise CommandError(str(Death(code)), last_lines(log, start))
    files = {path: old.digest for path, old in before.items() if old.is_source or file_state(path) == old}
    return files | outputs_of(command, files), variables


def _call(command: Command, log: int) -> int:
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # or a killed script would leave an empty log
    call = partial(subprocess.call, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if not command.words and _needs_no_shell(command.script):
        with suppress(OSError):  # the shell has words for what is missing, and runs scripts without a #!
            return call(command.script.split())
    words = command.words or (bash(), "-c", command.script)
    try:
        return call(words)
    except OSError as error:
        os.write(log, os.fsencode(f"{words[0]}: {error.strerror}\n"))
        return start_failure(error)


def _needs_no_shell(script: str) -> bool:
    """Starting bash takes longer than many a short command, and it would only start the program in turn."""
    if not is_plain(script) or (program := script.split()[0]) in _SHELLS_OWN:
        return False
    if any(name in os.environ for name in ("BASH_ENV", "SHELLOPTS", "BASHOPTS", f"BASH_FUNC_{program}%%")):
        return False
    with suppress(OSError, KeyError):  # a shell would put right a stale $PWD
        return os.path.samefile(os.environ["PWD"], ".")
    return False


def last_lines(log: str, start: int = 0) -> str:
    with suppress(OSError), open(log, "rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - TAIL))
        return "\n".join(file.read(TAIL).decode(errors="replace").strip().splitlines()[-TAIL_LINES:])
    return ""
