"""Descendants that have left their worker's process group, as `timeout` and `torchrun` make them do."""

import ctypes
import os
import select
import signal
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

SERVER_MARK = "# gpujobs-forkserver"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_SWEEP, _LONGEST_WAIT = 5.0, 1.0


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


def when_orphaned(parent: int, alive: int, leave: Callable[[], None]) -> None:
    """In the forkserver: call `leave` as soon as the caller has ended, even in the middle of an import."""
    server = os.getpid()

    def check(*_: object) -> None:
        if os.getpid() == server and os.getppid() != parent:  # the signal also comes when a thread ends
            # The pipe closes once the workers have died, unless a request that is still unread holds it.
            (poller := select.poll()).register(alive, select.POLLIN)
            poller.poll(1000 * _LONGEST_WAIT)
            leave()

    signal.signal(signal.SIGRTMIN, check)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGRTMIN, 0, 0, 0)))
    check()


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
