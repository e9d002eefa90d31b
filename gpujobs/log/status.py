"""`status.json`: how a run is doing, for anyone who can see its directory."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpujobs.errors import InputError
from gpujobs.log.files import read_json, write_json
from gpujobs.log.rundir import LOCK, is_in_use, last_holder
from gpujobs.log.stored import NewerFormatError, check_format, read_record

STATUS = "status.json"
FORMAT = 1
MAX_SILENCE = 60.0
"""Some file systems show a lock only to its own host. To others, a run silent this long is killed."""
_DEPTH = 3


@dataclass(frozen=True)
class Status:
    state: str
    """running, done, failed or stopped. A reader may also find starting, killed or unreadable."""
    kind: str = ""
    label: str = ""
    unit: str = ""
    total: int | None = None
    done: int = 0
    """The units that are over, with those that `failed` and those `reused` from an earlier attempt."""
    failed: int = 0
    reused: int = 0
    workers: int = 0
    detail: str = ""
    error: str = ""
    started: float = 0.0
    updated: float = 0.0
    host: str = ""
    pid: int = 0

    @property
    def seconds_left(self) -> float | None:
        if self.state != "running" or self.total is None or not self.reused < self.done < self.total:
            return None
        return (self.total - self.done) * (self.updated - self.started) / (self.done - self.reused)

    def write(self, folder: Path) -> None:
        write_json(folder / STATUS, {"format": FORMAT, **asdict(self)})


def read_status(folder: Path) -> Status | None:
    """What is true of a run now, which a killed run's file doesn't say. None if no run has started there."""
    in_use = is_in_use(folder)
    status = _stored(folder)
    if in_use and status and last_holder(folder) in ("", f"{status.pid} {status.host}"):
        return replace(status, state="running", error="")  # even if it has ended and is cleaning up
    if in_use:
        return Status("starting", started=(now := time.time()), updated=now)
    if status is None or status.state != "running" or is_in_use(folder):
        return status
    elsewhere = status.host != socket.gethostname() and time.time() - status.updated < MAX_SILENCE
    return status if elsewhere else replace(status, state="killed")


def _stored(folder: Path) -> Status | None:
    try:
        if (stored := read_json(folder / STATUS)) is None:
            return None
        check_format(stored["format"], FORMAT, f"its {STATUS}")
        return read_record(Status, stored)
    except NewerFormatError as error:
        return Status("unreadable", error=str(error))
    except (OSError, ValueError, KeyError, TypeError):
        return Status("unreadable", error=f"its {STATUS} is damaged, or not ours to read")


def find_runs(folder: Path) -> list[tuple[Path, Status]]:
    """The runs in and below a folder, the latest last."""
    unique = {os.path.realpath(path): path for path in _run_folders(folder, _DEPTH)}
    runs = [(path, status) for path in unique.values() if (status := read_status(path))]
    return sorted(runs, key=lambda run: (run[1].started, run[0]))


def _run_folders(folder: Path, depth: int) -> Iterator[Path]:
    if os.path.exists(folder / LOCK) or os.path.exists(folder / STATUS):
        yield folder
    if depth and not folder.name.endswith(".zarr"):
        with suppress(OSError):
            for name in sorted(entry.name for entry in os.scandir(folder) if entry.is_dir()):
                if not name.startswith("."):
                    yield from _run_folders(folder / name, depth - 1)


def named_runs(name: str | None, log_dir: Path) -> list[tuple[Path, Status]]:
    """The runs at a path, or under a name in the log directory. Without a name, all that are there."""
    if name is None:
        return find_runs(log_dir)
    if runs := find_runs(Path(name).expanduser()) or find_runs(log_dir / name):
        return runs
    raise InputError(f"there is no run {name}, here or in {log_dir}: gpujobs status lists the runs")
