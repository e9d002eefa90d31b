"""Files whose lines or records are rows: text, JSONL, CSV and Parquet."""

import csv
import gzip
import json
import sys
import zlib
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any

from gpujobs.errors import InputError, require
from gpujobs.inference.rows.sources import Rows, Unreadable
from gpujobs.log.stored import check_unchanged, file_fingerprint, stamp_of
from gpujobs.text import counted, listed, note

_MARK_EVERY = 256
_TOP_ROWS = 200
_PARQUET_ROWS, _PARQUET_BYTES = 256, 4 << 20
_BOM = b"\xef\xbb\xbf"
_NOT_UTF8 = Unreadable("it is not UTF-8 text; save the file as UTF-8")


class TableFile(Rows):
    """With `columns`, its rows need to have only those."""

    count: int
    in_workers = True
    headings: Sequence[str] = ()
    """As far as they are known before the rows are read."""

    def __init__(self, path: Path) -> None:
        self.path, self.files, self.name = path.absolute(), (path.absolute(),), str(path)
        self.columns: Sequence[str] | None = None
        self._stamp = stamp_of(path)
        self._cursors: dict[str, tuple[int, Iterator[tuple[int, Any]]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cursors": {}}

    def records(self, near: int) -> tuple[int, Iterator[tuple[int, Any]]]:
        """The line and raw form of each row, from one at or before `near`, whose index comes first."""
        raise NotImplementedError

    def parse(self, raw: Any) -> Any:
        return raw

    def read(self, start: int, stop: int) -> Any:
        rows = [self.parse(raw) for _, raw in self._between("rows", start, stop)]
        check_unchanged(self.path, self._stamp)
        return rows

    def place(self, index: int) -> str:
        return f"{self.name}, line {self._between('places', index, index + 1)[0][0]}"

    def close(self, purpose: str) -> None:
        self._cursors.pop(purpose, None)

    def identity(self) -> Any:
        return type(self).__name__, file_fingerprint(self.path)

    def _between(self, purpose: str, start: int, stop: int) -> list[tuple[int, Any]]:
        """It reads on from where it was, unless it can get closer by seeking."""
        position, records = self._cursors.pop(purpose, (-1, iter(())))
        if position != start:
            nearest = self.records(start)
            position, records = (position, records) if nearest[0] <= position < start else nearest
        found = list(islice(records, start - position, stop - position))
        if stop < self.count:
            self._cursors[purpose] = (stop, records)
        return found

    def _open(self) -> IO[bytes]:
        return gzip.open(self.path) if self._is_packed else open(self.path, "rb")  # type: ignore[return-value]

    @property
    def _is_packed(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def _refuse_other_encodings(self) -> None:
        with self._open() as file:
            top = file.read(4096)
        if top.startswith((b"\xff\xfe", b"\xfe\xff")) or 4 * top.count(0) > len(top):
            raise InputError(f"{self.name} is not UTF-8 text: save it as UTF-8")


class TextFile(TableFile):
    """Each line is a row, even an empty one."""

    lone_column: str | None = "text"
    skips_blanks = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._refuse_other_encodings()
        self._marks, self.count = array("q"), 0
        """The offset and the line of every so many rows."""
        self.in_workers = not self._is_packed
        with self._open() as file:
            if b"\r" in (first := file.readline(1 << 16)).rstrip() and b"\n" not in first:
                raise InputError(f"{self.name} ends its lines with CR alone: save it with LF or CRLF")
        for line, offset, _ in self._lines(0, 1):
            if not self.count % _MARK_EVERY:
                self._marks.extend((offset, line))
            self.count += 1

    def records(self, near: int) -> tuple[int, Iterator[tuple[int, Any]]]:
        mark = 0 if self._is_packed else min(near, self.count - 1) // _MARK_EVERY
        offset, line = self._marks[2 * mark : 2 * mark + 2] or (0, 1)
        return max(0, mark) * _MARK_EVERY, ((line, raw) for line, _, raw in self._lines(offset, line))

    def _lines(self, offset: int, first: int) -> Iterator[tuple[int, int, bytes]]:
        with self._open() as file:
            file.seek(offset)
            for line, whole in enumerate(file, first):
                raw = whole if offset else whole.removeprefix(_BOM)
                if raw and not (self.skips_blanks and raw.isspace()):
                    yield line, offset, raw
                offset += len(whole)

    def parse(self, raw: Any) -> Any:
        try:
            return raw.removesuffix(b"\n").removesuffix(b"\r").decode()
        except UnicodeDecodeError:
            return _NOT_UTF8


class JsonLinesFile(TextFile):
    skips_blanks, lone_column = True, None

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        top = self.read(0, _TOP_ROWS)
        with self._open() as file:
            opening = file.read(64).removeprefix(_BOM).lstrip()[:1]
        is_lone_list = self.count == 1 and isinstance(top[0], list) and self.path.suffix.lower() == ".json"
        if is_lone_list or (opening == b"[" and isinstance(top[0], Unreadable)):
            raise InputError(f"{self.name} is one JSON list; save it as JSONL, with one row on each line")
        self.headings = [*{key: None for row in top if isinstance(row, dict) for key in row}]

    def parse(self, raw: Any) -> Any:
        try:
            return json.loads(raw.decode())
        except UnicodeDecodeError:
            return _NOT_UTF8
        except (ValueError, RecursionError) as error:
            return Unreadable(f"it is not JSON: {getattr(error, 'msg', error)}")


class CsvFile(TableFile):
    """Cells stay text. Only reading from the start tells where a row begins, so the caller reads."""

    in_workers = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._refuse_other_encodings()
        csv.field_size_limit(sys.maxsize)
        is_tsv = ".tsv" in map(str.lower, path.suffixes)
        self._dialect: dict[str, Any] = {"delimiter": "\t" if is_tsv else self._separator(), "strict": True}
        try:
            self._survey()
        except InputError:
            if not is_tsv:
                raise
            self._dialect["quoting"] = csv.QUOTE_NONE  # as corpora are written, with quotes as plain text
            self._survey()

    def _separator(self) -> str:
        """The one that gives the most rows as many cells as a header has."""

        def agreement(separator: str) -> int:
            top: list[list[str]] = []
            with suppress(InputError):
                top += (cells for _, cells in islice(self._cells(delimiter=separator), _TOP_ROWS))
            header = top[_header_index(top)] if top else []
            return sum(len(cells) == len(header) for cells in top) * (len(header) > 1)

        return max(",;\t|", key=agreement)

    def _survey(self) -> None:
        top = list(islice(self._cells(**self._dialect), _TOP_ROWS))
        if not top:
            raise InputError(f"{self.name} is empty")
        self._header_line, names = top[_header_index([cells for _, cells in top])]
        self.headings = [name.strip() for name in names]
        # Only the header tells a space that was typed after each separator from one that begins a text.
        self._dialect["skipinitialspace"] = all(name.startswith(" ") for name in names[1:] or [""])
        if twice := [name for name, count in Counter(self.headings).items() if name and count > 1]:
            raise InputError(f"{self.name}, line {self._header_line}: two columns are called {twice[0]!r}")
        self.count = total = 0
        for total, (_, cells) in enumerate(self.records(0)[1], 1):
            # Spreadsheets leave empty rows at the end. Without one further up, all later rows would shift.
            if len(self.headings) == 1 or any(map(str.strip, cells)):
                self.count = total
        if top[0][0] < self._header_line:
            note(f"{self.name}: taking line {self._header_line} for the header, and those above for titles")
        if empty := total - self.count:
            note(f"{self.name}: passing over {counted(empty, 'rows')} of empty cells at its end")

    def _cells(self, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        opener: Any = gzip.open if self._is_packed else open
        with opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            reader, line = csv.reader(file, **dialect), 1
            try:
                for cells in reader:
                    if cells:
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise InputError(f"{self.name}, line {line}: check its quotes ({error})") from None

    def records(self, near: int) -> tuple[int, Iterator[tuple[int, Any]]]:
        rows = self._cells(**self._dialect)
        return 0, (each for each in rows if each[0] > self._header_line)

    def parse(self, raw: Any) -> Any:
        width = len(self.headings)
        if any(raw[width:]) or len(raw) < len(self.headings) - self.headings[1:].count(""):
            return Unreadable(f"it has {counted(len(raw), 'cells')}, and the header has {width}")
        try:
            "".join(raw).encode()
        except UnicodeEncodeError:
            return _NOT_UTF8
        return {name: cell for name, cell in zip(self.headings, raw, strict=False) if name}


def _header_index(top: list[list[str]]) -> int:
    """Above the header there may be titles: lines with text in their first cell at most."""
    width = Counter(map(len, top)).most_common(1)[0][0]
    for index, cells in enumerate(top if width > 1 else ()):
        if any(map(str.strip, cells[1:])):
            return index if len(cells) == width else 0
    return 0


class ParquetFile(TableFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._parquet() as file:
            self._groups = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
            self._schema = file.schema_arrow
        self.count, self.headings = sum(self._groups), self._schema.names

    def _parquet(self) -> Any:
        parquet = require("pyarrow.parquet", "parquet", f"reading {self.name}")
        try:
            return parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False)
        except (ValueError, OSError) as error:
            raise InputError(f"{self.name} can't be read as Parquet: {error}") from None

    def records(self, near: int) -> tuple[int, Iterator[tuple[int, Any]]]:
        first = group = 0
        while group < len(self._groups) and first + self._groups[group] <= near:
            first, group = first + self._groups[group], group + 1
        return first, self._from_group(group)

    def _from_group(self, first: int) -> Iterator[tuple[int, Any]]:
        with self._parquet() as file:
            for group in range(first, len(self._groups)):
                facts = file.metadata.row_group(group)
                fitting = _PARQUET_BYTES * facts.num_rows // max(1, facts.total_byte_size)
                size = max(1, min(_PARQUET_ROWS, fitting))
                for batch in file.iter_batches(size, [group], self.columns, use_threads=False):
                    converted = cache(batch.to_pylist)  # never, for rows that other workers have
                    yield from ((0, (converted, index)) for index in range(len(batch)))

    def parse(self, raw: Any) -> Any:
        return raw[0]()[raw[1]]

    def place(self, index: int) -> str:
        return f"{self.name}, row {index}"

    def column_types(self) -> Any:
        return self._schema


KINDS: dict[str, type[TableFile]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonLinesFile),
    **dict.fromkeys((".csv", ".tsv"), CsvFile),
    **dict.fromkeys((".parquet", ".pq"), ParquetFile),
    ".txt": TextFile,
}


def table_kind(path: Path) -> type[TableFile] | None:
    return KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def open_table(path: Path) -> TableFile:
    if not (kind := table_kind(path)):
        raise InputError(f"{path} is in no format that holds rows; those are {listed([*KINDS, '.npy'])}")
    try:
        return kind(path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None
