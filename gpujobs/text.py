"""Words for the user: notes, counts, sizes, durations and tables."""

import sys
from collections.abc import Iterable, Sequence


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


def inflected(count: int, plural: str) -> str:
    return plural.removesuffix("s") if count == 1 else plural


def counted(count: int, plural: str) -> str:
    return f"{count:,} {inflected(count, plural)}"


def listed(items: Sequence[object], most: int = 50) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def dimensions(shape: Iterable[object]) -> str:
    return "×".join(map(str, shape))


def printable(text: str) -> str:
    """Text that can't break a line or steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def memory_size(nbytes: int) -> str:
    """As `--memory` takes it."""
    return f"{nbytes / 2**30:.4g}G" if nbytes >= 1 << 30 else f"{nbytes / 2**20:.4g}M"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
