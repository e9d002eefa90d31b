"""The thread between those who have jobs and the workers.

    callers ── JobBatch ──> Dispatcher ── RunJobs ──> Backend (local processes, or Dask) ──> workers
    Submission <── Outcomes ──┘  │  └────── Event ──────┘
                              JobQueue

A local worker holds one batch at a time, so any idle worker can take whatever waits. A cluster's has a
`Backlog`, which is recalled when another worker could start it sooner. Other threads only leave requests in
the inbox; everything else here belongs to the dispatcher's thread.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gpujobs.devices import Placement
from gpujobs.devices.reservations import expect_release
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.gpu_results import GpuResults
from gpujobs.scheduler.jobs.backlog import Backlog
from gpujobs.scheduler.jobs.job_queue import JobBatch, JobQueue, next_batch_size
from gpujobs.scheduler.jobs.messages import (
    Backend,
    Event,
    JobResults,
    Joined,
    Left,
    Lost,
    Ready,
    Remark,
    RunJobs,
    Unstarted,
)
from gpujobs.scheduler.jobs.submission import Outcomes, Submission
from gpujobs.scheduler.pickling import NUMBERS, Packed
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.log_records import Logged
from gpujobs.scheduler.workers.script_state import ScriptState
from gpujobs.scheduler.workers.waiting import LONGEST_WAIT
from gpujobs.text import note


class PoolClosedError(GpujobsError, RuntimeError):
    """The pool has been shut down. It is a `RuntimeError`, as from any `Executor`."""


@dataclass
class _WorkerState:
    placement: Placement
    ready: bool = False
    backlog: Backlog = field(default_factory=Backlog)
    function: Packed | None = None
    script: ScriptState | None = None


class Dispatcher:
    """Runs batches on a backend's workers. It aims at batches of `batch_seconds`."""

    def __init__(self, backend: Backend, batch_seconds: float) -> None:
        self.workers: tuple[Placement, ...] = ()
        self.capacity = backend.capacity
        self.ahead = 0
        """How many batches wait at their workers."""
        self.note: Callable[[str], None] = note
        self._backend, self._target = backend, batch_seconds
        self._queue, self._serials = JobQueue(), itertools.count()
        self._gpu_results = GpuResults(each.gpu for each in backend.placements if backend.local)
        self._states: dict[int, _WorkerState] = {}
        self._inbox: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._closing = self._killed = self._ended = False
        self._start_error: BaseException | None = None
        """Set once the last worker has failed to start. Every job then ends with it."""
        self._warnings: list[str] = []
        self._remarks: set[Remark] = set()
        for placement in backend.placements:
            self._join(placement)
        self._thread = threading.Thread(target=self._run, name="gpujobs-dispatcher", daemon=True)
        try:
            self._thread.start()
        except BaseException:  # after a Ctrl-C here, nobody would have a way to stop the thread
            self.close(kill=True, wait=False)
            raise

    def add(self, batch: JobBatch, rank: int | None = None) -> None:
        with self._lock:
            if self._closing:
                raise PoolClosedError("the pool has been shut down")
            self._request(partial(self._queue.add, batch, rank))

    def withdraw(self, submission: Submission | None = None) -> None:
        """Cancel the waiting jobs of one submission, or of all."""
        if self._ended:  # an unfinished `imap` calls this even while the interpreter shuts down
            return
        self._request(partial(self._withdraw, lambda each: submission in (None, each)))

    def stop(self, unwanted: Callable[[Submission], bool]) -> None:
        """Give up these submissions, and return once their running jobs have been ended too."""
        over = threading.Event()
        self._request(partial(self._stop, unwanted))
        self._request(over.set)
        while (
            self._thread.is_alive() and threading.current_thread() is not self._thread and not over.wait(0.1)
        ):
            pass

    def close(self, *, kill: bool = False, wait: bool = True) -> None:
        """End the workers once their jobs are done or, with `kill`, now."""
        with self._lock:
            self._closing = True
            self._killed |= kill
        expect_release(self._backend.placements)
        self._backend.wake()
        if wait and threading.current_thread() is not self._thread:
            try:
                while self._thread.is_alive():
                    self._thread.join(LONGEST_WAIT)
            except BaseException:
                if not kill:
                    self.close(kill=True)
                raise

    def _request(self, action: Callable[[], object]) -> None:
        self._inbox.append(action)
        self._backend.wake()

    def _run(self) -> None:
        reason: BaseException = PoolClosedError("the pool was shut down before the job had ended")
        try:
            while self._step():
                for rank, event in self._backend.poll(self._unserved()):
                    if isinstance(event, Joined):
                        self._join(event.placement)
                    elif rank in self._states:
                        self._handle(self._states[rank], event)
        except BaseException as error:
            reason = error if isinstance(error, GpujobsError) else GpujobsError(f"the pool failed: {error!r}")
            reason.__cause__ = None if reason is error else error
        with self._lock:
            self._closing = self._ended = True
        try:
            self._backend.close()
        finally:
            self._abort_all(reason)

    def _step(self) -> bool:
        """Take in requests and feed the idle workers. False once it is time to end."""
        closing = self._closing  # read before the inbox, so that no batch added before closing is missed
        self._read_inbox()
        if self._killed:
            return False
        if self._start_error:
            self._abort_all(self._start_error)
        for worker in self._states.values():
            if worker.ready and not worker.backlog.sent and self._queue:
                self._send_jobs(worker)
        if not self._backend.local:
            self._keep_backlogs(time.time())
        return not closing or bool(self._queue) or any(w.backlog.sent for w in self._states.values())

    def _keep_backlogs(self, now: float) -> None:
        ready = [worker for worker in self._states.values() if worker.ready]
        feeding = ready
        while feeding:  # in rounds, so that a few jobs are spread evenly
            feeding = [w for w in feeding if self._queue and w.backlog.wants_more(now) and self._send_jobs(w)]
        idle = sum(not worker.backlog.sent for worker in ready)
        idle -= sum(worker.backlog.is_recalled and len(worker.backlog.sent) > 1 for worker in ready)
        for worker in ready:
            if worker.backlog.can_give_back() and (idle > 0 or worker.backlog.is_late(now)):
                self._recall(worker)
                idle -= 1
        self.ahead = sum(max(0, len(worker.backlog.sent) - 1) for worker in ready)

    def _recall(self, worker: _WorkerState) -> None:
        worker.backlog.is_recalled = True
        self._backend.recall(worker.placement.rank)

    def _withdraw(self, unwanted: Callable[[Submission], bool]) -> None:
        self._queue.remove(lambda submission: unwanted(submission) and submission.cancel())
        for worker in self._states.values():
            waiting = [*worker.backlog.sent.values()][1:]
            for sent in waiting:
                sent.withdrawn |= unwanted(sent.batch.submission)
            if any(sent.withdrawn for sent in waiting):
                self._recall(worker)

    def _unserved(self) -> int:
        waiting = len(self._queue)
        return waiting and max(0, waiting - sum(not worker.ready for worker in self._states.values()))

    def _stop(self, unwanted: Callable[[Submission], bool]) -> None:
        batches, running = self._queue.remove(unwanted), {}
        for rank, worker in self._states.items():
            if serials := [n for n, sent in worker.backlog.sent.items() if unwanted(sent.batch.submission)]:
                running[rank], worker.ready = serials, False
                batches += [worker.backlog.remove(serial, time.time()).batch for serial in serials]
        self._backend.interrupt(running)
        for submission in {batch.submission for batch in batches}:
            if not submission.cancel():
                submission.abort(CancelledError("the job was stopped"))

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _send_jobs(self, worker: _WorkerState) -> bool:
        """Say whether there were any for it."""
        if not self._backend.admits(rank := worker.placement.rank):
            return False
        while batch := self._queue.take(rank, bool(worker.backlog.sent)):
            if batch.submission.begin():
                function, options = batch.submission.function, batch.submission.options
                unseen = None if worker.function is function else function
                script = None if worker.script is batch.submission.script else batch.submission.script
                message = RunJobs(
                    unseen,
                    batch.indices,
                    batch.jobs,
                    options.timeout,
                    options.seed,
                    script,
                    rank,
                    batch.submission.reports_each,
                    next(self._serials),
                )
                worker.function, worker.script = function, batch.submission.script
                worker.backlog.add(message.serial, batch, time.time())
                self._backend.send(rank, message)
                return True
        return False

    def _abort_all(self, error: BaseException) -> None:
        self._read_inbox()
        if self._killed:
            self._queue.remove(lambda submission: submission.cancel())
        running = [sent.batch for worker in self._states.values() for sent in worker.backlog.sent.values()]
        for batch in (*running, *self._queue.remove(lambda _: True)):
            batch.submission.abort(error)

    def _join(self, placement: Placement) -> None:
        self._states[placement.rank] = _WorkerState(placement)
        self._queue.join(placement.rank, placement.gpu or str(placement.device.id))
        self.workers = (*self.workers, placement)

    def _remove(self, worker: _WorkerState) -> None:
        for sent in reversed(worker.backlog.sent.values()):
            self._queue.put_back(sent.batch)
        del self._states[worker.placement.rank]
        self._queue.leave(worker.placement.rank)
        self.workers = tuple(other.placement for other in self._states.values())

    def _take_back(self, worker: _WorkerState, serials: list[int]) -> None:
        for serial in reversed(serials):
            if serial in worker.backlog.sent:
                sent = worker.backlog.remove(serial, time.time())
                if not sent.batch.failures:
                    sent.batch.submission.postpone()
                if not (sent.withdrawn and sent.batch.submission.cancel()):
                    self._queue.put_back(sent.batch)

    def _handle(self, worker: _WorkerState, event: Event) -> None:
        if isinstance(event, JobResults):
            worker.ready &= not event.restarting
            if (serial := worker.backlog.find(event.serial)) is not None:
                self._on_results(worker, serial, event)
        elif isinstance(event, Unstarted):
            worker.ready &= not event.restarting
            self._take_back(worker, event.serials)
        elif isinstance(event, Ready):
            worker.ready, worker.function, worker.script = True, None, None
        elif isinstance(event, Logged):
            event.handle()
        elif isinstance(event, Remark) and event not in self._remarks:
            self._remarks.add(event)
            self.note(event)
        elif isinstance(event, Lost):
            self._on_loss(worker, event)
        elif isinstance(event, Left):
            self._remove(worker)
            if event.failure and self._states:
                self._warnings.append(f"{worker.placement.label} is retired: {event.failure.reason}")
            elif event.failure:
                self._start_error = event.failure.error(-1, worker.placement.label)
        # Warnings wait until some worker runs. If none ever does, the error is enough.
        while self._warnings and any(other.ready for other in self._states.values()):
            self.note(self._warnings.pop(0))

    def _on_results(self, worker: _WorkerState, serial: int, results: JobResults) -> None:
        sent, now = worker.backlog.sent[serial], time.time()
        batch, count = sent.batch, len(results.values)
        kept = len(batch) - results.returned
        self._queue.put_back(batch.part(kept))
        if count:
            sent.reported += count
            sent.seconds += results.end - results.start
            sent.since = now
        size, submission = batch.submission.batch_size, batch.submission
        if results.returned:
            submission.batch_size = 1
        elif results.last:
            target = self._target * (2 if submission.reports_each else 1)  # no outcome waits for its batch
            submission.batch_size = next_batch_size(size, sent.reported, sent.seconds, target)
        if count:
            self._deliver(worker, batch.part(0, count), results.values, results.start, results.end)
        if results.last:
            worker.backlog.measure(worker.backlog.remove(serial, now), results.held, now)
        else:
            sent.batch = batch.part(count, kept)

    def _on_loss(self, worker: _WorkerState, loss: Lost) -> None:
        worker.ready = False
        if (serial := worker.backlog.find(loss.serial)) is not None:
            batch = (sent := worker.backlog.remove(serial, time.time())).batch
            place = 0 if loss.position is None else loss.position - sent.reported
            self._queue.put_back(batch.part(max(place + 1, 0)))
            self._queue.put_back(batch.part(0, max(place, 0)))
            if place >= 0 and (job := batch.part(place, place + 1)):
                self._deliver(worker, job, [loss.failure], sent.since, time.time())

    def _deliver(
        self, worker: _WorkerState, batch: JobBatch, values: list[Any], start: float, end: float
    ) -> None:
        """Deliver what has ended for good, and have the rest run again."""
        rank, label = worker.placement.rank, worker.placement.label
        indices, errors, nbytes, failures = batch.indices, [], 0, 0
        if not NUMBERS.issuperset(map(type, values)):
            indices, received, values = [], values, []
            unpack = self._gpu_results.unpack if worker.placement.device.is_gpu else Packed.unpack
            for place, (index, value) in enumerate(zip(batch.indices, received, strict=True)):
                size = value.nbytes if type(value) is Packed else 0
                if type(value := _unpacked(value, unpack)) is Failure:
                    failures += 1
                    if self._queue.failed(rank, batch.part(place, place + 1), value.lost):
                        continue
                    value = value.error(index, label)
                    errors.append(value)
                nbytes += size
                indices.append(index)
                values.append(value)
        if failures < len(batch):
            for bad in self._queue.succeeded(rank, batch):
                self._retire(self._states[bad])
        batch.submission.deliver(Outcomes(indices, values, errors, label, start, end, nbytes))

    def _retire(self, worker: _WorkerState) -> None:
        self._backend.dismiss(worker.placement.rank)
        self._remove(worker)
        self.note(f"{worker.placement.label} is retired: jobs keep failing there, and succeed elsewhere")


def _unpacked(value: Any, unpack: Callable[[Packed], Any]) -> Any:
    try:
        return unpack(value) if type(value) is Packed else value
    except Exception as error:
        return Failure.of(error, "its result could not be unpickled")
