"""Files that appear whole or not at all, and scratch folders that are removed even after a kill."""

import fcntl
import json
import os
import secrets
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

# The script waits until its stdin closes. A second try catches what a dying worker still wrote.
_CLEANUP_SCRIPT = 'trap "" TERM HUP INT USR1 USR2; read -r _; "$@" || { sleep 1; "$@"; }'
CLEANUP_NAME = "gpujobs-cleanup"
PARTIAL_SUFFIX = ".partial"
TOKEN = "[0-9a-f]" * 12
"""As a regular expression, and as a pattern of names."""


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write, which takes `path`'s place on success. `durable` also outlasts a power cut."""
    partial = path.with_name(f".{new_token()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if durable:
            sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    with atomic(path, durable=durable) as partial, open(partial, "wb") as file:
        yield file


def new_token() -> str:
    """It tells one attempt's files from another's."""
    return secrets.token_hex(6)


def is_transient(name: str) -> bool:
    """A file of `atomic`, or the marker by which a cluster's worker shows that it sees a folder."""
    return name.endswith(PARTIAL_SUFFIX) and fnmatchcase(name, f".{TOKEN}{PARTIAL_SUFFIX}")


def remove_partials(paths: Iterable[str], token: str) -> None:
    """Those of a record's paths that are an attempt's hidden files, and so no result under its name."""
    for path in map(Path, paths):
        if path.name.endswith(PARTIAL_SUFFIX) and token in path.name:
            remove(path)


def lock_request(fd: int, command: int, kind: int, start: int = 0, length: int = 0) -> int:
    """On a range of a file, by default all. Returns the kind of lock in the reply."""
    reply = fcntl.fcntl(fd, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0))
    return struct.unpack_from("h", reply)[0]


@cache
def boot_id() -> str:
    """Changes when this host restarts, and loses what hadn't reached the disk."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def sync(path: Path) -> None:
    """Wait until a file's content is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, durable: bool = False) -> None:
    with atomic(path, durable=durable) as partial:
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    """The file's value, or None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """A scratch folder that is removed on exit, and by a small watcher process if we are killed."""
    folder = Path(tempfile.mkdtemp(prefix=".gpujobs-" if parent else "gpujobs-", dir=parent)).absolute()
    with removed_afterwards(folder):
        yield folder


def removed_afterwards(*paths: Path) -> AbstractContextManager[None]:
    return run_afterwards("rm", "-rf", "--", *paths)


@contextmanager
def run_afterwards(*command: str | Path) -> Iterator[None]:
    """Have a small watcher process run this on exit, even if we are killed."""
    watcher = subprocess.Popen(
        ["/bin/sh", "-c", _CLEANUP_SCRIPT, CLEANUP_NAME, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        watcher.communicate(b"\n")
