"""How a command is stopped: SIGTERM to all its processes, time to save, and then SIGKILL."""

import os
import signal
import time
from contextlib import suppress
from typing import Any

from gpujobs.scheduler.workers.orphans import descendants

INTERVAL = 0.02
"""Seconds between two looks at whether the processes have ended."""


def ending(code: int) -> str:
    """As "was killed by SIGSEGV" for minus that signal's number, or "exited with code 3"."""
    names = {-number: number.name for number in signal.Signals}
    return f"exited with code {code}" if code >= 0 else f"was killed by {names.get(code, f'signal {-code}')}"


class Termination:
    """Of a process group, and of all that descends from its members or from `adopter`. It begins at once."""

    def __init__(self, group: int, grace: float, adopter: int | None = None) -> None:
        self._group, self._adopter, self._deadline = group, adopter, time.monotonic() + grace
        self._known: set[Any] = set()
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)  # a stopped process would never see it

    def is_over(self) -> bool:
        """Whether all have ended or, since their time is up, have just been killed."""
        if time.monotonic() < self._deadline:
            return not (any(map(_is_alive, self._known)) or self._members())
        self._signal(signal.SIGKILL)
        return True

    def wait(self) -> None:
        while not self.is_over():
            time.sleep(INTERVAL)

    def _members(self) -> set[Any]:
        """Those found earlier count too, since an orphan outside the group can't be traced."""
        import psutil

        members = set(filter(_is_alive, self._known))
        for pid in filter(self._in_group, psutil.pids()):
            with suppress(psutil.Error):
                members.update(filter(_is_alive, [psutil.Process(pid)]))
        below = set(descendants(self._adopter)) if self._adopter else set()
        for member in sorted(members, key=lambda member: member.pid):
            below.update(() if member in below else descendants(member.pid))
        self._known = members | below
        return self._known

    def _in_group(self, pid: int) -> bool:
        with suppress(OSError):
            return os.getpgid(pid) == self._group
        return False

    def _signal(self, number: int) -> None:
        """Each gets it once, as a second might interrupt the saving.

        Parents come first. A shell that saw its child end would go on to its next command, or exit unsaved.
        """
        import psutil

        members = self._members()
        others = sorted((member for member in members if not self._in_group(member.pid)), key=_depth)
        if len(others) < len(members):
            with suppress(OSError):
                os.killpg(self._group, number)
        for member in others:
            with suppress(psutil.Error):
                member.send_signal(number)


def _is_alive(process: Any) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _depth(process: Any) -> int:
    import psutil

    with suppress(psutil.Error):
        return len(process.parents())
    return 0


def start_failure(error: OSError) -> int:
    """A shell's exit code for a program that couldn't be started."""
    return 127 if isinstance(error, FileNotFoundError) else 126


def rerun_line() -> bytes:
    """It divides the tries in a command's log."""
    return f"\n--- gpujobs: run again at {time.strftime('%F %T')} ---\n".encode()
