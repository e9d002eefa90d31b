"""`gpujobs status`: running and finished runs, from another terminal."""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path

from gpujobs.cli.options import add_log_dir
from gpujobs.log.status import Status, named_runs
from gpujobs.text import clipped, duration, note, printable, table

_HEADINGS = ("RUN", "KIND", "STATE", "PROGRESS", "STARTED", "TIME", "")
_NOTE_LENGTH = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="RUN", help="a run's name or directory (default: all in the log directory)"
    )
    add_log_dir(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list, for scripts")


def run(args: argparse.Namespace) -> int:
    runs = named_runs(args.name, args.log_dir)
    if args.json:
        print(json.dumps([{"run": str(path), **asdict(status)} for path, status in runs], indent=1))
    elif runs:
        print(table([_HEADINGS, *(list(map(printable, _row(path, status))) for path, status in runs)]))
    else:
        note(f"no runs in {args.log_dir}; name a run's directory, or give --log-dir")
    return 0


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
        clipped(remark, _NOTE_LENGTH),
    )


def _remarks(status: Status) -> list[str]:
    failed = f"{status.failed:,} failed" if status.failed else ""
    if status.error:
        return [status.error.partition("\n")[0]]
    if status.state in ("killed", "stopped"):
        return [failed, "repeat its command to continue"]
    if status.state != "running":
        return [failed, status.detail]
    estimate = f"{duration(left)} left" if (left := status.seconds_left) else ""
    return [failed, estimate, status.detail, f"pid {status.pid} on {status.host}"]
