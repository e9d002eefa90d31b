"""One run at a time writes a result, whatever their run directories are. Locks end with their process."""

import fcntl
import hashlib
import os
import secrets
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.raw import on_one_host
from gpujobs.log.files import lock_request

_TRIES = 4


class OutputLocks(ExitStack):
    """A context manager, which holds what it has taken until it is left."""

    def __init__(self) -> None:
        super().__init__()
        self._held: set[Path] = set()

    def take(self, *paths: Path | None) -> None:
        for path in sorted({Path(os.path.realpath(path)) for path in paths if path} - self._held):
            number = int(hashlib.sha256(os.fsencode(path.name)).hexdigest()[:15], 16)
            lock = self._in_folder if on_one_host(path.parent) else self._in_file
            with suppress(OSError):  # a file system without locks is no reason to refuse the run
                if not any(lock(path.parent, number) for _ in range(_TRIES)):
                    raise InputError(
                        f"another gpujobs run is writing {path}; wait for it, stop it, or choose another name"
                    )
            self._held.add(path)

    def _in_folder(self, folder: Path, number: int) -> bool:
        """A byte of the folder itself, which needs no file. Its locks are shared, so we look for others."""
        self.callback(os.close, fd := os.open(folder, os.O_RDONLY))
        lock_request(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, number, 1)
        # A forked child has the fd too, so closing it wouldn't unlock.
        self.callback(lock_request, fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, number, 1)
        if lock_request(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, number, 1) == fcntl.F_UNLCK:
            return True
        # Two that came at the same moment see each other, and one of them should win.
        lock_request(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, number, 1)
        time.sleep(secrets.randbelow(1000) * 2e-5)
        return False

    def _in_file(self, folder: Path, number: int) -> bool:
        """Other hosts don't see a folder's locks. A file that a kill leaves is taken over by the next run."""
        path = folder / f".gpujobs-{number:x}.lock"
        self.callback(os.close, fd := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            lock_request(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 0, 1)
            if not os.path.samestat(os.fstat(fd), path.stat()):
                return False
        except (BlockingIOError, FileNotFoundError):  # it is held, or its holder has just removed it
            return False
        except OSError:
            path.unlink()
            raise
        self.callback(path.unlink, missing_ok=True)
        return True
