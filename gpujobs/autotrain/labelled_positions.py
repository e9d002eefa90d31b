"""Labelled positions from the user's tables: a voxel and a class's name in each row."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpujobs.autotrain import file_pairs
from gpujobs.autotrain.dataset import check_alike
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.loaders.positions import Positions, Table, read_positions, read_table
from gpujobs.loaders.positions.table import number, scan_name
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
    for path, table in _tables(options, problems):
        with problems.reading():
            volume = open_for_training(path, options.axes, options.dataset)
            positions = read_positions(table, volume)
            found.append(Labelled(volume, positions.voxels, _names(positions)))
    check_alike([each.volume for each in found], problems)
    return found


def _tables(
    options: TrainOptions, problems: file_pairs.Problems
) -> list[tuple[Path | list[Path], Path | Table]]:
    """Each image's table: its own, or one that names the scan in every row."""
    assert options.positions
    images, files = file_pairs.find(options)
    scans = file_pairs.scans_among(images, files)
    if len(files) > 1 or len(images) == 1 or is_folder(options.positions[0].expanduser()):
        return [
            (scans[s], own) for s, own in file_pairs.pair_given(options.images, [*scans], files, problems)
        ]
    table = read_table(files[0])
    scans = file_pairs.scans_among(images, [Path(f"{name}.csv") for name in table.scans])
    if len(images := [*scans]) == 1:
        return [(scans[images[0]], table)]
    if not table.scans:
        raise InputError(
            f"{table.name} doesn't say which of the {len(images)} images each row belongs to; "
            "add a column 'image' with their names, or give a folder with a table for each"
        )
    named = {scan_name(image.name): image for image in images}
    for name, image in named.items():
        if name not in table.scans:
            problems.add(f"images without a row in {table.name}", image.name)
    if any(is_folder(path.expanduser()) for path in options.images):
        for name in (name for name in table.scans if name not in named):
            problems.add(f"scans in {table.name} without an image", name)
    return [(scans[image], table) for image in images if scan_name(image.name) in table.scans]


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
