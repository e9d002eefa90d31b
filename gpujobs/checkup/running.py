"""Running checks in workers that see every GPU. Those of one framework share a worker, and go in turn."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby

from gpujobs.checkup.catalogue import Check
from gpujobs.checkup.verdicts import Entries, Skipped, Verdict, Wrong
from gpujobs.devices import Device, Placement, place
from gpujobs.devices.gpus import visible_gpus
from gpujobs.errors import GpujobsError
from gpujobs.scheduler.workers import process
from gpujobs.scheduler.workers.channel import Channel
from gpujobs.scheduler.workers.failures import Failure
from gpujobs.scheduler.workers.startup import CallerState

PATIENCE = 120.0
"""Seconds after which a check counts as hung, which is how a faulty link between GPUs often shows."""


def run_checks(checks: Sequence[Check]) -> list[Verdict]:
    """On every visible GPU, or else on two CPU workers."""
    gpus = [placement.gpu for placement in place(None if visible_gpus() else [0, 1]) if placement.gpu]
    entries: Entries = list(range(len(gpus))) or ["cpu", "cpu"]
    placement = Placement(0, Device(0, bool(gpus)), ",".join(gpus), threads=1)
    with tempfile.TemporaryDirectory(prefix="gpujobs-") as scratch:  # also for what a killed check leaves
        surroundings = CallerState(os.environ | {"TMPDIR": scratch})
        kinds = groupby(checks, lambda check: check.framework)
        lanes = [_Lane(deque(alike), entries, placement, surroundings) for _, alike in kinds]
        try:
            _drive(lanes)
        finally:
            process.stop([lane.worker for lane in lanes if lane.worker])
    return [verdict for lane in lanes for verdict in lane.verdicts]


def _drive(lanes: list["_Lane"]) -> None:
    for lane in lanes:
        lane.begin()
    while busy := {lane.worker: lane for lane in lanes if lane.checks and lane.worker}:
        first = min(lane.began for lane in busy.values())
        ready = process.wait(busy, first + PATIENCE - time.monotonic())
        for each, lane in busy.items():
            if each in ready:
                lane.conclude(*_answer(each))
            elif time.monotonic() >= lane.began + PATIENCE:
                lane.conclude("FAILED", f"it hung, and was stopped after {PATIENCE:g} s")


def _answer(checker: process.Worker) -> tuple[str, str]:
    try:
        result, detail = checker.recv()
    except EOFError:
        return "FAILED", f"its process {checker.reap()}"
    return result, detail


class _Lane:
    def __init__(
        self, checks: deque[Check], entries: Entries, placement: Placement, surroundings: CallerState
    ) -> None:
        self.checks, self._entries = checks, entries
        self._placement, self._surroundings = placement, surroundings
        self.worker: process.Worker | None = None
        self.verdicts: list[Verdict] = []

    def begin(self) -> None:
        self.began = time.monotonic()
        self.worker = self.worker or process.Worker(
            self._placement, _serve, (self._entries,), surroundings=self._surroundings
        )
        self.worker.send(self.checks[0])

    def conclude(self, result: str, detail: str) -> None:
        self.verdicts.append(
            Verdict(self.checks.popleft().name, result, detail, time.monotonic() - self.began)
        )
        if result == "FAILED" and self.worker:  # it may have spoiled its CUDA context
            self.worker.kill()
            self.worker = None
        if self.checks:
            self.begin()


def _serve(channel: Channel, entries: Entries) -> None:
    while check := channel.recv():
        try:
            answer = "ok", check(entries)
        except Skipped as reason:
            answer = "skipped", str(reason)
        except Exception as error:
            answer = (
                "FAILED",
                str(error) if isinstance(error, Wrong | GpujobsError) else Failure.of(error).reason,
            )
        channel.send(answer)
