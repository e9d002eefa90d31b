"""One command, run by a worker. It inherits the worker's card, and ends if the worker does."""

import os
import shutil
import subprocess
import time

from gpujobs.errors import GpujobsError
from gpujobs.scheduler import named_files
from gpujobs.scheduler.commands import Command
from gpujobs.scheduler.worker import describe_exit

TAIL = 4096


class CommandError(GpujobsError):
    """It quotes the end of the log, from which the pool also recognises a card's own faults."""

    def __init__(self, ending: str, last_lines: str, seconds: float) -> None:
        super().__init__(f"{ending}\n{last_lines}".strip())
        self.seconds = seconds


def execute(command: Command, log: str) -> tuple[float, dict[str, str]]:
    """Run it with its output appended to `log`. Return its seconds and the digests of its inputs."""
    before, began = named_files.sight_all(command.text), time.monotonic()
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
        seconds = time.monotonic() - began
        if code:
            tail = os.pread(file.fileno(), TAIL, max(start, os.fstat(file.fileno()).st_size - TAIL))
            lines = tail.decode(errors="replace").strip().splitlines()
            raise CommandError(describe_exit(code), "\n".join(lines[-8:]), seconds)
    return seconds, named_files.inputs(before)
