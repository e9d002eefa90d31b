"""A pool's worker: it runs batches of jobs, and gives back those that wait behind a slow one."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from gpujobs.devices import current_device
from gpujobs.scheduler import large_arguments
from gpujobs.scheduler.jobs.call_arguments import caller
from gpujobs.scheduler.jobs.messages import JobResults, Left, Ready, RunJobs
from gpujobs.scheduler.pickling import NUMBERS, Packed, is_plain, pack_result
from gpujobs.scheduler.seeding import Seeder
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure

POSITION, STARTED = 0, 1
"""A worker's progress, which the parent can read even when the worker is stuck or dead: the current job's
place in its batch, and its `time.monotonic()` start (zero while none of the job's own code runs)."""


def serve(channel: Channel, progress: Segment, setup: Packed | None, limit: float) -> None:
    """The main function of the worker. A batch that takes over `limit` seconds is cut short."""
    extras: dict[str, Any] = {"device": current_device()}
    try:
        if setup:
            extras["state"] = setup.unpack()(current_device())
    except BaseException as error:
        channel.send(Left(Failure.of(error, "setup raised")))
        return
    channel.send(Ready())
    runner, watcher = _JobRunner(progress, extras), _Watcher(limit)
    while True:
        message = channel.recv()
        batch = _RunningBatch(channel, message)
        if len(message.jobs) > 1:
            watcher.watch(batch)
        runner.run(message, batch)
        del message, batch
        large_arguments.forget_unused(channel.stays_quiet)


class _RunningBatch:
    """The jobs left and the outcomes not yet sent. Jobs run from the left and go back from the right."""

    def __init__(self, channel: Channel, message: RunJobs) -> None:
        self.jobs = deque(message.jobs)
        self.values: list[Any] = []
        self.over = threading.Event()
        self._channel = channel
        self._since = time.time()
        self._lock = threading.Lock()

    def report(self, *, give_back: bool = False, last: bool = False, restarting: bool = False) -> None:
        with self._lock:
            if self.over.is_set():
                return
            returned = self._drop_jobs() if give_back else []
            values, end = self.values[:], time.time()
            try:
                self._channel.send(JobResults(values, self._since, end, len(returned), last, restarting))
            except BaseException:
                # The parent matches outcomes to jobs by counting, so none may go missing.
                self.jobs.extend(reversed(returned))
                raise
            del self.values[: len(values)]
            if values:
                self._since = end
            if last:
                self.over.set()

    def _drop_jobs(self) -> list[Any]:
        dropped = []
        with suppress(IndexError):
            while True:
                dropped.append(self.jobs.pop())
        return dropped


class _Watcher:
    """A thread that gives back the jobs of a batch that is late. It starts once a batch has two jobs."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._batches: SimpleQueue[_RunningBatch] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="gpujobs-watcher", daemon=True)

    def watch(self, batch: _RunningBatch) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._batches.put(batch)

    def _run(self) -> None:
        while True:
            batch = self._batches.get()
            if not batch.over.wait(self._limit):
                with suppress(EOFError, OSError):  # the running job may hold every descriptor
                    batch.report(give_back=True)


class _JobRunner:
    def __init__(self, progress: Segment, extras: dict[str, Any]) -> None:
        self._progress = memoryview(progress.memory).cast("d")
        self._extras, self._pid = extras, os.getpid()
        self._seeder = Seeder()
        self._seed: int | None = None
        self._call: Callable[[Any], Any] | Failure = Failure("no function was sent")

    def run(self, message: RunJobs, batch: _RunningBatch) -> None:
        self._progress[POSITION], self._seed = 0, message.seed
        if message.function:
            self._load(message.function)
        progress, values, take, restarting = self._progress, batch.values, batch.jobs.popleft, False
        for position, index in enumerate(message.indices):
            try:
                job = take()
            except IndexError:
                break
            progress[POSITION] = position
            value = self._outcome(index, job)
            values.append(value)
            if type(value) is Failure and (restarting := value.spoils_worker):
                break
            if type(value) is Packed and value.buffers and batch.jobs:
                batch.report()
        _flush_output()
        batch.report(give_back=True, last=True, restarting=restarting)

    def _load(self, packed: Packed) -> None:
        try:
            self._call = caller(packed.unpack(), self._extras)
        except BaseException as error:
            self._call = Failure.of(error, "the function could not be loaded in the worker")

    def _outcome(self, index: int, job: Any) -> Any:
        call, progress = self._call, self._progress
        if isinstance(call, Failure):
            return call
        context = "its arguments could not be unpickled"
        try:
            if type(job) is Packed:
                job = job.unpack()
            context = ""
            if self._seed is not None:
                self._seeder.seed(self._seed, index)
            progress[STARTED] = time.monotonic()
            try:
                value = call(job)
            finally:
                progress[STARTED] = 0.0
            context = "its result could not be pickled"
            return value if type(value) in NUMBERS or is_plain(value) else pack_result(value)
        except BaseException as error:  # sys.exit() too ends only the job
            if os.getpid() != self._pid:  # a fork of the job's own, which must not go on to other jobs
                raise
            return Failure.of(error, context)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # the job may have closed or replaced it
            stream.flush()
