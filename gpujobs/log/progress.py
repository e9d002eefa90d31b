"""The one progress display: a bar on a terminal, plain lines anywhere else. All of it goes to stderr."""

import sys
import time
from typing import Any

LINE_INTERVAL = 10.0


def note(text: str) -> None:
    """Tell the user something in one line."""
    print(f"gpujobs: {text}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


class Progress:
    """Shows how far a run is, its rate and the time left. `done` is work reused from an earlier run."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = label, total, unit
        self._reused = self._done = self._printed = done
        self._detail = ""
        self._started = self._updated = time.monotonic()
        self._next_line = self._started + 1
        self._bar = self._start_bar() if sys.stderr.isatty() else None

    def update(self, done: int, detail: str = "") -> None:
        self._done, self._detail, self._updated = done, detail or self._detail, time.monotonic()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, status=self._status())
        elif self._updated >= self._next_line:
            self._print_line()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        elif self._done != self._printed:
            self._print_line()

    def _print_line(self) -> None:
        self._next_line, self._printed = self._updated + LINE_INTERVAL, self._done
        print(f"{self._label}: {self._status()}", file=sys.stderr, flush=True)

    def _status(self) -> str:
        count = f"{self._done:,}" if self._total is None else f"{self._done:,}/{self._total:,}"
        parts = [f"{count} {self._unit}"]
        if self._done > self._reused:
            rate = (self._done - self._reused) / max(self._updated - self._started, 1e-6)
            parts.append(f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s")
            if self._total is not None and self._done < self._total:
                parts.append(f"{duration((self._total - self._done) / rate)} left")
        return ", ".join(filter(None, [*parts, self._detail]))

    def _start_bar(self) -> Any:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=24),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=4,
        )
        bar.add_task(self._label, total=self._total, completed=self._done, status=self._status())
        bar.start()
        return bar
