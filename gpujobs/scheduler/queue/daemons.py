"""The queue's own processes: starting the scheduler, and telling later whether one still lives."""

import ctypes
import fcntl
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from gpujobs.devices.claims import folder_path
from gpujobs.log.files import boot_id
from gpujobs.scheduler.queue.job import UNKNOWN_END, Outcome
from gpujobs.scheduler.queue.store import QueueError, Store
from gpujobs.scheduler.workers.orphans import QUEUE_MARK

LOCK, SCHEDULER_LOG = "scheduler.lock", "scheduler.log"
_PR_SET_NAME = 15
_STATE, _START_TIME, _ARGUMENTS_START, _ARGUMENTS_END = 0, 19, 45, 46
_SCHEDULER = """
import sys
_, folder, lock, *sys.path[:] = sys.argv[1:]
from gpujobs.scheduler.queue.scheduler import main
main(folder, int(lock))
"""


def identity(pid: int) -> str:
    """A name that no other process will ever have, even after a reboot. Empty if it has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if (status := _status(pid))[_STATE] not in (b"Z", b"X"):
            return f"{pid} {int(status[_START_TIME])} {boot_id().strip()}"
    return ""


def pid_of(name: str) -> int:
    return int(name.split()[0])


def is_alive(name: str) -> bool:
    return identity(pid_of(name)) == name


def _status(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def set_title(*words: str) -> None:
    """What `ps` and `pkill` see. Without it, a supervisor would pass for the scheduler that forked it."""
    status = _status(os.getpid())
    start, length = int(status[_ARGUMENTS_START]), int(status[_ARGUMENTS_END]) - int(status[_ARGUMENTS_START])
    if start:
        ctypes.memmove(start, os.fsencode("\0".join(words))[: length - 1].ljust(length, b"\0"), length)
    ctypes.CDLL(None).prctl(_PR_SET_NAME, words[0].encode(), *map(ctypes.c_ulong, (0, 0, 0)))


def take_lock(lock: int) -> bool:
    """Whoever has it is the scheduler, or is starting one."""
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def record_interruptions(store: Store) -> None:
    """End the jobs that are marked as running, and of which nothing is left."""
    for job in store.jobs(states=["running"]):
        if not (is_alive(job.supervisor) or is_alive(job.process)):
            reboot = Outcome("failed", None, "interrupted by a reboot")
            store.finish(
                job.id, job.supervisor, UNKNOWN_END if job.process.endswith(boot_id().strip()) else reboot
            )


def keep_going(store: Store) -> None:
    """What every command does, so that the queue goes on after a reboot or after its scheduler's death."""
    record_interruptions(store)
    if not store.has_work():
        return
    with open(store.folder / LOCK, "ab", opener=private) as lock:
        if take_lock(lock.fileno()):
            _start_scheduler(store.folder, lock.fileno())


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _start_scheduler(folder: Path, lock: int) -> None:
    arguments = [QUEUE_MARK, str(folder), str(lock), *map(os.path.abspath, sys.path)]
    with open(folder / SCHEDULER_LOG, "ab", opener=private) as log:
        code = subprocess.call(  # which returns once it has loaded, and has forked itself off
            [sys.executable, "-c", _SCHEDULER, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            cwd="/",
            env={**os.environ, "GPUJOBS_LOCKS": folder_path()},
            start_new_session=True,
        )
    if code:
        raise QueueError(
            f"the jobs are kept, but their scheduler could not start; see {folder / SCHEDULER_LOG}"
        )
