"""Descendants that have left their worker's process group, as `timeout` and `torchrun` make them do."""

import ctypes
import os
import time
import warnings
from collections import defaultdict
from contextlib import suppress

SERVER_MARK = "# gpujobs-forkserver"
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_SWEEP = 5.0


def kill_descendants(pid: int) -> bool:
    """Return whether any was alive. Forkservers and cleanup processes are spared, to remove their files."""
    import psutil

    from gpujobs.log.files import CLEANUP_NAME

    children = defaultdict(list)
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
    found, waiting = False, children[pid]
    while waiting:
        process = waiting.pop()
        with suppress(psutil.Error):
            if any(word == CLEANUP_NAME or word.startswith(SERVER_MARK) for word in process.cmdline()):
                continue
            alive = process.status() != psutil.STATUS_ZOMBIE
            process.kill()
            found |= alive
        waiting += children[process.pid]
    return found


def adopt_orphans() -> None:
    """In the forkserver: become the parent of every descendant that outlives its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    warnings.filterwarnings("ignore", "forkserver: waitpid returned unexpected pid")


def kill_orphans() -> None:
    """In the forkserver, once the caller and its workers are gone."""
    deadline = time.monotonic() + _LONGEST_SWEEP
    while _has_children() and kill_descendants(os.getpid()) and time.monotonic() < deadline:
        time.sleep(0.01)


def _has_children() -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False
