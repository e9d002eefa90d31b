"""Whose a process is, and what it runs."""

import os
import pwd
import shlex
from contextlib import suppress
from typing import Any

from gpujobs.text import clipped, printable

SERVER_MARK = "# gpujobs-forkserver"
_LONGEST_COMMAND = 60


def user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def process_of(pid: int, uid: int | None = None) -> tuple[str, str]:
    """Its user and command, as far as they can be seen. A claim's number may be from another container."""
    import psutil

    with suppress(psutil.Error):
        owner = (process := psutil.Process(pid)).uids().effective
        if uid in (None, owner):
            return user_name(owner), _shortened(_program_behind(process).cmdline())
    return "" if uid is None else user_name(uid), ""


def _program_behind(process: Any) -> Any:
    """Our workers have their forkserver's command line, which says nothing."""
    while any(word.startswith(SERVER_MARK) for word in process.cmdline()) and process.parent():
        process = process.parent()
    return process


def _shortened(words: list[str]) -> str:
    if words[1:] and os.path.basename(words[1]) == "gpujobs":
        del words[0]
    text = printable(shlex.join([*map(os.path.basename, words[:1]), *words[1:]]))
    return clipped(text, _LONGEST_COMMAND)


def who(pid: int, uid: int | None, commands: bool) -> str:
    user, command = process_of(pid, uid)
    if not user:
        return f"process {pid}"
    return f"{user} (process {pid}{command and ': '}{command})" if commands else user


def is_ours(pid: int) -> bool:
    """Whether it is this process or descends from it."""
    import psutil

    with suppress(psutil.Error):
        return os.getpid() in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
    return False
