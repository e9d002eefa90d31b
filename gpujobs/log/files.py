"""Files that appear whole or not at all, and scratch folders that are removed even after a kill."""

import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

# The script waits until its stdin closes. A second try catches what a dying worker still wrote.
_CLEANUP_SCRIPT = 'trap "" TERM HUP INT USR1 USR2; read -r _; "$@" || { sleep 1; "$@"; }'
CLEANUP_NAME = "gpujobs-cleanup"
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a path to write, which takes `path`'s place on success. `durable` also outlasts a power cut."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if durable:
            sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file's content is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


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
