"""What the caller, the gradient workers and the server tell each other."""

from dataclasses import dataclass
from typing import Any

from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.training.flat_buffer import FlatBuffer
from gpujobs.training.messages import Step, Work
from gpujobs.training.piece_results import PieceResult


@dataclass(frozen=True)
class Connection:
    """Caller to server: a connection to this rank's new process follows."""

    rank: int


@dataclass(frozen=True)
class WorkerReady:
    """Worker to caller. It goes through the server, to arrive after any reply of the rank's last process."""


@dataclass(frozen=True)
class Pull:
    """To the server: put the newest weights in the sender's buffer. `for_update` promises a `Push`."""

    for_update: bool = False


@dataclass(frozen=True)
class Pulled:
    """The answer to a `Pull`, with the state that is not arrays."""

    version: int
    counters: list[Any]
    loss_scale: tuple[float, int] | None
    numbers: dict[tuple[Any, ...], Any]


@dataclass(frozen=True)
class Push:
    """Worker to server: the gradient for this step is in the sender's shared buffer."""

    step: Step
    results: dict[int, PieceResult]
    work: Work
    note: str


class SharedWeights(FlatBuffer):
    """Shared memory with the shape of a model's changing arrays. Without a segment, it makes one."""

    def __init__(self, learner: Learner, segment: Segment | None = None) -> None:
        def allocate(count: int, dtype: str) -> Any:
            self.segment = segment or Segment(count * (8 if dtype == "float64" else 4))
            return self.segment.array(count, dtype)

        super().__init__(learner, learner.arrays(), allocate)

    def load(self, pulled: Pulled) -> None:
        """Give the learner the weights that were put here."""
        self.load_into(self.learner.arrays())
        self.learner.set_counters(pulled.counters)
