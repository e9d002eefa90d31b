"""What the dispatcher and its workers tell each other, on one machine or through a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from gpujobs.devices import Placement
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.failures import Failure


@dataclass(frozen=True)
class JobFunction:
    """How to run the jobs of one series."""

    function: Callable[..., Any]
    seed: int | None = None


@dataclass(frozen=True)
class RunJobs:
    """A batch of jobs for one worker."""

    recipe: Packed | None
    """None means the same as in the previous order."""
    indices: list[int]
    jobs: list[Any]
    timeout: float | None


@dataclass(frozen=True)
class Joined:
    placement: Placement


@dataclass(frozen=True)
class Ready:
    """A new process has run its setup and waits for orders."""


@dataclass(frozen=True)
class JobResults:
    """The next outcomes of an order: each a plain value, a `Packed` one or a `Failure`."""

    values: list[Any]
    start: float
    end: float
    returned: int = 0
    """This many jobs at the end of the order won't be started."""
    last: bool = False
    spoiled: bool = False
    """The process is being replaced, so wait for `Ready`."""


@dataclass(frozen=True)
class Lost:
    """The process has ended, at `position` in its order if it had one. Another is being started."""

    position: int | None
    """None where nobody can tell: the first job that has not been reported then takes the blame."""
    failure: Failure


@dataclass(frozen=True)
class Left:
    """The worker is gone for good: it can't start (`failure`), or it has left the cluster."""

    failure: Failure | None = None


Event = Joined | Ready | JobResults | Lost | Left


class Backend(Protocol):
    """The workers behind a dispatcher, by rank. Only `wake` may be called from another thread."""

    local: bool
    placements: list[Placement]
    """The workers that it begins with."""

    def poll(self) -> list[tuple[int, Event]]:
        """Wait until something has happened, or for `wake`."""

    def wake(self) -> None: ...

    def send(self, rank: int, order: RunJobs) -> None: ...

    def dismiss(self, rank: int) -> None: ...

    def close(self) -> None:
        """End every worker; those that are busy, at once."""
