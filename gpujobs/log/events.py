"""Writing `events.jsonl`, whose size grows with the logarithm of a run's time and not with its jobs."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpujobs.errors import JobError
from gpujobs.log.stored import append_lines

EVENTS = "events.jsonl"
METRICS = "metrics.jsonl"
FORMAT = 1
MAX_TEXT = 4000
MAX_OF_A_KIND = 1000
MAX_EARLIER_BYTES = 8 << 20
FIRST_FAILURES, MAX_FAILURES = 50, 100
_FINEST = 0.01
_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+")


def timeline_bins(workers: int) -> int:
    """How finely a report draws each worker's time. Events need be no finer than that."""
    return min(400, max(50, 6400 // max(workers, 1)))


def _resolution(elapsed: float, workers: int) -> float:
    """The seconds of a worker's work that merge into one event."""
    return max(_FINEST, elapsed / timeline_bins(workers))


def cause_of(message: str) -> str:
    """What failures of one kind have in common: their words, without the numbers."""
    return _NUMBERS.sub("#", message[:300])


def shortened(text: str) -> str:
    """Cut the middle out of a long text, since a traceback's start and end say the most."""
    if len(text) <= MAX_TEXT:
        return text
    start, end = text[: MAX_TEXT // 4], text[-MAX_TEXT * 3 // 4 :]
    return f"{start}\n[{len(text) - MAX_TEXT:,} characters left out]\n{end}"


@dataclass
class WorkSpan:
    """A stretch of one worker's time, with the units that it ended and its seconds in each phase."""

    start: float
    end: float
    count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


class EventLog:
    """Collects events, which `take` and `write` move to the file. Only `write` is safe outside a lock."""

    def __init__(self, folder: Path, began: float, workers: int) -> None:
        self._path, self._began, self._workers = folder / EVENTS, began, workers
        self._spans: dict[str, WorkSpan] = {}
        self._kinds: Counter[str] = Counter()
        self._causes: set[str] = set()
        self._next_progress = 0.0
        self._longest_span = _FINEST
        self._lines: list[str] = []
        with suppress(OSError):
            if self._path.stat().st_size > MAX_EARLIER_BYTES:  # the events of earlier attempts have piled up
                self._path.write_bytes(b"")

    def add(self, kind: str, time: float, fields: dict[str, Any]) -> None:
        self._kinds[kind] += 1
        if self._kinds[kind] <= MAX_OF_A_KIND:
            short = {name: shortened(v) if isinstance(v, str) else v for name, v in fields.items()}
            self._append(kind, time=round(time, 4), **short)

    def failure(self, time: float, error: JobError, detail: str) -> None:
        """Past the first few, only a failure of a new kind is worth its traceback."""
        kept, cause = self._kinds["failure"], cause_of(error.reason)
        if kept < MAX_FAILURES and (cause not in self._causes or kept < FIRST_FAILURES):
            self._causes.add(cause)
            fields = {"index": error.index, "device": error.device, "error": str(error), "detail": detail}
            self.add("failure", time, {**fields, "reason": error.reason, "traceback": error.traceback})

    def work(self, worker: str, count: int, start: float, end: float, seconds: dict[str, float]) -> None:
        span = self._spans.get(worker)
        if span is None or end - span.start > self._longest_span:
            self._close_span(worker)
            self._longest_span = _resolution(end - self._began, self._workers)
            span = self._spans[worker] = WorkSpan(start, end)
        span.count += count
        span.start, span.end = min(span.start, start), max(span.end, end)
        for phase, value in seconds.items():
            span.seconds[phase] = span.seconds.get(phase, 0.0) + value

    def progress(self, time: float, done: int, failed: int) -> None:
        """Record the counts now and then, so that the report of a killed run knows how far it came."""
        if time >= self._next_progress:
            self._next_progress = time + _resolution(time - self._began, 1)
            self._append("progress", time=round(time, 4), done=done, failed=failed)

    def close_spans(self, now: float) -> None:
        """Close the spans that are too old for more work to be merged into them."""
        for worker, span in list(self._spans.items()):
            if now - span.start > self._longest_span:
                self._close_span(worker)

    def take(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines

    def write(self, lines: list[str]) -> None:
        if lines:
            # A full disk must be reported by the work that it stops, not by the log of that work.
            with suppress(OSError):
                append_lines(self._path, lines)

    def _close_span(self, worker: str) -> None:
        if span := self._spans.pop(worker, None):
            times = {"start": span.start, "end": span.end, **span.seconds}
            rounded = {name: round(float(seconds), 5) for name, seconds in times.items()}
            self._append("work", worker=worker, count=span.count, **rounded)

    def _append(self, kind: str, /, **fields: Any) -> None:
        self._lines.append(json.dumps({"event": kind, **fields}, separators=(",", ":"), default=str))
