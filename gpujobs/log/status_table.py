"""The table that `gpujobs status` prints."""

import time
from collections.abc import Sequence
from pathlib import Path

from gpujobs.log.status import Status
from gpujobs.text import duration, printable, table

_HEADINGS = ("RUN", "KIND", "STATE", "PROGRESS", "STARTED", "TIME", "")
_NOTE_LENGTH = 120


def status_table(runs: Sequence[tuple[Path, Status]]) -> str:
    return table([_HEADINGS, *(tuple(map(printable, _row(path, status))) for path, status in runs)])


def _row(path: Path, status: Status) -> tuple[str, ...]:
    if not status.unit:
        return str(path), "", status.state, "", "", "", status.error
    count = f"{status.done:,}" if status.total is None else f"{status.done:,}/{status.total:,}"
    end = time.time() if status.state == "running" else status.updated
    remark = ", ".join(filter(None, _remarks(status)))
    return (
        str(path),
        status.kind,
        status.state,
        f"{count} {status.unit}",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(status.started)),
        duration(max(0.0, end - status.started)),
        remark if len(remark) <= _NOTE_LENGTH else remark[: _NOTE_LENGTH - 3] + "...",
    )


def _remarks(status: Status) -> list[str]:
    failed = f"{status.failed:,} failed" if status.failed else ""
    if status.error:
        return [status.error.partition("\n")[0]]
    if status.state in ("killed", "stopped"):
        return [failed, "repeat its command to continue"]
    if status.state != "running":
        return [failed, status.detail]
    left = status.seconds_left
    return [
        failed,
        f"{duration(left)} left" if left else "",
        status.detail,
        f"pid {status.pid} on {status.host}",
    ]
