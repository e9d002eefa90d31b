"""Runs that take any time at once: the real tracker, on a clock that the test sets."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from gpujobs.errors import JobError
from gpujobs.log import tracker as tracker_module
from gpujobs.log.report.read_events import read_attempts
from gpujobs.log.rundir import open_run
from gpujobs.log.status import read_status
from gpujobs.log.tracker import Tracker

RUN = Path("log/run")
ZERO = 1.8e9


@contextmanager
def tracked(kind="jobs", label="f", *, path=RUN, at=0.0, workers=("a", "b"), total=None, **options):
    """A tracker with `piece`, which credits work between two offsets in seconds and moves the clock on."""
    clock = SimpleNamespace(now=ZERO + at, time=lambda: clock.now)

    def piece(worker, start, end, count=1, **seconds):
        clock.now = max(clock.now, ZERO + end)
        tracker.work(worker, count, ZERO + start, ZERO + end, **seconds)
        tracker.advance(count)

    with mock.patch.object(tracker_module, "time", clock), open_run(path, kind) as run:
        run = replace(run, opened=clock.now)
        with Tracker(run, label, total=total, unit="jobs", workers=workers, **options) as tracker:
            tracker.piece, tracker.clock = piece, clock
            yield tracker


def failed(index, reason, traceback="", device="a"):
    error = JobError(f"job {index} failed: {reason}", index, device, traceback)
    error.reason = reason
    return error


def events(kind=None):
    found = [json.loads(line) for line in (RUN / "events.jsonl").read_text().splitlines()]
    return [event for event in found if kind in (None, event["event"])]


def attempts():
    return read_attempts(RUN, read_status(RUN), 10)
