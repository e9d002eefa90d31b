"""Finished results in a run directory, under their jobs' fingerprints.

`results.bin` only grows. A record is the job's 20-byte key, then as little-endian integers the number of
parts (4 bytes) and the CRC-32 of all that follows (4 bytes), each part's size (8 bytes), and the parts: a
pickle and its out-of-band buffers. A record that a crash cut short is dropped.
"""

import os
import struct
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, BinaryIO

from gpujobs.errors import InputError
from gpujobs.log.rundir import RunDir
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.gpu_results import GpuResults
from gpujobs.scheduler.inputs import describe_change, note_unchecked
from gpujobs.scheduler.jobs.file_use import WithFiles
from gpujobs.scheduler.jobs.job_inputs import NamedFiles, Stamps, imported_code, surroundings, variables_among
from gpujobs.scheduler.jobs.submission import Outcomes
from gpujobs.scheduler.pickling import Packed, ResultPickler, pack_result
from gpujobs.scheduler.workers.settings import result_settings
from gpujobs.text import note

RESULTS = "results.bin"
_HEADER = struct.Struct("<20sII")


class _StoringPickler(ResultPickler):
    def reducer_override(self, value: Any) -> Any:
        # By name, so that a later run gets instances of its own classes and not of copies.
        if isinstance(value, type) and getattr(sys.modules["__main__"], value.__qualname__, None) is value:
            return NotImplemented
        return super().reducer_override(value)


class ResultFile:
    def __init__(self, file: BinaryIO, gpus: Iterable[str]) -> None:
        self._file, self._unpack = file, GpuResults(gpus).unpack
        self._places: dict[bytes, tuple[int, list[int], int]] = {}
        end, total = 0, file.seek(0, os.SEEK_END)
        while end + _HEADER.size <= total:
            file.seek(end)
            key, count, checksum = _HEADER.unpack(file.read(_HEADER.size))
            first = end + _HEADER.size + 8 * count
            if not count or first > total:
                break
            sizes = list(struct.unpack(f"<{count}Q", file.read(8 * count)))
            if first + sum(sizes) > total:
                break
            self._places[key] = (first, sizes, checksum)
            end = first + sum(sizes)
        file.truncate(end)

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def load(self, key: bytes) -> Any:
        """The value, or `KeyError` if there is none that can still be read."""
        first, sizes, checksum = self._places[key]
        self._file.seek(first)
        parts = [bytearray(size) for size in sizes]
        for part in parts:
            self._file.readinto(part)  # type: ignore[attr-defined]
        if _checksum(parts) != checksum:
            raise KeyError(key)
        try:
            return self._unpack(Packed(parts[0], parts[1:]))
        except Exception:  # its class may no longer exist, for example
            raise KeyError(key) from None

    def append(self, entries: Iterable[tuple[bytes, Any]]) -> None:
        for key, value in entries:
            packed = pack_result(value, _StoringPickler)
            parts = [packed.data, *packed.buffers]
            self._file.write(_HEADER.pack(key, len(parts), _checksum(parts)) + _sizes(parts))
            self._file.writelines(parts)
        self._file.flush()


def _sizes(parts: list[Any]) -> bytes:
    return struct.pack(f"<{len(parts)}Q", *map(len, parts))


def _checksum(parts: list[Any]) -> int:
    checksum = zlib.crc32(_sizes(parts))
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


@contextmanager
def open_result_file(run: RunDir, gpus: Iterable[str] = ()) -> Iterator[ResultFile]:
    if run.manifest() is None:
        if (run.path / RESULTS).exists():
            raise InputError(f"{run.path / RESULTS} was not written by gpujobs; choose another run directory")
        run.write_manifest()
    with open(run.path / RESULTS, "a+b") as file:
        try:
            yield ResultFile(file, gpus)
        finally:
            file.flush()
            os.fsync(file.fileno())


