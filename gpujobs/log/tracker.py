"""What every kind of run reports as it goes: events, a status file, progress, and a closing summary."""

import json
import os
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from gpujobs.errors import JobError
from gpujobs.log.files import write_json
from gpujobs.log.progress import Progress, duration, note
from gpujobs.log.rundir import RunDir

EVENTS = "events.jsonl"
STATUS = "status.json"
STATUS_INTERVAL = 1.0
MERGE_SPAN = 0.25
"""A worker's short pieces of work merge into one event of this many seconds, which bounds the file."""


@dataclass
class _Span:
    start: float
    end: float
    count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, count: int, end: float, seconds: dict[str, float]) -> None:
        self.count += count
        self.end = max(self.end, end)
        for phase, value in seconds.items():
            self.seconds[phase] = self.seconds.get(phase, 0.0) + value


class Tracker:
    """Follows one run, as a context manager. Any thread may report to it.

    `unit` is the plural noun that `total` and `done` count. `show` turns on the progress display and
    the summary. Events and status are written only into a run directory that will be kept.
    """

    def __init__(
        self,
        run: RunDir | None,
        label: str,
        *,
        total: int | None,
        unit: str,
        workers: Sequence[str],
        done: int = 0,
        show: bool | None = None,
    ) -> None:
        self._folder: Path | None = None if run is None or run.temporary else run.path
        self._label, self._total, self._unit, self._show = label, total, unit, bool(show)
        self.done, self.failed = done, 0
        self._started = time.time()
        self._counts = Counter(dict.fromkeys(workers, 0))
        self._busy: dict[str, float] = {}
        self._spans: dict[str, _Span] = {}
        self._next_status = 0.0
        self._lock = threading.RLock()
        self._progress = Progress(label, total, unit, done) if show else None

    def __enter__(self) -> Self:
        self.event(
            "start",
            label=self._label,
            total=self._total,
            done=self.done,
            unit=self._unit,
            workers=list(self._counts),
        )
        self._write_status("running")
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        state = "stopped" if stopped else "failed" if error or self.failed else "done"
        with self._lock:
            for worker in list(self._spans):
                self._flush(worker)
            self.event("end", state=state, error="" if stopped or not error else str(error))
            self._write_status(state)
            if self._progress:
                self._progress.close()
            if self._show and error is None:
                print(self.summary(), file=sys.stderr, flush=True)

    def work(self, worker: str, count: int, start: float, end: float, **seconds: float) -> None:
        """Credit a worker with `count` units between two `time.time()` readings.

        `seconds` divides the time into `read`, `compute` and `write`; without it, all is `compute`.
        """
        with self._lock:
            self._counts[worker] += count
            self._busy[worker] = self._busy.get(worker, 0.0) + end - start
            if worker in self._spans and end - self._spans[worker].start > MERGE_SPAN:
                self._flush(worker)
            span = self._spans.setdefault(worker, _Span(start, end))
            span.add(count, end, seconds or {"compute": end - start})

    def advance(self, count: int = 1, detail: str = "") -> None:
        """Count `count` more of the total as over. `detail`, such as a loss, is shown beside the bar."""
        with self._lock:
            self.done += count
            if self._progress:
                self._progress.update(self.done, detail)
            if self._folder and time.monotonic() >= self._next_status:
                self._write_status("running")

    def failure(self, error: JobError) -> None:
        """Record a unit that failed for good."""
        with self._lock:
            self.failed += 1
            self.event(
                "failure", index=error.index, device=error.device, error=str(error), traceback=error.traceback
            )

    def note(self, text: str) -> None:
        """Say something on stderr, even in a quiet run, and keep it with the events."""
        note(text)
        self.event("note", text=text)

    def event(self, kind: str, /, **fields: Any) -> None:
        if self._folder:
            line = json.dumps({"event": kind, "time": round(time.time(), 4), **fields})
            # A full disk must be reported by the work that it stops, not by the diary of that work.
            with self._lock, suppress(OSError), open(self._folder / EVENTS, "a", encoding="utf-8") as file:
                file.write(line + "\n")

    def summary(self) -> str:
        elapsed = max(time.time() - self._started, 1e-6)
        width = max(map(len, self._counts), default=0)
        digits = len(f"{max(self._counts.values(), default=0):,}")
        lines = [f"{self._label}: finished in {duration(elapsed)}"]
        for worker, count in self._counts.items():
            share = min(1.0, self._busy.get(worker, 0.0) / elapsed)
            lines.append(f"  {worker:<{width}}  {count:>{digits},} {self._unit}, busy {share:.0%}")
        return "\n".join(lines)

    def _flush(self, worker: str) -> None:
        span = self._spans.pop(worker)
        times = {
            name: round(t, 4) for name, t in {"start": span.start, "end": span.end, **span.seconds}.items()
        }
        self.event("work", worker=worker, count=span.count, **times)

    def _write_status(self, state: str) -> None:
        self._next_status = time.monotonic() + STATUS_INTERVAL
        if self._folder:
            status = {
                "state": state,
                "label": self._label,
                "done": self.done,
                "failed": self.failed,
                "total": self._total,
                "unit": self._unit,
                "started": self._started,
                "updated": time.time(),
                "host": socket.gethostname(),
                "pid": os.getpid(),
            }
            with suppress(OSError):
                write_json(self._folder / STATUS, status)
