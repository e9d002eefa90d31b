"""Many jobs for one function, read only as fast as the workers use them. This runs in the caller's thread."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from gpujobs.errors import InputError, JobError
from gpujobs.scheduler.jobs.engine import Engine, pack_function
from gpujobs.scheduler.jobs.job_queue import LARGEST_BATCH, JobBatch
from gpujobs.scheduler.jobs.submission import JobOptions, Outcomes, Submission
from gpujobs.scheduler.pickling import NUMBERS, is_plain, pack_job
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.waiting import LONGEST_WAIT

READ_AHEAD = 20_000
BATCHES_PER_WORKER = 2
ARGUMENT_BYTES = 128 << 20
"""Once unfinished jobs hold this many bytes, only as many are read as keep the workers busy."""
RESULT_BYTES = 1 << 30
"""`in_order` reads no further while this much in results waits for an earlier job."""
READING_SECONDS = 0.005


def collects_errors(on_error: Any) -> bool:
    if on_error not in ("raise", "collect"):
        raise InputError(f"on_error must be 'raise' or 'collect', not {on_error!r}")
    return bool(on_error == "collect")


def check_jobs(jobs: Any) -> None:
    iterable = isinstance(jobs, Iterable) or hasattr(jobs, "__getitem__")
    if not iterable or isinstance(jobs, str | bytes):
        raise InputError(f"jobs must be a list or another iterable of jobs, not {type(jobs).__name__}")


def is_fixed(jobs: Any) -> bool:
    """Whether the jobs all exist already. A generator might change an array between two jobs."""
    return type(jobs) in (list, tuple, range)


class JobReader(Submission):
    """Feeds numbered jobs to an engine, and hands out their outcomes."""

    def __init__(
        self,
        engine: Engine,
        function: Callable[..., Any],
        jobs: Iterable[tuple[int, Any]],
        options: JobOptions,
        fixed: bool,
    ) -> None:
        super().__init__(pack_function("the function", function, engine.shared), options, engine.script.now())
        self._engine, self._jobs = engine, iter(jobs)
        self._moment = object() if fixed else None
        self._arrived: SimpleQueue[Outcomes | BaseException] = SimpleQueue()
        self._read = self._unfinished = self._weight = 0
        self._weights: dict[int, int] = {}
        self._exhausted = self._cancelled = False
        self._reading_error: Exception | None = None
        self.deadline: float | None = None
        """The `time.monotonic()` after which waiting for an outcome raises `TimeoutError`."""

    def begin(self) -> bool:
        return not self._cancelled

    def deliver(self, outcomes: Outcomes) -> None:
        self._arrived.put(outcomes)

    def abort(self, error: BaseException) -> None:
        self._arrived.put(error)

    def cancel(self) -> bool:
        self._cancelled = True
        self.abort(CancelledError())
        return True

    def read_all(self) -> None:
        """Pass on every job now, so that they run whether or not anyone asks for the results."""
        try:
            while not self._exhausted:
                self._read_batch(LARGEST_BATCH)
        except KeyboardInterrupt:
            self._stop()
            raise
        if self._reading_error:
            self._withdraw()
            raise self._reading_error

    def _as_they_end(self, room: Callable[[], int] = lambda: READ_AHEAD) -> Iterator[Outcomes]:
        """Every job's outcome. `room` says how many more jobs may be read now."""
        while True:
            self._read_ahead(room)
            if not self._unfinished:
                break
            if outcomes := self._receive():
                yield outcomes
        if self._reading_error:
            raise self._reading_error

    def drain(self, take: Callable[[Outcomes], None], *, collect: bool = True) -> None:
        """Give `take` every outcome. After an error or a signal, it still gets those that had arrived."""
        try:
            for outcomes in self._as_they_end():
                take(outcomes)
                if outcomes.errors and not collect:
                    raise outcomes.errors[0].like_its_cause()
        finally:
            self._withdraw()
            while not self._arrived.empty():
                if isinstance(late := self._arrived.get(), Outcomes):
                    take(late)

    def in_order(self, collect: bool) -> Iterator[Any]:
        """The results of jobs numbered from 0. Once this ends, in whatever way, no more of them start."""
        early: dict[int, Any] = {}
        failed: dict[int, JobError] = {}
        sizes: dict[int, int] = {}
        wanted = held = 0

        def room() -> int:
            return READ_AHEAD - (self._read - wanted) if held < RESULT_BYTES else 0

        try:
            for outcomes in self._as_they_end(room):
                early.update(zip(outcomes.indices, outcomes.values, strict=True))
                if not collect:
                    failed.update((error.index, error) for error in outcomes.errors)
                if outcomes.nbytes:
                    sizes[outcomes.indices[-1]] = outcomes.nbytes
                    held += outcomes.nbytes
                while wanted in early:
                    if wanted in failed:
                        raise failed[wanted].like_its_cause()
                    if sizes:
                        held -= sizes.pop(wanted, 0)
                    yield early.pop(wanted)
                    wanted += 1
        except KeyboardInterrupt:
            self._stop()
            raise
        finally:
            self._withdraw()

    def _stop(self) -> None:
        """After Ctrl-C in a notebook the pool lives on, and these jobs would keep its cards."""
        self._engine.dispatcher.stop(lambda submission: submission is self)

    def _withdraw(self) -> None:
        if self._unfinished and not self._cancelled:
            self._cancelled = True
            self._engine.dispatcher.withdraw(self)

    def _receive(self) -> Outcomes | None:
        """None if it is time to look for signals, and for new workers, who would need jobs of their own."""
        left = self.deadline and max(0.0, self.deadline - time.monotonic())
        looks = left is None or left > LONGEST_WAIT
        try:
            outcomes = self._arrived.get(timeout=LONGEST_WAIT if looks else left)
        except Empty:
            if looks:
                return None
            raise TimeoutError from None
        if isinstance(outcomes, BaseException):
            raise outcomes
        self._unfinished -= len(outcomes.indices)
        if self._weights:
            self._weight -= sum(self._weights.pop(index, 0) for index in outcomes.indices)
        return outcomes

    def _read_ahead(self, room: Callable[[], int]) -> None:
        dispatcher = self._engine.dispatcher
        batches = BATCHES_PER_WORKER * max(1, len(dispatcher.workers), dispatcher.capacity) + dispatcher.ahead
        while not self._exhausted:
            size = self.batch_size if self._weight < ARGUMENT_BYTES else 1
            count = min(size, room())
            if count <= 0 or self._unfinished + count > batches * size:
                return
            # Reading may be slow, and results that have arrived must not wait for all of it.
            if self._read_batch(count) and not self._arrived.empty():
                return

    def _read_batch(self, count: int) -> bool:
        """Pass on up to `count` jobs, and say whether reading them took long."""
        indices: list[int] = []
        jobs: list[Any] = []
        deadline, read = time.monotonic() + READING_SECONDS, 0
        try:
            for read, (index, job) in enumerate(islice(self._jobs, count), 1):  # noqa: B007
                if type(job) in NUMBERS or is_plain(job) or (job := self._pack(index, job)):
                    indices.append(index)
                    jobs.append(job)
                if time.monotonic() > deadline or self._weight > ARGUMENT_BYTES:
                    break
            else:
                self._exhausted = read < count
        except Exception as error:  # raised in its turn, after the jobs before it
            self._exhausted, self._reading_error = True, error
        self._read += read
        self._unfinished += read
        if indices:
            self._engine.dispatcher.add(JobBatch(self, indices, jobs))
        return time.monotonic() > deadline

    def _pack(self, index: int, job: Any) -> Any:
        try:
            packed = pack_job(job, self._engine.shared, self._moment or object())
        except Exception as cause:
            error = Failure.of(cause, "its arguments could not be pickled").error(index, "")
            self.deliver(Outcomes([index], [error], [error]))
            return None
        self._weights[index] = packed.weight()
        self._weight += self._weights[index]
        return packed
