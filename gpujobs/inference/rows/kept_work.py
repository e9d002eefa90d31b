"""What a run directory keeps of a run over rows, and whether that still counts.

Work is reused if nothing that `task_parallel` looks at has changed, nor the input, and if the first rows
still give what they gave. That sample is the one job in `results.bin`. `rows.bin` has records of that kind,
which may refer to files that a cluster's workers stored beside it.
"""

import os
import secrets
import shutil
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.rows.columns import Bad, Good
from gpujobs.inference.rows.digests import FileColumns, digest_of, digest_of_all
from gpujobs.inference.rows.sources import Rows
from gpujobs.inference.rows.stored_columns import any_stored, from_kept, to_keep
from gpujobs.inference.rows.task import Layout, Task
from gpujobs.log.rundir import RunDir
from gpujobs.log.stored import check_format, read_record, result_stamp
from gpujobs.nested import leaves
from gpujobs.scheduler.fingerprints import Fingerprinter
from gpujobs.scheduler.jobs.file_use import WithFiles
from gpujobs.scheduler.jobs.job_inputs import NamedFiles
from gpujobs.scheduler.jobs.result_store import ResultFile, ResultStore, open_result_file
from gpujobs.scheduler.jobs.submission import Outcomes
from gpujobs.text import note

KIND, FORMAT, PARTS = "rows", 1, "rows.bin"
SAMPLE_ROWS = 32
Pieces = list[Good | Bad]
_KEY = struct.Struct("<QQ4x")
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2
"""The share of a sample's largest value by which another device may move it."""


@dataclass
class Manifest:
    token: str = ""
    """The sample's record has it too, which tells whose parts these are."""
    layout: Layout | None = None
    threads: int | None = None
    finished: dict[str, Any] = field(default_factory=dict)
    """The result's path, and its files' keys, paths and stamps. The parts are gone then."""
    file_columns: list[str] = field(default_factory=list)
    files_digest: str = ""
    """Of the files that those columns of a table name."""
    retries: bool = False
    """A run has ended with bad rows. Their cause may be gone, so parts that have any no longer count."""
    rows_format: int = FORMAT


class _Parts(ResultFile):
    def ranges(self) -> dict[int, int]:
        return dict(map(_KEY.unpack, self._places))


