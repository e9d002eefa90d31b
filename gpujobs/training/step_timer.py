"""Where a rank's time goes: reading its batch, computing, or waiting for and exchanging with the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpujobs.training.messages import Score, Step, Work


class StepTimer:
    def __init__(self, rank: int) -> None:
        self._rank, self._exchanged = rank, 0.0
        self._began = self._ended = time.time()

    def start(self) -> None:
        self._began, self._exchanged = time.time(), 0.0

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        began = time.time()
        try:
            yield
        finally:
            self._exchanged += time.time() - began

    def stop(self, message: Step | Score) -> Work:
        """The pause before the message counts as reading, as far as the loader was at work on its batch."""
        read = max(0.0, min(message.loading, self._began - self._ended))
        self._ended = time.time()
        compute = max(0.0, self._ended - self._began - self._exchanged)
        pieces = [piece.index for piece in message.pieces]
        return Work(self._rank, pieces, self._began - read, read, compute, self._exchanged)
