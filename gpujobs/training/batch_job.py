"""Training as a Slurm job, which is warned of its time limit, runs again after a requeue, and has tasks."""

import hashlib
import math
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.log.files import read_json, write_json
from gpujobs.scheduler.dask.slurm_settings import own_job
from gpujobs.scheduler.workers.signals import Warned, exit_on_sigterm, exit_on_warning, reset_unless_handled
from gpujobs.text import note

_FRESH_START, _TASK = ".gpujobs.fresh", ".gpujobs.task"

_has_saved_steps = False
_fresh_starts: Counter[str] = Counter()


def mark_progress() -> None:
    """This process has saved new steps, so a requeue would not just repeat it."""
    global _has_saved_steps
    _has_saved_steps = True


@contextmanager
def stopping_on_signals(on_mpi: bool) -> Iterator[None]:
    """SIGTERM and a warning raise `SystemExit`. After a warning, the first rank has Slurm requeue the job."""
    leads = True
    if on_mpi:
        from gpujobs.comm import mpi

        leads = mpi.world_rank() == 0  # first, since no handler of ours could run while MPI starts
        reset_unless_handled(signal.SIGUSR1)  # MPICH would swallow it
    with exit_on_sigterm(), exit_on_warning():
        try:
            yield
        except Warned as stop:
            if leads and not hasattr(stop, "answered"):  # `gpujobs train` nests this
                vars(stop)["answered"] = True
                note(f"stopped by {signal.Signals(stop.args[0] - 128).name}{_requeue()}")
            raise


def _requeue() -> str:
    """What came of it, as the end of a sentence."""
    if not (job := own_job()):
        return ""
    if not _has_saved_steps:
        return f"; job {job} is not requeued, since it has saved no step and might never get further"
    note(f"the run is saved; asking Slurm to requeue job {job}")  # which may end us before it answers
    words = ["sh", "-c", 'trap "" USR1 USR2; exec scontrol requeue "$0"', job]
    answer = subprocess.run(words, capture_output=True, text=True, errors="replace")
    return f"; job {job} is not requeued: {answer.stderr.strip()}" if answer.returncode > 0 else ""


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


@contextmanager
def fresh_start(folder: Path) -> Iterator[bool]:
    """Whether a call that asks to start afresh does so. Within this, it deletes the old checkpoints.

    A requeued job repeats its commands, and must not delete what it has trained.
    """
    job, earlier = own_job(), dict[str, Any]()
    _fresh_starts[key := os.path.abspath(folder)] += 1
    call = hashlib.sha256(repr((sys.argv, _fresh_starts[key])).encode()).hexdigest()[:16]
    with suppress(OSError, ValueError):
        earlier = read_json(folder / _FRESH_START) or {}
    if repeated := earlier.get("job") == job and earlier.get("restarts", math.inf) < _restarts():
        if earlier["call"] != call:
            raise InputError(
                f"job {job} was requeued, and starting afresh would delete what another of its trainings has "
                f"saved in {folder}; give each its own run directory"
            )
        note(f"job {job} started {folder} afresh before it was requeued, and doesn't do so again")
    yield not repeated
    if job:
        write_json(folder / _FRESH_START, {"job": job, "restarts": _restarts(), "call": call}, durable=True)
    else:
        (folder / _FRESH_START).unlink(missing_ok=True)


@contextmanager
def only_task(folder: object) -> Iterator[None]:
    """Refuse a run directory that another task of the same `srun` trains in.

    The directory's lock doesn't say what to do about that, and on many shared file systems it holds only
    within a node. Creating a file is exclusive on all of them.
    """
    tasks, task = os.environ.get("SLURM_STEP_NUM_TASKS", "1"), os.environ.get("SLURM_PROCID", "")
    if tasks == "1" or not isinstance(folder, str | os.PathLike):
        yield
        return
    step = f"{own_job()}-{_restarts()}-{os.environ.get('SLURM_STEP_ID')}"
    claim, made = Path(folder, f"{_TASK}-{step}").absolute(), False
    with suppress(OSError):  # opening the directory will say why it can't be used
        claim.parent.mkdir(parents=True, exist_ok=True)
        with claim.open("x") as file:
            made = bool(file.write(f"{task}\n"))
    try:
        with suppress(OSError):
            if not made and claim.read_text() != f"{task}\n":
                raise InputError(
                    f"srun started {tasks} tasks, and another of them trains in {folder}; to train together "
                    'add --cluster mpi, or cluster="mpi" in Python, or else start one task'
                )
        yield
    finally:
        for each in claim.parent.glob(f"{_TASK}-*") if made else ():  # also those of killed steps
            each.unlink(missing_ok=True)