class KeptWork(ExitStack):
    def __init__(self, run: RunDir, task: Task, rows: Rows, threads: int | None, fresh: bool) -> None:
        super().__init__()
        self._run, self._inputs = run, set(rows.files)
        self._has_bad_rows = False
        self._sample: Any = None
        """The earlier run's token, and what its first rows gave."""
        stored = run.manifest() or {}
        if not stored and (run.path / PARTS).exists():
            raise InputError(f"{run.path / PARTS} was not written by gpujobs; choose another run directory")
        check_format(stored.get("rows_format", FORMAT), FORMAT, run.path)
        layout = stored.get("layout") and read_record(Layout, stored["layout"])
        self.manifest = earlier = read_record(Manifest, stored, layout=layout)
        self.checks_parts = rows.count is None
        """A stream is known only as it comes, so each part has a digest of its rows."""
        if (identity := rows.identity()) is None and not self.checks_parts:
            identity = digest_of_all(rows, run.path)
        self._file_columns = FileColumns(rows)
        with ExitStack() as stack:
            records = stack.enter_context(open_result_file(run))
            f, setup, *others = (
                (None, None, task.key) if task.key else (task.f, task.setup, task.prepare, task.sort_by)
            )
            self._store = ResultStore(records, NamedFiles(run.path), f, setup, task.seed, True)
            stack.callback(self._store.close)
            job = (*others, task.keep, task.batch_size, task.batch_length, identity)
            list(self._store.unfinished([job], self._found))
            self._file = stack.enter_context(open(run.path / PARTS, "a+b"))
            self.push(stack.pop_all())
        same = self._sample and self._sample[0] == earlier.token and threads in (None, earlier.threads)
        if fresh or not same or self._file_columns.digest(earlier.file_columns) != earlier.files_digest:
            if earlier.token and not fresh:
                note(f"the code, options or input of the run in {run.path} have changed; starting afresh")
            self.manifest, self._sample = Manifest(), None

    def _found(self, _: int, sample: Any) -> None:
        self._sample = sample
        raise KeyError  # so that the store takes it for a job to run, which it is in any case

    def begin(self, layout: Layout, threads: int, sample: Any) -> None:
        """Keep the earlier work if `sample`, the first batch's report, is what it was. Else forget it."""
        report = sample.value if type(sample) is WithFiles else sample
        pieces = [piece[:2] if isinstance(piece, Good) else None for piece in report.pieces]
        if self._sample and not _agree(self._sample[1], pieces):
            note("the first rows don't give what they gave in the earlier run; starting afresh")
            self._sample = None
        if not self._sample:
            self._forget_parts()
            os.fsync(self._file.fileno())
            self.manifest = Manifest(secrets.token_hex(8), layout, threads)
            self.manifest.file_columns = self._file_columns.inputs()
            self.manifest.files_digest = self._file_columns.digest(self.manifest.file_columns)
            self._save_manifest()
            value = (self.manifest.token, pieces)
            # The input has an identity of its own.
            opened = {p for p in getattr(sample, "paths", ()) if Path(p).absolute() not in self._inputs}
            self._store.save(Outcomes([0], [WithFiles(value, opened)], []))
        self._parts = _Parts(self._file, ())
        self.ranges = self._parts.ranges()
        for start in list(self.ranges) if self.manifest.retries else ():
            if any_bad(self._load(start)[1]):
                del self.ranges[start]

    def digest(self, rows: Any) -> bytes:
        return digest_of(rows, self._run.path) if self.checks_parts else b""

    def load(self, start: int, digest: bytes) -> Pieces | None:
        stored_digest, pieces = self._load(start)
        self._has_bad_rows |= any_bad(pieces)
        return pieces if stored_digest == digest else None

    def _load(self, start: int) -> tuple[bytes | None, Pieces]:
        with suppress(KeyError):
            digest, pieces = self._parts.load(_KEY.pack(start, self.ranges[start]))
            digest = digest[0] if isinstance(digest, list) else digest
            return digest, [from_kept(each, self.folder) for each in pieces]
        return None, []

    def retry_bad_rows(self) -> None:
        """From the next call on. A run that was only stopped keeps them, and so loses no work."""
        if self._has_bad_rows:
            self.manifest.retries = True
            self._save_manifest()

    def save(self, start: int, stop: int, digest: bytes, pieces: Pieces) -> None:
        self._has_bad_rows |= any_bad(pieces)
        # A release that knows no stored outputs then finds no digest that fits, and computes the part again.
        marked = [digest] if any_stored(pieces) else digest
        self._parts.append([(_KEY.pack(start, stop), (marked, [*map(to_keep, pieces)]))])

    def finished_files(self, out: Path) -> dict[Any, Path] | None:
        """By key, if an earlier run has written this result and nobody has touched it."""
        finished = self.manifest.finished
        if finished.get("out") != os.path.realpath(out):
            return None
        intact = all(result_stamp(Path(path)) == stamp for _, path, stamp in finished["files"])
        return {key: Path(path) for key, path, _ in finished["files"]} if intact else None

    def finish(self, out: Path, paths: dict[Any, Path]) -> None:
        """The result now stands for the parts, which would take as much room again."""
        if self.checks_parts or not all(isinstance(key, str | int | None) for key in paths):
            return
        files = [(key, str(path), result_stamp(path)) for key, path in paths.items()]
        finished = {"out": os.path.realpath(out), "files": files}
        self.manifest = replace(self.manifest, finished=finished)
        self._save_manifest()
        self._forget_parts()

    @property
    def folder(self) -> Path:
        """For the outputs that workers store."""
        return self._run.path.absolute() / f"rows-{self.manifest.token}"

    def _forget_parts(self) -> None:
        self._file.truncate(0)
        for folder in self._run.path.glob(f"rows-{'[0-9a-f]' * 16}"):
            shutil.rmtree(folder, ignore_errors=True)

    def _save_manifest(self) -> None:
        self._run.write_manifest(**asdict(self.manifest))


def any_bad(pieces: Pieces) -> bool:
    return any(isinstance(piece, Bad) for piece in pieces)


def _agree(old: Any, new: Any) -> bool:
    ones, others = leaves(old), leaves(new)
    keys = [[piece and list(piece[1]) for piece in each] for each in (old, new)]
    return keys[0] == keys[1] and len(ones) == len(others) and all(map(_same, ones, others))


def _same(one: Any, other: Any) -> bool:
    if not (isinstance(one, float | np.floating) or getattr(one, "dtype", np.dtype(int)).kind in "fc"):
        digest: Callable[[Any], bytes] = Fingerprinter([], fixed=False)
        return digest(one) == digest(other)
    one, other = np.asarray(one), np.asarray(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    largest = float(abs(one[np.isfinite(one)]).max(initial=0))
    share = _HALF_TOLERANCE if one.dtype == np.float16 else _TOLERANCE
    return np.allclose(one, other, rtol=0, atol=share * largest, equal_nan=True)
