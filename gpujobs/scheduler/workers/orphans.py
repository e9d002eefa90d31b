"""Descendants that have left their worker's process group, as `timeout` and `torchrun` make them do."""

import ctypes
import os
import select
import signal
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpujobs.devices.processes import SERVER_MARK

QUEUE_MARK, SUPERVISOR_MARK = "gpujobs-queue", "gpujobs-job"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LONGEST_SWEEP, _LONGEST_WAIT = 5.0, 1.0


def descendants(pid: int) -> Iterator[Any]:
    """The live ones, parents first, as psutil's processes.

    Forkservers and cleanup processes are left out, to remove their files, and so is the user's queue.
    """
    import psutil

    from gpujobs.log.files import CLEANUP_NAME

    children = defaultdict(list)
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                children[process.ppid()].append(process)
    waiting, spared = children[pid], {CLEANUP_NAME, QUEUE_MARK, SUPERVISOR_MARK}
    while waiting:
        process = waiting.pop()
        with suppress(psutil.Error):
            words = process.cmdline()
            if spared.intersection(words) or any(word.startswith(SERVER_MARK) for word in words):
                continue
            if process.status() != psutil.STATUS_ZOMBIE:
                yield process
        waiting += children[process.pid]


def kill_with_group(leader: int) -> None:
    """The group goes first, or a job that saw its child end would run on, as to mark its work done."""
    below = list(descendants(leader))
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    _kill_each(below)


def _kill_each(processes: Iterable[Any]) -> bool:
    """Return whether any was alive."""
    import psutil

    found = False
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            found = True
    return found


def adopt_orphans() -> None:
    """Become the parent of every descendant that outlives its own."""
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
    """In one who adopts orphans, once those that it started are gone."""
    deadline = time.monotonic() + _LONGEST_SWEEP
    while has_children() and _kill_each(descendants(os.getpid())) and time.monotonic() < deadline:
        time.sleep(0.01)


def has_children() -> bool:
    """It collects those that have ended."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False
