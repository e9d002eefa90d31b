"""A table's cells, and the numbers that they spell."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.loaders.positions.headings import SCAN_HEADINGS, key_of
from gpujobs.loaders.volumes import Volume, split_name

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
        return replace(self, columns=[column[chosen] for column in self.columns], rows=self.rows[chosen])

    @cached_property
    def scans(self) -> dict[str, list[int]]:
        """The rows of each scan, by its name without folder and suffix. Empty if no column names scans."""
        rows = defaultdict(list)
        if (index := self.index_of(SCAN_HEADINGS)) is not None:
            for row, cell in enumerate(self.columns[index].tolist()):
                rows[str(cell)].append(row)
        if "" in rows and len(rows) > 1:
            raise InputError(f"{self.name}, row {self.rows[rows[''][0]]}: it names no scan: fill that in")
        scans: dict[str, list[int]] = defaultdict(list)
        for cell, found in rows.items():
            scans[scan_name(cell)] += found
        return {scan: sorted(found) for scan, found in scans.items()}

    def rows_of(self, volume: Volume) -> list[int]:
        """Those that name it: by its file, with the folders before it as in `ann_study_2`, or by its UID."""
        folders = volume.path.parent.parts if volume.path else ()
        name = scan_name(volume.name)
        if rows := self.scans.get(name):
            return self._in_folder(rows, folders, name)
        ways = ("_".join((*folders[start:], name)) for start in range(len(folders)))
        return next(
            (self.scans[each] for each in (*ways, volume.source.uid) if each and each in self.scans), []
        )

    def _in_folder(self, rows: list[int], folders: tuple[str, ...], name: str) -> list[int]:
        """Scans of one name, such as `ann/ct.nii` and `bob/ct.nii`, are told apart by their folders."""
        cells = list(map(str, self.columns[self.index_of(SCAN_HEADINGS) or 0][rows].tolist()))
        stated = {cell: Path(cell.strip().replace("\\", "/")).parent.parts for cell in set(cells)}
        levels = zip(*filter(None, stated.values()), strict=False)
        common = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
        own = {cell for cell, parts in stated.items() if _ends_with(folders, parts[common:])}
        if not own:
            raise InputError(
                f"{self.name} names several scans {name!r}, such as {min(cells)[:70]!r}, and none in the "
                f"folder {Path(*folders)}: correct their folders, or keep only this scan's rows"
            )
        return [row for row, cell in zip(rows, cells, strict=True) if cell in own]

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


@dataclass(frozen=True, eq=False)
class Positions:
    voxels: np.ndarray
    """int64, (N, spatial rank), in array order, all inside the volume."""
    table: Table
    """The same N rows with their own columns."""
    coordinate_columns: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.voxels)

    def column(self, *names: str) -> list[str] | None:
        """The cells under the first of these headings that the table has, in any letter case."""
        index = self.table.index_of(names)
        return None if index is None else [str(cell) for cell in self.table.columns[index].tolist()]


def _ends_with(parts: tuple[str, ...], end: tuple[str, ...]) -> bool:
    return not end or parts[-len(end) :] == end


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
