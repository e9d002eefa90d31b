"""Labelled positions from the user's tables: a voxel and a class's name in each row."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from gpujobs.autotrain import file_pairs
from gpujobs.autotrain.dataset import check_alike
from gpujobs.autotrain.file_names import FileNames, stem_of
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.loaders.positions import Positions, Table, read_positions, read_table
from gpujobs.loaders.positions.table import number
from gpujobs.loaders.training_volumes import open_for_training
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.formats import is_folder

CLASS_HEADINGS = ("class", "label", "category", "type")


@dataclass(frozen=True)
class Labelled:
    volume: Volume
    voxels: np.ndarray
    names: list[str] | None
    """None if the table has no column of classes. Numbers are spelt plainly, and words in lower case."""


def read_labelled(options: TrainOptions) -> list[Labelled]:
    problems, found = file_pairs.Problems(), []
    for volume, table in _tables(options, problems):
        with problems.reading():
            positions = read_positions(table, volume)
            found.append(Labelled(volume, positions.voxels, _names(positions)))
    check_alike([each.volume for each in found], problems)
    return found


def _tables(options: TrainOptions, problems: file_pairs.Problems) -> Sequence[tuple[Volume, Path | Table]]:
    """Each image's table: its own, or one that names the scan in every row."""
    assert options.positions
    images, files = file_pairs.find(options)
    scans = file_pairs.scans_among(images, files)
    if len(files) > 1 or len(images) == 1 or is_folder(options.positions[0].expanduser()):
        own = dict(file_pairs.pair_given(options.images, [*scans], files, problems))
        volumes = _opened({scan: scans[scan] for scan in own}, options, problems)
        return [(volume, own[scan]) for scan, volume in volumes.items()]
    table = read_table(files[0])
    scans = file_pairs.scans_among(images, [Path(f"{name}.csv") for name in table.scans])
    if len(scans) == 1:
        return [(volume, table) for volume in _opened(scans, options, problems).values()]
    if not table.scans:
        raise InputError(
            f"{table.name} doesn't say which of the {len(scans)} images each row belongs to; "
            "add a column 'image' with their names, or give a folder with a table for each"
        )
    volumes, names = _opened(scans, options, problems), FileNames([*scans])
    rows = {scan: table.rows_of(volume) for scan, volume in volumes.items()}
    for scan in (scan for scan in volumes if not rows[scan]):
        problems.add(f"images without a row in {table.name}", names.shown(scan))
    if len(taken := set(chain(*rows.values()))) < sum(map(len, rows.values())):
        raise InputError(f"several images have one name in {table.name}; write their folders there too")
    if any(is_folder(path.expanduser()) for path in options.images):
        unread = {stem_of(scan) for scan in scans if scan not in volumes}
        for name, wanted in table.scans.items():
            if name not in unread and not taken.issuperset(wanted):
                problems.add(f"scans in {table.name} without an image", name)
    return [(volume, table) for scan, volume in volumes.items() if rows[scan]]


def _opened(
    scans: dict[Path, Path | list[Path]], options: TrainOptions, problems: file_pairs.Problems
) -> dict[Path, Volume]:
    volumes = {}
    for scan, files in scans.items():
        with problems.reading():
            volumes[scan] = open_for_training(files, options.axes, options.dataset)
    return volumes


def _names(positions: Positions) -> list[str] | None:
    if (cells := positions.column(*CLASS_HEADINGS)) is None:
        return None
    names = {cell: _name(cell) for cell in set(cells)}
    for row, cell in zip(positions.table.rows, cells, strict=True):
        if names[cell] is None:
            found = f"is {cell[:40]!r}" if cell.strip() else "is empty"
            raise InputError(
                f"{positions.table.name}, row {row}: the class {found}: give a word, or a whole number from 0"
            )
    return [names[cell] or "" for cell in cells]


def _name(cell: str) -> str | None:
    if np.isnan(value := number(cell)):
        word = " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
        return {"false": "0", "true": "1", "": None, "nan": None}.get(word, word)
    return str(int(value)) if 0 <= value < 2**31 and value.is_integer() else None
