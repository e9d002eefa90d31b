"""Tables of positions as people save them: finding the separator, the header and the rows."""

import csv
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.positions.headings import KNOWN_HEADINGS, is_header
from gpujobs.loaders.positions.table import Table, number

MAX_TEXT_BYTES = 256 << 20
_TOP_LINES = 200
_SEPARATORS = "\t;,| "


def read_text(path: Path) -> Table:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path.name} is larger than the limit of 256 MiB for text: save it as .npy")
    # Bytes that aren't UTF-8 can only be in the user's own columns, and go back out as they came.
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        top = list(itertools.islice(file, _TOP_LINES))
        if any("\0" in line for line in top):
            raise InputError(f"{path.name} is not UTF-8 text: save it as CSV UTF-8")
        if len(top) < _TOP_LINES and not "".join(top).strip('" \t\r\n'):  # as NumPy and pandas save no rows
            return Table(path.name, None, [], np.arange(0))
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
        if cells := _trimmed(cells):
            yield line, cells
        line = reader.line_num + 1


def _trimmed(cells: Iterable[str]) -> list[str]:
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _is_comment(cells: list[str]) -> bool:
    """A row that starts with a spreadsheet's #DIV/0! is no comment."""
    return cells[0][:2] in ("#", "# ") or (cells[0].startswith("#") and not _count_numbers(cells))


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
        end = top[line - 1].rstrip("\r\n ")
        unnamed = [""] * (len(end) - len(end.rstrip(separator + " ")))
        return separator, line + 1, (cells[0].removeprefix("# "), *cells[1:], *unnamed)
    for separator, rows in readings.items():
        for index, (line, cells) in enumerate(rows):
            if _count_numbers(cells) == len(cells) >= 2:
                return separator, _first_line(name, rows[:index], line, len(cells)), None
    raise InputError(f"{name} has no row of coordinates, and no header with {KNOWN_HEADINGS}")


def _first_line(name: str, above: list[tuple[int, list[str]]], line: int, width: int) -> int:
    """Where a table without a header starts. A mistyped first row must not pass for a title."""
    for earlier, cells in above:
        if _is_comment(cells):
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
    named = _trimmed(headings or ())
    lines, flat = [], []
    for line, cells in rows:
        if _is_comment(cells) or cells == named:
            continue
        if any(_count_numbers(more.split(separator)) >= 2 for more in cells[-1].splitlines()[1:]):
            raise InputError(f"{name}, row {line}: a quote is opened and not closed")
        width = width or len(cells)
        if len(cells) > width:
            raise InputError(
                f"{name}, row {line}: it has {len(cells)} cells, but the table has {width} columns. "
                "With decimal commas, separate the columns by semicolons"
            )
        lines.append(line)
        flat += cells + [""] * (width - len(cells))
    columns = list(np.array(flat, object).reshape(-1, width).T)
    while lines and headings and not headings[-1] and not any(columns[-1]):
        headings, columns = headings[:-1], columns[:-1]
    _refuse_summary(name, columns, lines)
    return Table(name, headings, columns, np.array(lines, np.intp), separator)


def _refuse_summary(name: str, columns: list[np.ndarray], lines: list[int]) -> None:
    """A spreadsheet's total, or the four rows of Fiji's Summarize, could pass for positions."""
    for column in columns[:2] if lines else ():
        last = [cell.casefold() for cell in column[-4:]]
        count = 4 if last == ["mean", "sd", "min", "max"] else last[-1] in ("total", "sum", "average")
        if count:
            raise InputError(f"{name}, row {lines[-count]}: {column[-count]!r} starts a summary: remove it")
