"""What keeps stored files readable from release to release: versions, keys, records, lines and stamps."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from gpujobs.errors import InputError
from gpujobs.log.files import is_transient

T = TypeVar("T")
_HASHED_WHOLE = 8 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 4096
Stamp = tuple[int, int]


class NewerFormatError(InputError):
    """A later release wrote this."""


def check_format(version: int, ours: int, written: object) -> None:
    if version > ours:
        raise NewerFormatError(f"{written} was written by a newer gpujobs (format {version}); upgrade")


class Keyed:
    """A dataclass that stored fingerprints cover, and that can still be renamed or be given more fields.

    A field that `KEY` doesn't list needs a plain default, and counts only while it differs from that.
    One with `repr=False` never counts.
    """

    KEY: ClassVar[str]
    """The class and its fields as the first release spelt them. It must never change."""

    def key(self) -> str:
        name, _, listed = self.KEY.removesuffix(")").partition("(")
        names = [*listed.split(", "), *(name for name, is_set in self._later_fields().items() if is_set)]
        return f"{name}({', '.join(f'{name}={key_of(getattr(self, name))}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        """Leave unset later fields out of the pickle too, since a job's fingerprint is made from that."""
        later = self._later_fields()
        return {name: value for name, value in vars(self).items() if later.get(name, True)}

    def _later_fields(self: Any) -> dict[str, bool]:
        """For each field that `KEY` doesn't list, whether it differs from its default."""
        listed = self.KEY.removesuffix(")").partition("(")[2].split(", ")
        later = [each for each in fields(self) if each.repr and each.name not in listed]
        return {each.name: repr(getattr(self, each.name)) != repr(each.default) for each in later}


def key_of(value: Any) -> str:
    """The text that a fingerprint hashes: the `repr`, with the key in place of each `Keyed` object."""
    if type(value) is tuple:
        return f"({', '.join(map(key_of, value))}{',' * (len(value) == 1)})"
    return value.key() if isinstance(value, Keyed) else repr(value)


def read_record(kind: type[T], stored: Mapping[str, Any], **parsed: Any) -> T:
    """A dataclass from its stored fields, of which those in `parsed` have been converted already.

    Missing fields take their defaults, and unknown ones are passed over: a field that an older release
    must not overlook needs a new format number. A frozen class gets tuples for JSON's lists.
    """
    dataclass: Any = kind
    values = {each.name: stored[each.name] for each in fields(dataclass) if each.name in stored}
    if dataclass.__dataclass_params__.frozen:
        values = {name: _with_tuples(value) for name, value in values.items()}
    return kind(**values | parsed)


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The objects of a .jsonl file, if it exists. A line that a kill or a full disk tore is passed over."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(record := json.loads(line), dict):
                    yield record


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """Append to a .jsonl file. If its last line is torn, the new ones still begin on a line of their own."""
    with open(path, "a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.write(b"\n")
        file.writelines(f"{line}\n".encode() for line in lines)


def stamp_of(path: str | os.PathLike[str]) -> Stamp:
    """A file's size and time of change, which all hosts of a shared file system agree on."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def check_unchanged(path: Path, stamp: Stamp) -> int:
    """Refuse to mix two versions of a file in one result. Returns the inode, for keying open handles."""
    status = os.stat(path)
    if (status.st_size, status.st_mtime_ns) != stamp:
        raise InputError(f"{path} changed while it was being read: run again when it is complete")
    return status.st_ino


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """An input's version on this host. `cp -p` sets the modification time back, but nothing sets ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def result_stamp(path: Path) -> list[int] | None:
    """Changes when a result is replaced or edited, but unlike its version not when it is renamed."""
    with suppress(FileNotFoundError):
        return [os.stat(path).st_ino, *stamp_of(path)]
    return None


def folder_stamp(folder: Path) -> tuple[str, int]:
    """A hash that changes when any file in a folder does, and the time of the last change.

    A folder's own time misses what happens further down. No file is opened, and no list of all is kept.
    """
    total, latest, waiting = 0, 0, [""]
    while waiting:
        inner = waiting.pop()
        with os.scandir(folder / inner) as entries:
            for entry in entries:
                if is_transient(entry.name):
                    continue
                status = entry.stat(follow_symlinks=False)
                latest = max(latest, status.st_mtime_ns)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(os.path.join(inner, entry.name))
                else:
                    facts = f"{inner!r} {entry.name!r} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
                    # A sum, since entries come in any order.
                    total += int.from_bytes(hashlib.blake2b(facts.encode(), digest_size=16).digest())
    return f"{total:x}", latest


def files_fingerprint(paths: Iterable[Path]) -> str:
    """For the many files of one volume, whose contents would take too long: their versions, in order."""
    return hashlib.sha256(repr([version_of(os.stat(path)) for path in paths]).encode()).hexdigest()


def file_fingerprint(path: Path) -> str:
    """A small file's content; a large file's identity, times of change and samples."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _HASHED_WHOLE:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(repr(version_of(status)).encode())
        for i in range(_SAMPLES):
            start = (status.st_size - _SAMPLE_BYTES) * i // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
        return digest.hexdigest()
