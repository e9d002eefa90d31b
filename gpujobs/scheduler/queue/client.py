"""What the queue's commands do."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import BinaryIO

from gpujobs.devices import THREAD_VARIABLES, thread_share
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.errors import InputError
from gpujobs.scheduler.queue.daemons import keep_going
from gpujobs.scheduler.queue.job import ACTIVE, Job, Need
from gpujobs.scheduler.queue.nesting import enclosing_job, refuse_deadlock, waiting_inside
from gpujobs.scheduler.queue.store import QueueError, Store, queue_folder

INTERVAL = 0.03
CHECK_SECONDS = 0.5
"""One who waits makes sure so often that the scheduler lives."""


@contextmanager
def open_queue() -> Iterator[Store]:
    with closing(Store(queue_folder())) as store:
        store.create()
        keep_going(store)
        yield store


def job_environment(need: Need) -> dict[str, str]:
    """The caller's, with a share of the cores where that sets none."""
    devices = len(visible_gpus()) if need.slots[0].gpu else usable_cores()
    threads = str(thread_share(max(1, devices // need.count)))
    shares = dict.fromkeys((*THREAD_VARIABLES, "GPUJOBS_CORES"), threads)
    if "OMP_NUM_THREADS" in os.environ:  # the other libraries fall back on it
        shares = {}
    return {"PYTHONUNBUFFERED": "1", **shares, **os.environ}  # or `logs` would show a script's output late


def named_jobs(store: Store, words: Sequence[str]) -> list[int]:
    """The ids in words such as `3`, `4,5` or `10-20`. A range stands for those in it that exist."""
    existing, ids = store.ids(), list[int]()
    for word in " ".join(words).replace(",", " ").split() or [""] * bool(words):
        if not (found := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", word)):
            raise InputError(f"{word!r} is not a job's id; give a number from gpujobs queue, or a range: 3-7")
        first, last = int(found[1]), int(found[2] or found[1])
        matches = existing & {first} if first == last else {id for id in existing if first <= id <= last}
        if not matches:
            raise InputError(f"there is no job {word} in this machine's queue")
        ids += sorted(matches)
    return [*dict.fromkeys(ids)]


def wait_for(
    store: Store, ids: Collection[int] | None, meanwhile: Callable[[], None] = lambda: None
) -> list[Job]:
    """Until these jobs have ended, or all, with any that are added by then. No job waits for itself."""
    own, known, ended = enclosing_job(store), set[int](), dict[int, Job]()
    itself = {own.id} if own else set()
    with waiting_inside(store, own) if own else nullcontext():
        for _ in _changes(store, meanwhile):
            states = store.states()
            known |= (new := set(states if ids is None else ids) - known)
            if own and new:
                refuse_deadlock(store, own, new)
            awaited = known - itself - ended.keys()
            # Each outcome is taken as it comes, since `queue --clear` may forget it before the last one.
            over = {id for id in awaited if states.get(id) not in ACTIVE}
            ended |= {job.id: job for job in store.jobs(over)}
            if cleared := over - ended.keys():
                raise QueueError(f"job {min(cleared)} was cleared before its outcome could be read")
            if over == awaited:
                break
    return [ended[id] for id in sorted(ended)]


def _changes(store: Store, meanwhile: Callable[[], None]) -> Iterator[None]:
    """At once, and then whenever the queue has changed."""
    checked = time.monotonic()
    store.has_changed()
    yield
    while True:
        if store.has_changed():
            yield
        meanwhile()
        time.sleep(INTERVAL)
        if time.monotonic() - checked > CHECK_SECONDS:
            keep_going(store)
            checked = time.monotonic()


def copy_log(store: Store, id: int, out: BinaryIO, *, follow: bool) -> None:
    position = 0

    def copy() -> None:
        nonlocal position
        with suppress(FileNotFoundError), open(store.log(id), "rb") as log:
            log.seek(position)
            while data := log.read(1 << 20):
                position += out.write(data)
            out.flush()

    if follow:
        wait_for(store, [id], copy)
    copy()
