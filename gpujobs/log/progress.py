"""The one progress display: a bar on a terminal, plain lines anywhere else. All of it goes to stderr."""

import os
import sys
import time
from typing import Any

from gpujobs.text import duration, pace, printable

LINE_INTERVAL = 10.0


class Progress:
    """Shows how far a run is, its rate and the time left. `done` is work reused from an earlier run."""

    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit = printable(label), total, unit
        self._reused = self._done = self._printed = done
        self._detail = ""
        self._started = self._updated = time.monotonic()
        self._next_line = self._started + 1
        self._bar = self._start_bar() if sys.stderr.isatty() and os.getenv("TERM") != "dumb" else None

    def update(self, done: int, detail: str = "") -> None:
        self._done, self._detail, self._updated = done, detail or self._detail, time.monotonic()
        if not self._bar and self._updated >= self._next_line:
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
            parts.append(pace(rate))
            if self._total is not None and self._done < self._total:
                parts.append(f"{duration((self._total - self._done) / rate)} left")
        return ", ".join(filter(None, [*parts, self._detail]))

    def _start_bar(self) -> Any:
        """The bar's own thread draws it, so that an update costs the run next to nothing."""
        from rich.console import Console
        from rich.live import Live

        bar = Live(
            console=Console(stderr=True, soft_wrap=True),
            get_renderable=self._draw,
            redirect_stdout=sys.stdout.isatty(),  # results go above the bar, and not into its line
            refresh_per_second=4,
        )
        bar.start(refresh=True)
        return bar

    def _draw(self) -> Any:
        from rich import get_console
        from rich.constrain import Constrain
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        row.add_row(Text(self._label), ProgressBar(self._total, self._done, width=24), Text(self._status()))
        return Constrain(row, get_console().width - 3)  # an echoed ^C must not start a new line
