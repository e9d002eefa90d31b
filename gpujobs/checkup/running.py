"""Running checks in workers that see every GPU. Those of one framework share a worker, and go in turn."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from gpujobs.checkup.catalogue import Check, CheckOutcome, Devices, Skipped, WrongAnswer
from gpujobs.devices import Device, Placement, place
from gpujobs.devices.gpus import visible_gpus
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.process import Worker, receive, stop
from gpujobs.scheduler.workers.startup import CallerState

TIME_LIMIT = 120.0
"""Seconds after which a check counts as hung, which is how a faulty link between GPUs often shows."""


def run_checks(checks: Sequence[Check]) -> list[CheckOutcome]:
    """On every visible GPU, or else on two CPU workers."""
    gpus = [placement.gpu for placement in place(None if visible_gpus() else [0, 1]) if placement.gpu]
    devices: Devices = list(range(len(gpus))) or ["cpu", "cpu"]
    placement = Placement(0, Device(0, bool(gpus)), ",".join(gpus), threads=1)
    with tempfile.TemporaryDirectory(prefix="gpujobs-") as scratch:  # also for what a killed check leaves
        caller = CallerState(os.environ | {"TMPDIR": scratch})
        start = partial(Worker, placement, _serve, (devices,), caller=caller)
        by_framework = groupby(checks, lambda check: check.framework)
        queues = [_CheckQueue(deque(alike), start) for _, alike in by_framework]
        try:
            _run_all(queues)
        finally:
            stop(queue.worker for queue in queues if queue.worker)
    return [outcome for queue in queues for outcome in queue.outcomes]


class _CheckQueue:
    """The checks that share a worker."""

    def __init__(self, checks: deque[Check], start_worker: Callable[[], Worker]) -> None:
        self.checks, self._start_worker = checks, start_worker
        self.worker: Worker | None = None
        self.outcomes: list[CheckOutcome] = []

    def begin(self) -> None:
        self.began = time.monotonic()
        self.worker = self.worker or self._start_worker()
        self.worker.send(self.checks[0])

    def conclude(self, result: str, detail: str) -> None:
        name = self.checks.popleft().name
        self.outcomes.append(CheckOutcome(name, result, detail, time.monotonic() - self.began))
        if result == "FAILED" and self.worker:  # its CUDA context may be unusable
            self.worker.kill()
            self.worker = None
        if self.checks:
            self.begin()


def _run_all(queues: list[_CheckQueue]) -> None:
    for queue in queues:
        queue.begin()
    while busy := {queue.worker: queue for queue in queues if queue.checks and queue.worker}:
        first = min(queue.began for queue in busy.values())
        for worker, answer in receive(busy, first + TIME_LIMIT - time.monotonic()):
            busy[worker].conclude(*(("FAILED", f"its process {answer}") if worker.death else answer))
        for queue in busy.values():
            if queue.checks and time.monotonic() >= queue.began + TIME_LIMIT:
                queue.conclude("FAILED", f"it hung, and was stopped after {TIME_LIMIT:g} s")


def _serve(channel: Channel, devices: Devices) -> None:
    while check := channel.recv():
        try:
            answer = "ok", check(devices)
        except Skipped as reason:
            answer = "skipped", str(reason)
        except Exception as error:
            ours = isinstance(error, WrongAnswer | GpujobsError)
            answer = "FAILED", str(error) if ours else Failure.of(error).reason
        channel.send(answer)
