"""What the caller, the optimizer processes and the server tell each other."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.training.flat_buffer import FlatBuffer
from gpujobs.training.messages import Step, Work
from gpujobs.training.replica import PieceResult


@dataclass(frozen=True)
class Connection:
    """Caller to server: a connection to this rank's new process follows."""

    rank: int


@dataclass(frozen=True)
class WorkerReady:
    """Optimizer process to caller, through the server. Nothing more will come from its predecessor."""


@dataclass(frozen=True)
class Pull:
    """To the server: put the newest weights on my shelf. `for_update` promises a `Push`."""

    for_update: bool = False


@dataclass(frozen=True)
class Pulled:
    """The answer to a `Pull`, with the state that is not arrays."""

    version: int
    counters: list[Any]
    loss_scale: tuple[float, int] | None


@dataclass(frozen=True)
class Push:
    """Optimizer process to server: the gradient for this step is on my shelf."""

    step: Step
    outcomes: dict[int, PieceResult]
    work: Work


class SharedWeights(FlatBuffer):
    """Shared memory with the shape of a model's changing arrays. Without a segment, it makes one."""

    def __init__(self, learner: Learner, segment: Segment | None = None) -> None:
        def allocate(count: int, dtype: str) -> Any:
            self.segment = segment or Segment(count * (8 if dtype == "float64" else 4))
            return self.segment.array(count, dtype)

        super().__init__(learner, learner.arrays(), allocate)

    def hand_over(self, pulled: Pulled) -> None:
        """Give the learner the weights that were put here."""
        self.load_into(self.learner.arrays())
        self.learner.set_counters(pulled.counters)


def send_connection(channel: Channel, end: socket.socket) -> None:
    """Pass one end of a `Channel.pair()` to another process, and close it here."""
    with end, _borrowed(channel) as connection:
        socket.send_fds(connection, [b"c"], [end.fileno()], socket.MSG_NOSIGNAL)


def receive_connection(channel: Channel) -> Channel:
    with _borrowed(channel) as connection:
        fds = socket.recv_fds(connection, 1, 1)[1]
    if not fds:
        raise EOFError
    os.set_inheritable(fds[0], False)
    return Channel(socket.socket(fileno=fds[0]))


def _borrowed(channel: Channel) -> socket.socket:
    connection = socket.socket(fileno=os.dup(channel.fileno()))
    connection.setblocking(True)  # whatever socket.setdefaulttimeout() says
    return connection
