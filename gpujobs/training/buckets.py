"""Summing gradients between GPUs in buckets, each as soon as the backward pass has filled it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpujobs.training.flat_buffer import FlatBuffer
from gpujobs.training.loss_scale import LossScale

BUCKET_BYTES = 16 << 20
"""Large enough for NCCL's full speed. The last bucket is summed after the pass, with nothing to hide it."""


def cut(sizes: Sequence[int], least: int) -> list[range]:
    """Runs of parameters, from the last to the first, which is about the order of their gradients."""
    buckets, stop, held = [], len(sizes), 0
    for start in reversed(range(len(sizes))):
        held += sizes[start]
        if held >= least or not start:
            buckets.append(range(start, stop))
            stop, held = start, 0
    return buckets


class Buckets:
    """Every rank sums every bucket, in one order. One with an unused parameter waits for `finish`."""

    def __init__(self, total: FlatBuffer, scale: LossScale, transport: Any) -> None:
        self._total, self._learner, self._scale, self._transport = total, total.learner, scale, transport
        sizes = [self._learner.flat_size(p)[0] * total.buffer.itemsize for p in self._learner.parameters()]
        self._buckets, self._count = cut(sizes, BUCKET_BYTES), len(sizes)
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket}
        self._missing: list[set[int]] = []
        """During a backward pass: for each bucket, the parameters whose gradients haven't come."""
        self._sums: list[Any] = []
        self._overlaps = len(self._buckets) > 1
        self._changed: list[Callable[[], bool]] = []
        if self._overlaps:
            self._learner.watch_gradients(self._arrived)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Around a backward pass."""
        self._missing = [set(bucket) for bucket in self._buckets] if self._overlaps else []
        try:
            yield
        finally:
            self._missing = []

    def finish(self) -> bool:
        """Sum the other buckets, and then the statistics.

        Returns whether a gradient changed after its bucket left, as a shared one does under checkpointing.
        """
        outdated, self._changed = any(changed() for changed in self._changed), []
        while len(self._sums) < len(self._buckets):
            self._send_next()
        if len(statistics := self._total.split(self._count)[1]):
            self._sums.append(self._transport.begin_sum(statistics))
        self._wait()
        return outdated

    def sum_again(self) -> None:
        """For all ranks, if any was outdated. From then on the sums follow the backward pass."""
        self._overlaps = False
        for _ in self._buckets:
            self._send_next()
        self._wait()

    def _arrived(self, index: int) -> None:
        if self._missing:
            self._missing[self._bucket_of[index]].discard(index)
            while len(self._sums) < len(self._buckets) and not self._missing[len(self._sums)]:
                self._changed.append(self._learner.mark_gradients(self._send_next()))

    def _send_next(self) -> slice:
        bucket = self._buckets[len(self._sums)]
        self._total.store(self._learner.gradients(sent := slice(bucket.start, bucket.stop)), bucket.start)
        self._scale.remove_from(part := self._total.part(bucket))
        self._sums.append(self._transport.begin_sum(part))
        return sent

    def _wait(self) -> None:
        while self._sums:
            self._sums.pop().wait()
