"""A folder of values that several processes fill, within a budget of disk. A name keeps its first value."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.on_demand.mapped_values import read_value, write_value
from gpujobs.loaders.volumes.raw import locked
from gpujobs.loaders.volumes.source import brief
from gpujobs.log.files import atomic, new_token

MISSING = object()
_WORTH_DROPPING = 4096
"""Bytes. A smaller value, such as a mean, frees no room and may have cost a pass over the array."""
Name = int | str


class UnpicklableError(Exception):
    """Its text says why."""


class ValueFolder:
    def __init__(self, path: Path, room: int) -> None:
        """Past its share of `room` bytes, a process drops the files that it used longest ago. 0 keeps all."""
        self.path, self._room = path, room
        self._sizes: OrderedDict[Name, int] = OrderedDict()
        self._used, self._counting = 0, threading.Lock()
        self._mark = new_token()

    def create(self) -> None:
        self._file("makers").mkdir(parents=True)
        self._file("locks").touch()

    def turn(self, number: int) -> AbstractContextManager[int]:
        """Keeps others from making a value at the same time, where the file system has locks."""
        return locked(self._file("locks"), number, 1, needed=False)

    def numbers(self) -> list[int]:
        return [int(name) for name in os.listdir(self.path) if name.isdecimal()]

    def has(self, name: Name) -> bool:
        return self._file(name).exists()

    def get(self, name: Name) -> Any:
        with self._counting, suppress(KeyError):
            self._sizes.move_to_end(name)
        try:
            fd = os.open(self._file(name), os.O_RDONLY)
        except FileNotFoundError:
            return MISSING
        with open(fd, "rb") as file:
            return read_value(file)

    def put(self, name: Name, value: Any) -> bool:
        """False if the name has or had another value."""
        with self._written(name, value) as partial:
            with suppress(FileNotFoundError):
                if self._file(f"{name}.dropped").read_bytes() != _digest(partial):
                    return False
            size = partial.stat().st_size
            try:
                os.link(partial, self._file(name))
            except OSError:  # it exists, or the file system has no links
                if self.has(name):
                    return _digest(self._file(name)) == _digest(partial)
                os.replace(partial, self._file(name))
        if isinstance(name, int) and self._room and size >= _WORTH_DROPPING:
            self._make_room(name, size)
        return True

    @contextmanager
    def _written(self, name: Name, value: Any) -> Iterator[Path]:
        partial = self._file(f"{name}-{new_token()}")
        try:
            with open(partial, "wb") as file:
                try:
                    write_value(file, value)
                except (OSError, MemoryError, InputError):
                    raise
                except Exception as error:
                    raise UnpicklableError(brief(error)) from None
            yield partial
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, added: int, size: int) -> None:
        """Workers come and go, so each leaves a mark by which they are counted."""
        if not self._sizes:
            (self._file("makers") / self._mark).touch()
        share = self._room // len(os.listdir(self._file("makers")))
        if size > share // 2:  # it would be dropped, and made again, for every block
            return
        with self._counting:
            self._used += size - self._sizes.pop(added, 0)
            self._sizes[added] = size
            while self._used > share:
                name, size = self._sizes.popitem(last=False)
                self._used -= size
                with suppress(FileNotFoundError):
                    with atomic(self._file(f"{name}.dropped")) as partial:
                        partial.write_bytes(_digest(self._file(name)))
                    self._file(name).unlink()

    def _file(self, name: Name) -> Path:
        return self.path / str(name)


def _digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
