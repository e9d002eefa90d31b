"""Notices between ranks. Those from one sender arrive in order, and its farewell comes last."""

from abc import ABC, abstractmethod
from collections import deque

from gpujobs.errors import CollectiveError

NOTICE, FAREWELL = 0, 1


class RankGone(CollectiveError):
    """A rank that was waited for has returned, failed or died. The fault, if there is one, is that rank's."""


class Mailbox(ABC):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.farewells: dict[int, bytes] = {}
        """The last words of the ranks that have left."""
        self._unread: list[deque[bytes]] = [deque() for _ in range(size)]

    def post(self, rank: int, notice: bytes) -> None:
        self._send(rank, NOTICE, notice)

    def take(self, sender: int) -> bytes:
        """Wait for a rank's next notice."""
        while not self._unread[sender]:
            if sender in self.farewells:
                raise RankGone(f"rank {sender} has left")
            self._receive()
        return self._unread[sender].popleft()

    def take_any(self) -> tuple[int, bytes]:
        """Wait for the next notice of whichever rank, and say whose it is."""
        while not any(self._unread):
            self._receive()
        sender = next(rank for rank, notices in enumerate(self._unread) if notices)
        return sender, self._unread[sender].popleft()

    def leave(self, last_words: bytes = b"") -> None:
        """Tell the others not to wait for this rank."""
        for rank in range(self.size):
            if rank != self.rank:
                self._send(rank, FAREWELL, last_words)

    def _file(self, sender: int, kind: int, message: bytes) -> None:
        if kind == FAREWELL:
            self.farewells[sender] = message
        else:
            self._unread[sender].append(message)

    @abstractmethod
    def _send(self, rank: int, kind: int, message: bytes) -> None: ...

    @abstractmethod
    def _receive(self) -> None:
        """Wait until something has arrived, and file it."""