class ResultStore:
    """Sorts the jobs of `task_parallel` into those that have a result and those to run.

    Settings, imported code and variables enter a key only where there are any, so older keys still hold.
    """

    def __init__(
        self, records: ResultFile, files: NamedFiles, f: Any, setup: Any, seed: int | None, fixed: bool
    ) -> None:
        self._records, self._files, self._seed = records, files, seed
        self._digest = Fingerprinter([f, setup], fixed)
        self._code = cache(partial(imported_code, skipped=self._digest.homes))
        digest, modules = self._digest((f, setup, seed)), self._digest.modules
        self._common, self._common_inputs = self._identify(digest)
        if settings := result_settings():
            self._common = self._digest((self._common, settings))
        self._follow_surroundings(modules)
        self._counts: Counter[bytes] = Counter()
        self._running: dict[int, tuple[bytes, Stamps]] = {}
        self._readers: defaultdict[str, list[tuple[bytes, Stamps]]] = defaultdict(list)
        """For each path that seems to be an input, the saved jobs that name it."""
        self._noted = self._noted_unchecked = False

    def _follow_surroundings(self, modules: set[str]) -> None:
        """The first that the store meets for this function are recorded, and any others enter the keys."""
        now = {name: self._digest(value) for name, value in surroundings(modules).items()}
        key = self._common + bytes(4)  # jobs count from 1
        try:
            first = self._records.load(key)
        except KeyError:
            self._records.append([(key, now)])
            return
        if changed := sorted(name for name, _ in first.items() ^ now.items()):
            self._common = self._digest((self._common, sorted(now.items())))
            if self._common + bytes(4) not in self._records:
                note(f"running finished jobs again, after {describe_change(changed[0])}")
                self._records.append([(self._common + bytes(4), now)])

    def _identify(self, digest: bytes) -> tuple[bytes, Stamps]:
        """With what the latest digest has met."""
        modules, texts = self._digest.modules, self._digest.texts
        code, more = self._code(frozenset(modules)) if modules else ([], ())
        if not (code or texts):
            return digest, {}
        texts = texts.union(more)
        if (variables := variables_among(texts)) or code:
            digest = self._digest((digest, code, variables))
        return digest, self._files.stamps(texts)

    def unfinished(self, jobs: Iterable[Any], reuse: Callable[[int, Any], None]) -> Iterator[tuple[int, Any]]:
        """The jobs that have no result, numbered. The results of the others go to `reuse`."""
        for index, job in enumerate(jobs):
            digest, inputs = self._identify(
                self._digest((self._common, None if self._seed is None else index, job))
            )
            self._counts[digest] += 1  # equal jobs are told apart by how many came before, not by their place
            key = digest + self._counts[digest].to_bytes(4, "little")
            try:
                reuse(index, self._load(key))
            except KeyError:
                self._running[index] = key, self._common_inputs | inputs
            if index in self._running:
                yield index, job

    def _load(self, key: bytes) -> Any:
        if _inputs_key(key) in self._records:
            if path := self._files.changed(inputs := self._records.load(_inputs_key(key))):
                if not self._noted:
                    note(f"running some finished jobs again, after {describe_change(path)}")
                self._noted = True
                raise KeyError(key)
            self._noted_unchecked = self._noted_unchecked or note_unchecked([inputs])
        return self._records.load(key)

    def save(self, outcomes: Outcomes) -> Outcomes:
        """Keep them, and give them back with the jobs' own values."""
        values = []
        failed = {error.index for error in outcomes.errors}
        records: list[tuple[bytes, Any]] = []
        for index, value in zip(outcomes.indices, outcomes.values, strict=True):
            key, inputs = self._running[index]
            if type(value) is WithFiles:
                value, inputs = value.value, inputs | self._files.used(value.paths)
            values.append(value)
            self._drop_outputs(inputs)
            if index not in failed:
                del self._running[index]
                inputs = {path: state for path, state in inputs.items() if path not in self._files.outputs}
                for path in inputs:
                    self._readers[path].append((key, inputs))
                # Whichever record a crash cuts off, no result may be left with stamps that aren't its own.
                if _inputs_key(key) in self._records:
                    records += [(key, value), (_inputs_key(key), inputs)]
                else:
                    records += [(_inputs_key(key), inputs)] * bool(inputs) + [(key, value)]
        self._records.append(records)
        return replace(outcomes, values=values)

    def close(self) -> None:
        self._drop_outputs(list(self._readers), last_look=True)

    def _drop_outputs(self, paths: Iterable[str], last_look: bool = False) -> None:
        for path in self._files.new_outputs(paths, last_look):
            for key, inputs in self._readers.pop(path, ()):
                del inputs[path]
                self._records.append([(_inputs_key(key), inputs)])


def _inputs_key(key: bytes) -> bytes:
    """Of the record with the stamps of the files that a job named."""
    return bytes([key[0] ^ 0xFF]) + key[1:]
