"""A submission: jobs that share a function and its options, and the place where their outcomes go."""

import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from dataclasses import dataclass
from typing import Any

from gpujobs.errors import JobError, check_positive, whole_number
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.script_state import ScriptState


@dataclass(frozen=True)
class JobOptions:
    timeout: float | None = None
    retries: int = 0
    seed: int | None = None
    light: bool = False
    """The job asks so little of a GPU that its success doesn't clear one on which others keep failing."""

    @classmethod
    def checked(cls, timeout: Any, retries: Any, seed: Any = None) -> "JobOptions":
        check_positive("timeout", timeout)
        return cls(
            None if timeout is None else float(timeout),
            whole_number("retries", retries, 0),
            None if seed is None else whole_number("seed", seed, 0),
        )


@dataclass(frozen=True)
class Outcomes:
    """Jobs that one worker has ended for good: none, if its time went into an attempt that will be repeated.

    A failed job's value is its error, which is also in `errors`.
    """

    indices: list[int]
    values: list[Any]
    errors: list[JobError]
    worker: str = ""
    start: float = 0.0
    end: float = 0.0
    nbytes: int = 0


@dataclass(frozen=True)
class Done:
    """A finished unit: its value, its worker's label, and two `time.time()` readings from that worker."""

    value: Any
    worker: str
    start: float
    end: float


class Submission(ABC):
    """The dispatcher's thread calls these methods."""

    def __init__(self, function: Packed, options: JobOptions, script: ScriptState | None) -> None:
        self.function, self.options, self.script = function, options, script
        self.batch_size = 1
        self.reports_each = False
        """Each job's outcome is sent before the next starts, so that none runs twice for another's sake."""

    @abstractmethod
    def begin(self) -> bool:
        """Some of its jobs are about to be handed out. False if they are no longer wanted."""

    def postpone(self) -> None:  # noqa: B027
        """Jobs that were handed out have come back without having run."""

    @abstractmethod
    def deliver(self, outcomes: Outcomes) -> None: ...

    @abstractmethod
    def abort(self, error: BaseException) -> None:
        """No more outcomes will come."""

    @abstractmethod
    def cancel(self) -> bool:
        """Give up the jobs that wait, if that is still possible."""


class _Future(Future[Any]):
    """A future whose cancellation reaches `wait` and `as_completed` at once, not when its turn comes."""

    def __init__(self) -> None:
        super().__init__()
        self._claiming = threading.Lock()
        self._wanted: bool | None = None

    def claim(self) -> bool:
        with self._claiming:
            if self._wanted is None:
                self._wanted = self.set_running_or_notify_cancel()
            return self._wanted

    def unclaim(self) -> None:
        """It waits again, and so can be cancelled. `Future` has no public way back."""
        with self._claiming, self._condition:
            if self.running():
                self._state, self._wanted = PENDING, None

    def cancel(self) -> bool:
        return super().cancel() and not self.claim()


class SingleJob(Submission):
    """One job, with a future for its value or, if `timed`, for its `Done`."""

    def __init__(
        self, function: Packed, options: JobOptions, script: ScriptState | None, timed: bool
    ) -> None:
        super().__init__(function, options, script)
        self.future = _Future()
        self._timed = timed

    def begin(self) -> bool:
        return self.future.claim()

    def postpone(self) -> None:
        self.future.unclaim()

    def deliver(self, outcomes: Outcomes) -> None:
        if not outcomes.values:
            return
        (value,) = outcomes.values
        if outcomes.errors:
            self.future.set_exception(value if self._timed else value.like_its_cause())
        elif self._timed:
            self.future.set_result(Done(value, outcomes.worker, outcomes.start, outcomes.end))
        else:
            self.future.set_result(value)

    def abort(self, error: BaseException) -> None:
        if self.begin() and not self.future.done():
            self.future.set_exception(error)

    def cancel(self) -> bool:
        return self.future.cancel()
