"""`ParameterServer`: asynchronous training on batches that the caller makes as it goes."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from gpujobs.devices import DeviceList
from gpujobs.devices.reservations import reserved
from gpujobs.errors import GpujobsError, InputError, JobError, whole_number
from gpujobs.kernels.frameworks.learner import learner_for
from gpujobs.scheduler.workers.process import GRACE
from gpujobs.text import note
from gpujobs.training import metrics
from gpujobs.training.asynchronous.launcher import AsyncLauncher
from gpujobs.training.batches import Batch, conformed, parse_whole
from gpujobs.training.launchers.base import TICK, ReplicasLost, check_loss
from gpujobs.training.messages import Export, ReplicaSpec, Reply, Step


@dataclass(frozen=True)
class ServerStats:
    """What a `ParameterServer` has done so far."""

    submitted: int = 0
    """Batches that were taken."""
    dropped: int = 0
    updates: int = 0
    samples: int = 0
    loss: float = math.nan
    """That of the latest update's batch."""
    mean_staleness: float = 0.0
    max_staleness: int = 0


class ParameterServer:
    """Trains `model` on all the devices from the batches given to `submit`, while the caller makes more.

    Args:
        model: a PyTorch module or Chainer link. `fetch` and `close` load the trained weights into it.
        template: a batch that sets the shapes and types of all others, which may have fewer rows.
        loss: as in `train_multi`, for batches of the form `(x, y)`.
        on_start: `on_start(device)` runs once in each worker that computes gradients.
        on_batch: `on_batch(model, batch)` gives the loss of a batch of any form, in place of `loss`. With
            `on_start`, it gets what that returned as a third argument.
        when_busy: whether a batch should `"wait"` or be `"drop"`ped when no device is free.
        max_staleness: the most updates that may pass while a gradient is computed; four for each device.
    """

    def __init__(
        self,
        model: Any,
        template: Any,
        device_list: DeviceList = None,
        *,
        optimizer: Any = None,
        loss: Callable[[Any, Any], Any] | None = None,
        penalty: Callable[[Any], Any] | None = None,
        on_start: Callable[..., Any] | None = None,
        on_batch: Callable[..., Any] | None = None,
        when_busy: str = "wait",
        max_staleness: int | None = None,
        microbatch: int | None = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        seed: int = 0,
        threads: int | None = None,
    ) -> None:
        if when_busy not in ("wait", "drop"):
            raise InputError(f"when_busy must be 'wait' or 'drop', not {when_busy!r}")
        if loss is not None and on_batch is not None:
            raise InputError("on_batch gives the loss itself, so leave loss out")
        self._learner = learner_for(model, optimizer)
        self._spec = ReplicaSpec(
            self._learner,
            loss,
            penalty,
            strategy="async",
            microbatch=microbatch,
            clip_norm=clip_norm,
            precision=precision,
            seed=whole_number("seed", seed, least=0),
            on_start=on_start,
            on_batch=on_batch,
        )
        self._parse_divided = self._spec.parser()
        self._template = self._parse(template)
        if self._template.note:
            note(self._template.note)
        self._learner.switch_optimizer(training=True)
        if not self._spec.on_batch:
            self._learner.size_lazy_parts(self._template.pieces(1, 2)[0].x)
        elif names := self._learner.unsized():
            raise InputError(f"{names[0]} has no size yet; run the model once, or give its layer one")
        self._waits, self._stats, self._fetched = when_busy == "wait", ServerStats(), 0
        self._lock = threading.RLock()
        with ExitStack() as stack:
            placements = stack.enter_context(reserved(device_list, threads=threads))
            self._launcher = AsyncLauncher(placements, max_staleness)
            stack.callback(self._launcher.close, 0)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        with self._running():
            self._launcher.start(self._spec, {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
            return
        try:
            with suppress(GpujobsError), self._running():  # the producer's error costs no finished update
                self._take_state()
        finally:
            self._finalizer()

    def submit(self, batch: Any) -> bool:
        """Copy a batch to a free device, which makes one update from it. Returns False if it was dropped."""
        rows = conformed(self._parse(batch), self._template)
        with self._running():
            self._listen(until=lambda: self._launcher.busy < self._launcher.depth or not self._waits)
            stats = self._stats
            if self._launcher.busy == self._launcher.depth:
                self._stats = replace(stats, dropped=stats.dropped + 1)
                return False
            pieces = rows.pieces(1, self._spec.microbatch, self._learner.least_piece())
            self._launcher.send(Step(stats.submitted, pieces, len(pieces), self._learner.settings()))
            self._stats = replace(stats, submitted=stats.submitted + 1)
            return True

    def fetch(self) -> int:
        """Load the newest weights into the model, and return the number of updates that are in them."""
        with self._running():
            self._listen()
            if self._fetched != self._stats.updates:
                self._fetched = self._launcher.fetch()
                self._listen()
            return self._fetched

    def wait(self) -> None:
        """Wait until every batch that was taken has made its update."""
        with self._running():
            self._listen(until=lambda: not self._launcher.busy)

    @property
    def stats(self) -> ServerStats:
        with self._lock:
            if self._finalizer.alive:
                with self._running():
                    self._listen()
            return self._stats

    def close(self) -> None:
        """Finish the batches under way, put the result in the model and optimizer, and end the processes."""
        with self._lock:
            if self._finalizer.alive:
                self.wait()
                with self._running():
                    self._take_state()
                    self._launcher.close(GRACE)
                self._finalizer()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock:
            if not self._finalizer.alive:
                raise InputError("this ParameterServer is closed; make a new one from the model")
            try:
                yield
            except ReplicasLost as lost:
                self._finalizer()
                raise JobError(f"{lost}; the model holds the weights that were last fetched") from None
            except Exception:
                self._finalizer()
                raise

    def _parse(self, batch: Any) -> Batch:
        to_host = self._learner.to_host
        rows = parse_whole(batch, to_host) if self._spec.on_batch else self._parse_divided(batch)
        if not rows.samples:
            raise InputError("a batch needs at least one sample")
        return rows

    def _listen(self, until: Callable[[], bool] = lambda: True) -> None:
        timeout = 0.0
        while True:
            self._launcher.listen(timeout)
            while self._launcher.answers:
                self._count(self._launcher.answers.popleft())
            if until():
                return
            timeout = TICK

    def _count(self, reply: Reply) -> None:
        assert reply.staleness is not None
        check_loss(reply, self._launcher.placements)
        stats = self._stats
        self._stats = replace(
            stats,
            updates=stats.updates + 1,
            samples=stats.samples + reply.samples,
            loss=metrics.means_of(reply.in_order())["loss"],
            mean_staleness=(stats.mean_staleness * stats.updates + reply.staleness) / (stats.updates + 1),
            max_staleness=max(stats.max_staleness, reply.staleness),
        )

    def _take_state(self) -> None:
        self._launcher.send(Export())
        while (reply := self._launcher.receive()).state is None:
            self._count(reply)
        self._learner.load_state(reply.state)
