"""What every kind of run reports as it goes: events, a status file, progress, and a closing summary."""

import math
import os
import shlex
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from gpujobs.errors import GpujobsError, JobError
from gpujobs.log.events import FORMAT, EventLog, shortened
from gpujobs.log.progress import Progress
from gpujobs.log.rundir import RunDir
from gpujobs.log.status import Status
from gpujobs.text import counted, duration, note, printable

WRITE_INTERVAL = 1.0
HEARTBEAT_INTERVAL = 10.0
"""An unchanged status is written this often, which shows other hosts that the run is alive."""


class Tracker:
    """Follows one run, as a context manager. Any thread may report to it.

    `unit` is the plural noun that `total` and `done` count. `show` turns on the progress display and
    the summary. Events and status are written only into a run directory that will be kept, and by a
    thread of their own, so that a slow disk never holds up the caller.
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
        self._run = None if run is None or run.temporary else run
        self._label, self._unit, self.show = label, unit, bool(show)
        self.total, self.done, self.failed = total, int(done), 0
        self._detail, self._started = "", time.time()
        self._opened = min(self._started, run.opened) if run else self._started
        self._counts = Counter(dict.fromkeys(workers, 0))
        self._busy: dict[str, float] = {}
        self._events = EventLog(self._run.path, self._started, len(workers)) if self._run else None
        self._written = Status(
            "starting",
            run.kind if run else "",
            shortened(label),
            unit,
            total=None if total is None else int(total),
            reused=self.done,
            workers=len(workers),
            started=self._started,
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self._lock, self._over = threading.RLock(), threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="gpujobs-tracker", daemon=True)
        self._progress = Progress(label, total, unit, self.done) if show else None

    def __enter__(self) -> Self:
        if self._run:
            self.event(
                "start",
                format=FORMAT,
                kind=self._run.kind,
                label=self._label,
                total=self._written.total,
                done=self.done,
                unit=self._unit,
                workers=list(self._counts),
                opened=round(self._run.opened, 4),
                host=self._written.host,
                command=_command(),
            )
            self._write("running")
            try:
                self._writer.start()
            except BaseException:  # Ctrl-C while this waits for the thread, which nobody could stop later
                self._over.set()
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._progress:
            self._progress.close()
        if self._events:
            self._over.set()
            self._writer.join()
            self._record_end(self._events, error)
        if self.show and error is None:
            print(self.summary(), file=sys.stderr, flush=True)

    def work(self, worker: str, count: int, start: float, end: float, **seconds: float) -> None:
        """Credit a worker with `count` units between two `time.time()` readings.

        `seconds` divides the time into `read`, `compute`, `exchange` and `write`. By default it is `compute`.
        """
        with self._lock:
            if seconds and worker not in self._busy:
                # Time that a worker's first unit spent in no phase went on imports, so it is start-up.
                start = max(start, end - float(sum(seconds.values())))
            self._counts[worker] += count
            busy = min(end - start, float(sum(seconds.values()))) if seconds else end - start
            self._busy[worker] = self._busy.get(worker, 0.0) + busy
            if self._events:
                self._events.work(worker, int(count), start, end, seconds or {"compute": end - start})

    def advance(self, count: int = 1, detail: str = "") -> None:
        """Count `count` more of the total as over. `detail`, such as a loss, is shown beside the bar."""
        with self._lock:
            self.done += int(count)
            self._detail = detail or self._detail
            if self._progress:
                self._progress.update(self.done, detail)

    def failure(self, error: JobError, detail: str = "") -> None:
        """Record a unit that failed for good. `detail` says what it was, such as a command."""
        with self._lock:
            self.failed += 1
            if self._events:
                self._events.failure(time.time(), error, detail)

    def note(self, text: str) -> None:
        """Say something on stderr, even in a quiet run, and keep it with the events."""
        note(text)
        self.event("note", text=text)

    def facts(self, **facts: object) -> None:
        """Name what the run is about, such as its input and model, for the top of its report."""
        self.event("facts", facts={name: shortened(str(value)) for name, value in facts.items()})

    def event(self, kind: str, /, **fields: Any) -> None:
        if self._events:
            with self._lock:
                self._events.add(kind, time.time(), fields)

    def summary(self) -> str:
        """Its figures are the report's: they count from the opening of the run, and only time in a phase."""
        elapsed = max(time.time() - self._opened, 1e-6)
        width = max(map(len, self._counts), default=0)
        digits = len(counted(max(self._counts.values(), default=0), self._unit))
        failed = f", {self.failed:,} failed" if self.failed else ""
        lines = [f"{printable(self._label)}: finished in {duration(elapsed)}{failed}"]
        for worker, count in self._counts.items():
            share = min(1.0, self._busy.get(worker, 0.0) / elapsed)
            lines.append(f"  {worker:<{width}}  {counted(count, self._unit):>{digits}}, busy {share:.0%}")
        return "\n".join(lines)

    def _keep_writing(self) -> None:
        assert self._events
        while not self._over.wait(WRITE_INTERVAL):
            with self._lock:
                self._events.close_spans(time.time())
                self._events.progress(time.time(), self.done, self.failed)
            self._write("running")

    def _record_end(self, events: EventLog, error: BaseException | None) -> None:
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        state = "stopped" if stopped else "failed" if error or self.failed else "done"
        text, trace = ("", "") if stopped or error is None else _described(error)
        with self._lock:
            events.close_spans(math.inf)
            self.event("end", state=state, done=self.done, failed=self.failed, error=text, traceback=trace)
        self._write(state, shortened(text))

    def _write(self, state: str, error: str = "") -> None:
        assert self._run and self._events
        with self._lock:
            lines, last = self._events.take(), self._written
            status = replace(last, state=state, done=self.done, failed=self.failed, detail=self._detail)
        self._events.write(lines)
        if status != last or time.time() - last.updated >= HEARTBEAT_INTERVAL:
            with suppress(OSError):
                (status := replace(status, error=error, updated=time.time())).write(self._run.path)
                self._written = status


def _described(error: BaseException) -> tuple[str, str]:
    """An error's message, and its traceback where that is the user's to read."""
    if isinstance(error, GpujobsError):
        return str(error), getattr(error, "traceback", "")
    return f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))


def _command() -> str:
    program, *arguments = sys.orig_argv or ["python"]
    if arguments and os.path.basename(arguments[0]) == "gpujobs":
        program, *arguments = arguments
    return shlex.join([os.path.basename(program), *arguments])
