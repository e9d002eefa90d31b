"""The queue's commands, when a job of the same queue calls them."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpujobs.devices import THREAD_VARIABLES
from gpujobs.devices.claims import Claim, PostedClaim, read_claims
from gpujobs.errors import InputError
from gpujobs.scheduler.queue.daemons import pid_of
from gpujobs.scheduler.queue.job import Job, Need
from gpujobs.scheduler.queue.store import Store


def enclosing_job(store: Store) -> Job | None:
    """Its variable alone may be from another queue, with other ids."""
    if not (id := os.environ.get("GPUJOBS_JOB_ID", "")).isdecimal():
        return None
    import psutil

    line = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    for job in store.jobs([int(id)], ["running"]):
        if pid_of(job.supervisor) in line or pid_of(job.process) in line:
            return job
    return None


def leave_placement(store: Store, job: Job) -> None:
    """What a job submits isn't confined to that job's card and cores: see those that its `submit` saw."""
    cores = os.environ.pop("GPUJOBS_CORES", None)
    for name in (name for name in THREAD_VARIABLES if os.environ.get(name) == cores):
        os.environ.pop(name, None)
    entries = json.loads(job.devices)
    given = ",".join(slot.gpu for slot in Need.parse(job.need).slots if slot.gpu and slot.entry in entries)
    if os.environ.get("CUDA_VISIBLE_DEVICES") != given:
        return  # the job has chosen for itself
    if (mask := store.settings(job)[1].get(b"CUDA_VISIBLE_DEVICES")) is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environb[b"CUDA_VISIBLE_DEVICES"] = mask


@contextmanager
def waiting_inside(store: Store, job: Job) -> Iterator[None]:
    """Meanwhile its cards count as named, or a large job that waits for them would keep the others off."""
    # A token share, so that a shared card is no fuller than it was.
    named = [
        PostedClaim(replace(hold, named=True, memory=min(hold.memory, 1))) for hold in _holds(store, job)
    ]
    try:
        yield
    finally:
        for each in named:
            each.withdraw()


def refuse_deadlock(store: Store, job: Job, ids: Collection[int]) -> None:
    """If one of these needs its cards, or comes after it."""
    unmet, held = store.unmet(), {card for hold in _holds(store, job) for card in hold.cards}
    shares = Need.parse(job.need).memory
    for other in store.jobs(ids, ["waiting"]):
        need = Need.parse(other.need)
        fits = (shares and need.memory) or sum(slot.card not in held for slot in need.slots) >= need.count
        if not fits or job.id in unmet.get(other.submission, ()):
            raise InputError(f"job {job.id} can't wait for job {other.id}, which can't start before it ends")


def _holds(store: Store, job: Job) -> list[Claim]:
    return [each for each in read_claims() if each.party == store.party and each.pid == pid_of(job.process)]
