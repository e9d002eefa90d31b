"""One job's parent: it stops the job when told or when its time is up, and records how it ended.

It is a fork of the scheduler in a session of its own, and needs nothing of the scheduler afterwards.
"""

import errno
import math
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from gpujobs.devices.claims import PostedClaim
from gpujobs.scheduler.queue.daemons import identity, is_alive, keep_going, pid_of, private, set_title
from gpujobs.scheduler.queue.job import UNKNOWN_END, Job, Need, Outcome, Settings
from gpujobs.scheduler.queue.store import QueueError, Store
from gpujobs.scheduler.workers.orphans import SUPERVISOR_MARK, adopt_orphans, has_children, kill_orphans
from gpujobs.scheduler.workers.termination import Termination, ending, rerun_line, start_failure

STOP = signal.SIGUSR1
SIGNALS = (signal.SIGCHLD, STOP)
"""They are blocked from the scheduler's start, so that none is missed."""
_NOT_STARTED = 126
_MANAGERS = ("systemd", "slurmstepd")
"""They send SIGTERM to all processes at once, when the machine, the login or the allocation ends."""


def start(store: Store, job: Job, need: Need, hold: PostedClaim) -> None:
    """Return once the job is marked as running, or is known not to be ours to run."""
    try:
        _fork(store, job, partial(_supervise, store, job, need, hold), hold.fd)
    finally:
        hold.close()
    if [each for each in store.jobs([job.id], ["waiting"]) if each.tries == job.tries]:
        raise QueueError(f"job {job.id} could not be started")


def adopt(store: Store, job: Job) -> None:
    """Give a new supervisor to a job that has outlived its own. Only a parent learns an exit code, though."""
    _fork(store, job, partial(_supervise_orphan, store, job))


def _fork(store: Store, job: Job, body: Callable[[int], None], *kept: int) -> None:
    """`body` gets a descriptor, and this returns once that is closed."""
    store.close()
    ours, theirs = os.pipe()
    with open(ours, "rb") as pipe:
        try:
            if not os.fork():
                _run_apart(job, partial(body, theirs), {theirs, *kept})
        finally:
            os.close(theirs)
        pipe.read()


def _run_apart(job: Job, body: Callable[[], None], kept: set[int]) -> NoReturn:
    try:
        # The scheduler's lock and its places in the line must end with the scheduler.
        for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
            with suppress(OSError):
                os.close(fd)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
        set_title(SUPERVISOR_MARK, str(job.id))
        body()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(_NOT_STARTED)  # the code matters only in a job's own process


def _supervise(store: Store, job: Job, need: Need, hold: PostedClaim, started: int) -> None:
    settings, environment = store.settings(job)
    store.close()
    adopt_orphans()
    slots = [slot for slot in need.slots if slot.card in hold.claim.cards]
    added = {
        "CUDA_VISIBLE_DEVICES": ",".join(slot.gpu for slot in slots if slot.gpu),
        "GPUJOBS_RESERVED": hold.claim.name,
        "GPUJOBS_JOB_ID": str(job.id),
    }
    environment |= {name.encode(): value.encode() for name, value in added.items()}
    ourselves = identity(os.getpid())
    pid = os.fork()
    hold.take_over(pid or os.getpid())  # in both, since the job may look for its claim before we run again
    if not pid:
        os.setsid()
        if store.begin(job, [slot.entry for slot in slots], ourselves, identity(os.getpid())):
            os.set_inheritable(hold.fd, True)  # the cards stay the job's even if its supervisor is killed
            _become(store, job, settings, environment)
        return
    os.close(started)
    child = _Child(pid)
    stopped = _watch(child.has_ended, settings.timeout, 0.0, 60.0)
    if stopped or has_children():
        Termination(pid, settings.grace, os.getpid()).wait()
        child.wait()
        kill_orphans()
    code = child.code or 0
    exit_code = code if code >= 0 else 128 - code
    outcome = stopped or Outcome("failed" if code else "done", reason=ending(code) if code else "")
    _record(store, job, ourselves, outcome._replace(exit_code=exit_code), hold.withdraw)


