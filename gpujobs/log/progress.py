"""The one progress display: a bar on a terminal, plain lines anywhere else. All of it goes to stderr."""

import os
import sys
import time
from collections.abc import Sequence
from typing import Any

LINE_INTERVAL = 10.0


def note(text: str) -> None:
    """Tell the user something in one line."""
    print(f"gpujobs: {text}", file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if 0 < seconds < 0.0995:
        return f"{seconds * 1000:.2g} ms" if seconds >= 1e-3 else "under 1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def pace(per_second: float) -> str:
    if per_second >= 100:
        return f"{per_second:,.0f}/s"
    if per_second >= 0.1:
        return f"{per_second:.3g}/s"
    return f"{per_second * 60:.3g}/min" if per_second >= 1 / 60 else f"{per_second * 3600:.3g}/h"


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def printable(text: str) -> str:
    """Text that can't break a line or steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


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
