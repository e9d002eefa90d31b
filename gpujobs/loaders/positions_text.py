"""Tables of positions as people save them: finding the separator, the header and the numbers."""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.positions_columns import KNOWN_HEADINGS, SCAN_HEADINGS, is_header, key_of
from gpujobs.loaders.volumes import split_name

MAX_TEXT_BYTES = 256 << 20
_TOP_LINES = 200
_SEPARATORS = "\t;,| "
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,' ])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_TYPESET = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    headings: tuple[str, ...] | None
    columns: Sequence[np.ndarray]
    """Numbers, or the cells' text as objects."""
    rows: np.ndarray
    """Each row's number in messages: a text file's line, or an array's index."""
    separator: str = ""

    def index_of(self, names: Iterable[str]) -> int | None:
        """The column with the first of these headings that the table has."""
        keys = [key_of(heading) for heading in self.headings or ()]
        return next((keys.index(key) for key in map(key_of, names) if key in keys), None)

    def take(self, chosen: Any) -> "Table":
        columns = [column[chosen] for column in self.columns]
        return Table(self.name, self.headings, columns, self.rows[chosen], self.separator)

    @cached_property
    def scans(self) -> dict[str, list[int]]:
        """The rows of each scan, by its name without folder and suffix. Empty if no column names scans."""
        rows = defaultdict(list)
        if (index := self.index_of(SCAN_HEADINGS)) is not None:
            for row, cell in enumerate(self.columns[index].tolist()):
                rows[str(cell)].append(row)
        scans: dict[str, list[int]] = defaultdict(list)
        for cell, found in rows.items():
            scans[scan_name(cell)] += found
        return {scan: sorted(found) for scan, found in scans.items()}

    def numbers(self, indices: Sequence[int], largest: float) -> np.ndarray:
        """The columns as floats. No value is expected beyond `largest`, which settles most cases of 1,234."""
        columns = [self.columns[index] for index in indices]
        if self.separator:
            self._refuse_two_readings(columns, largest)
        values = np.stack([_floats(column) for column in columns], axis=1)
        if not np.isfinite(values).all():
            row, place = np.argwhere(~np.isfinite(values))[0]
            heading = self.headings[indices[place]] if self.headings else f"column {indices[place] + 1}"
            cell = str(columns[place][row])
            problem = f"is {cell[:40]!r}, not a number" if cell else "is empty"
            raise InputError(f"{self.name}, row {self.rows[row]}: {heading} {problem}: correct or remove it")
        return values

    def _refuse_two_readings(self, columns: list[np.ndarray], largest: float) -> None:
        for mark in ",." if self.separator == ";" else ",":
            marked = [(row, cell) for column in columns for row, cell in enumerate(column) if mark in cell]
            if any(_PLAIN.fullmatch(cell) and not _TWO_WAYS.fullmatch(cell) for _, cell in marked):
                continue
            for row, cell in marked:
                if _TWO_WAYS.fullmatch(cell) and abs(large := int(cell.replace(mark, ""))) < largest:
                    raise InputError(
                        f"{self.name}, row {self.rows[row]}: {cell} could be {large} or {large / 1000}: "
                        "save the table with commas between columns, decimal points and no thousands marks"
                    )


def scan_name(text: str) -> str:
    """The suffix goes only if it is a word: a series UID ends in a dot and digits."""
    name = re.split(r"[/\\]", text.strip())[-1]
    stem, suffix = split_name(name)
    return stem if suffix[1:2].isalpha() else name


def number(cell: str) -> float:
    """A cell's value with either decimal mark, or NaN."""
    cell = cell.translate(_TYPESET).strip()
    if not _PLAIN.fullmatch(cell):
        if not (grouped := _GROUPED.fullmatch(cell)):
            return math.nan
        cell = cell.replace(grouped["mark"], "")
    return float(cell.replace(",", "."))


def _floats(column: np.ndarray) -> np.ndarray:
    try:
        return column.astype(np.float64)
    except (ValueError, TypeError):
        return np.array([number(str(cell)) for cell in column], np.float64)


def read_text(path: Path) -> Table:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path.name} is larger than the limit of 256 MiB for text: save it as .npy")
    # Bytes that aren't UTF-8 can only be in the user's own columns, and go back out as they came.
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        top = list(itertools.islice(file, _TOP_LINES))
        if any("\0" in line for line in top):
            raise InputError(f"{path.name} is not UTF-8 text: save it as CSV UTF-8")
        try:
            separator, first, headings = _find_start(path.name, top)
            rows = (row for row in _rows(itertools.chain(top, file), separator) if row[0] >= first)
            return _collect(path.name, headings, rows, separator)
        except csv.Error as error:
            raise InputError(f"{path.name} can't be read as a table ({error}): check its quotes") from None


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that isn't blank, without empty cells at its end."""
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells
        line = reader.line_num + 1


def _count_numbers(cells: list[str]) -> int:
    return sum(not math.isnan(number(cell)) for cell in cells)


def _find_start(name: str, top: list[str]) -> tuple[str, int, tuple[str, ...] | None]:
    """The separator, the first line of data and the headings. Titles above them are passed over."""
    readings = {separator: list(_rows(top, separator)) for separator in _SEPARATORS}
    headers: list[tuple[bool, int, int, str, list[str]]] = []
    for separator, rows in readings.items():
        for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, [])], strict=False):
            if separator == " " and cells[0] == "#":
                cells = cells[1:]
            if is_header(cells):
                # A title can mention x and y too. The header is the one that has numbers under it.
                headers.append((_count_numbers(below) < 2, line, len(headers), separator, cells))
    if headers:
        _, line, _, separator, cells = min(headers)
        return separator, line + 1, (cells[0].removeprefix("# "), *cells[1:])
    for separator, rows in readings.items():
        for index, (line, cells) in enumerate(rows):
            if _count_numbers(cells) == len(cells) >= 2:
                return separator, _first_line(name, rows[:index], line, len(cells)), None
    raise InputError(f"{name} has no row of coordinates, and no header with {KNOWN_HEADINGS}")


def _first_line(name: str, above: list[tuple[int, list[str]]], line: int, width: int) -> int:
    """Where a table without a header starts. A mistyped first row must not pass for a title."""
    for earlier, cells in above:
        if cells[0].startswith("#"):
            continue
        if 2 * _count_numbers(cells) >= len(cells):
            return earlier
        if len(cells) == width:
            raise InputError(
                f"{name}, row {earlier}: {', '.join(cells)[:60]!r} names no coordinates: "
                f"call them {KNOWN_HEADINGS}, or remove the row to mean array order"
            )
    return line


def _collect(
    name: str, headings: tuple[str, ...] | None, rows: Iterable[tuple[int, list[str]]], separator: str
) -> Table:
    width = len(headings or ())
    lines, flat = [], []
    for line, cells in rows:
        comment = cells[0].startswith("#") and (len(cells) != width or _count_numbers(cells) < 2)
        if comment or tuple(cells) == headings:
            continue
        if "\n" in cells[-1] and len(cells) < width:
            raise InputError(f"{name}, row {line}: a quote is opened and not closed")
        width = width or len(cells)
        if len(cells) > width:
            raise InputError(
                f"{name}, row {line}: it has {len(cells)} cells, but the table has {width} columns. "
                "With decimal commas, separate the columns by semicolons"
            )
        lines.append(line)
        flat += cells + [""] * (width - len(cells))
    if not lines:
        raise InputError(f"{name} has a header but no positions")
    columns = list(np.array(flat, object).reshape(-1, width).T)
    return Table(name, headings, columns, np.array(lines), separator)
