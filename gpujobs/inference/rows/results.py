"""Where the outputs go, in the order of the rows."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from gpujobs.errors import InputError
from gpujobs.inference.output_locks import OutputLocks
from gpujobs.inference.rows.columns import Bad, Good, OutputError
from gpujobs.inference.rows.sources import Rows
from gpujobs.log.files import PARTIAL_SUFFIX, new_token, removed_afterwards, sync

LONE_OUTPUT = "output"


class Destination(ExitStack):
    """A result's files. They grow under hidden names, which go even if the caller is killed."""

    def __init__(self, out: Path, rows: Rows) -> None:
        super().__init__()
        self.out, self._rows = out, rows
        self._locks, self._hidden = OutputLocks(), dict[Path, Path]()
        if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
            raise InputError(f"can't write {out}: its folder doesn't exist, or isn't writable")
        self.enter_context(self._locks)
        self._claim(out)

    def _claim(self, path: Path) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder: choose another name")
        if path.exists() and self._rows.has_file(path):
            raise InputError(f"the result would overwrite the input {path}: choose another name")
        self._locks.take(path)

    def open(self, path: Path) -> IO[bytes]:
        """A new hidden file. The last one that is opened for a path takes its place in the end."""
        self._claim(path)
        real = Path(os.path.realpath(path))
        hidden = real.with_name(f".{real.name[:100]}.{new_token()}{PARTIAL_SUFFIX}")
        self.enter_context(removed_afterwards(hidden))
        if path in self._hidden:
            self._hidden[path].unlink()
        self._hidden[path] = hidden
        return self.enter_context(open(hidden, "w+b"))

    def rename_all(self) -> None:
        for hidden in self._hidden.values():
            sync(hidden)
        for path, hidden in self._hidden.items():
            os.replace(hidden, os.path.realpath(path))


class Result:
    def add(self, piece: Good | Bad) -> None:
        raise NotImplementedError

    def finish(self) -> Any:
        """What the caller gets, where that isn't read from the files."""


def side_by_side(kept: dict[str, Any], columns: dict[Any, Any]) -> dict[Any, Any]:
    named = {LONE_OUTPUT if key is None else key: column for key, column in columns.items()}
    if both := kept.keys() & named.keys():
        raise OutputError(f"{min(both)!r} is both a kept column and an output; rename the output")
    return kept | named
