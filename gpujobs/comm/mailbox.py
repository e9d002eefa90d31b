"""Small messages between ranks. Those from one sender arrive in order, and its exit message comes last."""

import pickle
from abc import ABC, abstractmethod
from collections import deque

from gpujobs.errors import CollectiveError

DATA, EXIT, PROBE = 0, 1, 2
Wait = tuple[int, int, int]
"""Who waits, for whom, and how many messages it has had from that rank."""


class RankGone(CollectiveError):
    """A rank that was waited for has returned, failed or died. The fault, if there is one, is that rank's."""


class Mailbox(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.exits: dict[int, bytes] = {}
        """The exit message of each rank that has left."""
        self._unread: list[deque[bytes]] = [deque() for _ in range(size)]
        self._posted, self._arrived = [0] * size, [0] * size
        self._probes: deque[bytes] = deque()

    def post(self, rank: int, message: bytes) -> None:
        self._posted[rank] += 1
        self._send(rank, DATA, message)

    def take(self, sender: int, *, probe: bool = False) -> bytes:
        """Wait for a rank's next message. With `probe`, a circle of waiting ranks is an error."""
        wait = (self.rank, sender, self._arrived[sender])
        if probe and not self._unread[sender]:
            self._send(sender, PROBE, pickle.dumps([wait]))
        while not self._unread[sender]:
            if sender in self.exits:
                raise RankGone(f"rank {sender} has left")
            if self._probes:
                self._forward_probe(pickle.loads(self._probes.popleft()), wait)
            else:
                self._receive()
        return self._unread[sender].popleft()

    def _forward_probe(self, chain: list[Wait], own: Wait) -> None:
        """Forward a probe to the rank that this one waits for, unless a message under way will end a wait.

        A probe that comes back to its first sender has gone round a cycle of waits, which is a deadlock.
        """
        waiter, _, arrived = chain[-1]
        if self._posted[waiter] != arrived:
            return
        ranks = [rank for rank, _, _ in chain]
        if chain[0] == own:
            circle = ", which waits for ".join(f"rank {rank}" for rank in (*ranks[1:], self.rank))
            raise CollectiveError(f"rank {self.rank} waits for {circle}; use the groups in one order on all")
        if self.rank not in ranks:
            self._send(own[1], PROBE, pickle.dumps([*chain, own]))

    def leave(self, message: bytes = b"") -> None:
        """Tell the others not to wait for this rank."""
        for rank in range(self.size):
            if rank != self.rank:
                self._send(rank, EXIT, message)

    def _store(self, sender: int, kind: int, message: bytes) -> None:
        if kind == EXIT:
            self.exits[sender] = message
        elif kind == PROBE:
            self._probes.append(message)
        else:
            self._arrived[sender] += 1
            self._unread[sender].append(message)

    @abstractmethod
    def _send(self, rank: int, kind: int, message: bytes) -> None: ...

    @abstractmethod
    def _receive(self) -> None:
        """Wait until something has arrived, and pass it to `_store`."""
