"""The run directory: one owner at a time, and a manifest that says whose work it holds."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any
from weakref import WeakSet

from gpujobs.errors import InputError
from gpujobs.log.files import PARTIAL_SUFFIX, TOKEN, lock_request, remove, write_json
from gpujobs.log.stored import check_format

FORMAT = 1
MANIFEST = "manifest.json"
LOCK = ".gpujobs.lock"

_locks: WeakSet[FileIO] = WeakSet()


@dataclass(frozen=True)
class RunDir:
    """A run directory that this process owns."""

    path: Path
    kind: str
    temporary: bool = False
    """True for a scratch folder that is deleted with its run, and so needs no lock or safe writes."""
    opened: float = field(default_factory=time.time)

    def manifest(self) -> dict[str, Any] | None:
        """What an earlier run recorded here, if anything."""
        return read_manifest(self.path)

    def write_manifest(self, **fields: Any) -> None:
        manifest = {"format": FORMAT, "kind": self.kind, **fields}
        write_json(self.path / MANIFEST, manifest, durable=not self.temporary)

    @property
    def stays(self) -> bool:
        """Whether anyone will find the files in `path`."""
        return not self.temporary

    def remove_attempt(self, token: str) -> None:
        """What has an attempt's token in its name."""
        for path in self.path.glob(f"*-{token}*"):
            remove(path)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        return parse_manifest((folder / MANIFEST).read_bytes(), folder)
    except FileNotFoundError:
        return None


def parse_manifest(text: bytes, folder: object) -> dict[str, Any]:
    foreign = InputError(f"{folder}/{MANIFEST} was not written by gpujobs; choose another run directory")
    try:
        manifest = json.loads(text)
    except ValueError:
        raise foreign from None
    if not (isinstance(manifest, dict) and isinstance(manifest.get("format"), int) and "kind" in manifest):
        raise foreign
    check_format(manifest["format"], FORMAT, folder)
    return manifest


@contextmanager
def open_run(path: str | os.PathLike[str], kind: str) -> Iterator[RunDir]:
    """Create or reopen a run directory and hold its lock."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the run directory must be a path, not {path!r}")
    folder = Path(path).absolute()
    # The kernel drops the lock with its holder, so there is no stale lock to break.
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            fd = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            _locks.add(stack.enter_context(FileIO(fd, "r+")))
            # A record lock, because others can look at that without taking it, unlike a flock.
            lock_request(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK)
        except BlockingIOError:
            raise InputError(f"another gpujobs run is using {folder}; wait for it or stop it") from None
        except OSError as error:
            raise InputError(f"can't use {folder} as the run directory: {error.strerror}") from None
        with suppress(OSError):
            os.pwrite(fd, f"{os.getpid()} {socket.gethostname()}\n".encode(), 0)
        manifest = read_manifest(folder)
        if manifest and manifest["kind"] != kind:
            raise InputError(f"{folder} holds a {manifest['kind']} run; choose another run directory")
        if manifest:
            # This matches only the files of `atomic`. A half-written result has a longer name, and stays.
            for leftover in folder.glob(f".{TOKEN}{PARTIAL_SUFFIX}"):
                leftover.unlink()
        yield RunDir(folder, kind)


def is_in_use(folder: Path) -> bool:
    """Whether a run holds the directory's lock. Asking never gets in the way of one that is starting."""
    try:
        with open(folder / LOCK, "rb") as file:
            return lock_request(file.fileno(), fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK
    except OSError:
        return False


def last_holder(folder: Path) -> str:
    """The process id and host of whoever took the lock last, if that could be noted."""
    with suppress(OSError):
        return (folder / LOCK).read_text(errors="replace").partition("\n")[0]
    return ""


def _drop_locks_in_child() -> None:
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_drop_locks_in_child)