def _supervise_orphan(store: Store, job: Job, adopted: int) -> None:
    if not store.adopt(job, ourselves := identity(os.getpid())):
        return
    settings, _ = store.settings(job)
    store.close()
    os.close(adopted)
    stopped = _watch(
        lambda: not is_alive(job.process), settings.timeout, time.time() - (job.started or 0), 0.1
    )
    Termination(pid_of(job.process), settings.grace).wait()
    _record(store, job, ourselves, stopped or UNKNOWN_END, lambda: None)


def _become(store: Store, job: Job, settings: Settings, environment: dict[bytes, bytes]) -> NoReturn:
    words = job.arguments.split(b"\0")
    try:
        store.close()
        with open(store.log(job.id), "ab", buffering=0, opener=private) as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            if job.tries:
                log.write(rerun_line())
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.umask(settings.umask)
        os.chdir(settings.directory)
        _execute(words, environment)
    except OSError as error:
        subject = (
            error.filename if error.filename in (settings.directory, str(store.log(job.id))) else words[0]
        )
        os.write(2, b"gpujobs: %s: %s\n" % (os.fsencode(subject), os.fsencode(error.strerror or "")))
        os._exit(start_failure(error))
    finally:
        os._exit(_NOT_STARTED)


def _execute(words: list[bytes], environment: dict[bytes, bytes]) -> None:
    """A script without a #! line goes to sh, as it does from a shell. `env` knows how."""
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    os.execve("/usr/bin/env", [b"env", b"--", *words], environment)


class _Child:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.code: int | None = None
        """Minus a signal's number, if that ended it."""

    def has_ended(self) -> bool:
        while self.code is None and self._collect(os.WNOHANG):
            pass
        return self.code is not None

    def wait(self) -> None:
        while self.code is None:
            self._collect(0)

    def _collect(self, options: int) -> bool:
        """Orphans of the job's own children come to us too."""
        pid, status = os.waitpid(-1, options)
        if pid == self._pid:
            self.code = os.waitstatus_to_exitcode(status)
        return bool(pid)


def _watch(
    has_ended: Callable[[], bool], timeout: float | None, age: float, interval: float
) -> Outcome | None:
    """Wait until the job has ended by itself, or give the reason to stop it."""
    deadline = time.monotonic() + (timeout or math.inf) - age
    while not has_ended():
        if (left := deadline - time.monotonic()) <= 0:
            return Outcome("failed", reason=f"timed out after {timeout:g} s")
        received = signal.sigtimedwait(SIGNALS, min(left, interval))
        if received and received.si_signo == STOP and not has_ended():
            return Outcome("cancelled")
    return None


def _record(store: Store, job: Job, ourselves: str, outcome: Outcome, release: Callable[[], None]) -> None:
    """The cards go once the end is recorded, so that the jobs which waited for this one can have them."""
    if shutdown := _is_shutting_down():  # a job that has saved and left with code 0 is still not done
        outcome = Outcome("failed", outcome.exit_code, "interrupted by a shutdown", outcome.may_retry)
    while store.path.exists():
        try:
            store.finish(job.id, ourselves, outcome)
            break
        except QueueError:  # such as a full disk, which needn't keep others off the cards
            release()
            store.close()
            time.sleep(1.0)
    release()
    if store.path.exists() and not shutdown:  # the next jobs would start only to be killed
        keep_going(store)


def _is_shutting_down() -> bool:
    """A SIGTERM from anybody else, as by `pkill gpujobs`, means nothing to a supervisor."""
    if not (received := signal.sigtimedwait([signal.SIGTERM], 0)):
        return False
    with suppress(OSError):
        return Path(f"/proc/{received.si_pid}/comm").read_text().strip() in _MANAGERS
    return received.si_pid == 1  # other users' processes may be hidden
