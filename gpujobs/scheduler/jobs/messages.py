"""What the dispatcher and its workers tell each other, on one machine or through a cluster.

They are named tuples because those are quicker to define than dataclasses, which every start waits for.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gpujobs.devices import Placement
from gpujobs.scheduler.pickling import Packed
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.log_records import Logged
from gpujobs.scheduler.workers.script_state import ScriptState


class RunJobs(NamedTuple):
    function: Packed | None
    """None if the worker has it already, from its previous batch."""
    indices: list[int]
    jobs: list[Any]
    timeout: float | None
    seed: int | None
    script: ScriptState | None = None
    """None if the worker follows it already."""
    rank: int = -1
    reports_each: bool = False
    serial: int = 0


class Remark(str):
    """Something for the user, who hears it once from a pool."""


class Joined(NamedTuple):
    placement: Placement


class Ready:
    """A new process has run its setup and waits for jobs."""


class JobResults(NamedTuple):
    """The next outcomes of a batch: each a plain value, a `Packed` one or a `Failure`."""

    values: list[Any]
    start: float
    end: float
    returned: int = 0
    """This many jobs at the end of the batch won't be started."""
    last: bool = False
    restarting: bool = False
    """The process is being replaced, so wait for `Ready`."""
    serial: int | None = None
    """The batch's number. None stands for the first that the worker has."""
    held: float = 0.0
    """On a cluster, the seconds since the batch reached its worker."""


class Unstarted(NamedTuple):
    """Batches that waited at a cluster's worker come back whole."""

    serials: list[int]
    restarting: bool


class Lost(NamedTuple):
    """The process has ended, at `position` in its batch if it had one. Another is being started."""

    position: int | None
    """None where nobody can tell: the first job that has not been reported then counts as failed."""
    failure: Failure
    serial: int | None = None


class Left(NamedTuple):
    """The worker is gone for good: it can't start (`failure`), or it has left its cluster or its card."""

    failure: Failure | None = None


Event = Joined | Ready | JobResults | Unstarted | Lost | Left | Logged | Remark


class Backend(Protocol):
    """The workers behind a dispatcher, by rank. Other threads may call only `wake` and `require`."""

    local: bool
    """If not, a worker may be sent further batches while it runs one."""
    placements: list[Placement]
    """The workers that it begins with."""
    capacity: int
    """The most that it can have, or zero where nobody knows."""

    def poll(self, unserved: int = 0) -> list[tuple[int, Event]]:
        """Wait until something has happened, or for `wake`. So many jobs have no worker in sight."""

    def admits(self, rank: int) -> bool:
        """Whether an idle worker may have more jobs. If not, it is about to leave."""

    def interrupt(self, batches: Mapping[int, list[int]]) -> None:
        """End these batches, by rank and serial number, now. Each of their workers then says `Ready`."""

    def recall(self, rank: int) -> None:
        """Have a worker give back the batches that it has not started."""

    def require(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        """Leave out the workers that see other files there than the caller, or none."""

    def wake(self) -> None: ...

    def send(self, rank: int, message: RunJobs) -> None: ...

    def dismiss(self, rank: int) -> None: ...

    def close(self) -> None:
        """End every worker; those that are busy, at once."""


def arguments_of(job: Any) -> list[Any]:
    return [*job.values()] if type(job) is dict else [*job] if type(job) in (tuple, list) else [job]
