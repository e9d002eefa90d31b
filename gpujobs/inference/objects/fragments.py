"""A block's part of each object, which workers write to the run's scratch folder and later paint from."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpujobs.inference.objects.block_grid import BlockGrid
from gpujobs.inference.objects.finders import Finder, Found
from gpujobs.inference.objects.runs import painted, runs_of
from gpujobs.inference.worker.jobs import JobReport
from gpujobs.loaders.volumes import Volume, Writer
from gpujobs.loaders.volumes.boxes import Box, extent, within
from gpujobs.log.files import atomic_file

NOWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Search:
    """What every block's job needs."""

    finder: Finder
    grid: BlockGrid
    min_size: int
    intensity: Volume | None
    folder: Path


def fragment_file(folder: Path, index: int) -> Path:
    return folder / str(index // 1000) / f"{index}.npz"


def load(folder: Path, index: int, *names: str) -> list[np.ndarray]:
    """Of `records`, with a row for each label and 0; `runs`; and the seams' runs `lowerN` and `upperN`."""
    with np.load(fragment_file(folder, index), allow_pickle=False) as file:
        return [file[name] for name in names]


def is_whole(folder: Path, index: int) -> bool:
    """Files aren't synced, so a power cut may have left one damaged. Its checksums tell."""
    try:
        with zipfile.ZipFile(fragment_file(folder, index)) as file:
            return file.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def label_block(search: Search, index: int, state: Any = None) -> JobReport:
    report, grid, (below, above) = JobReport(), search.grid, search.finder.seam
    core = grid.box(index)
    with report.timing("compute"):
        found = search.finder.find(grid, core, box := grid.widened(core, below, above), state)
        parts = {"runs": runs_of(found.labels[within(core, box)])}
        for axis, part in enumerate(within(core, box)):
            for name, edge in (("lower", part.start), ("upper", part.stop)):
                if 0 < box[axis].start + edge < grid.shape[axis]:
                    band = slice(max(0, edge - below[axis]), edge + above[axis])
                    parts[f"{name}{axis}"] = runs_of(
                        np.moveaxis(found.labels[(slice(None),) * axis + (band,)], axis, 0)
                    )
        records = _measure(search, core, within(core, box), found, parts["runs"])
        arrays = _without_small(records, parts, search.min_size)
    with report.timing("write"):
        (path := fragment_file(search.folder, index)).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            np.savez(file, **arrays)
    return report


def _without_small(records: np.ndarray, parts: dict[str, np.ndarray], min_size: int) -> dict[str, Any]:
    """What no seam touches is whole, so the caller needn't hear of it if it is too small."""
    kept = records["voxels"] >= max(1, min_size)
    for name in parts.keys() - {"runs"}:
        kept[parts[name]["label"]] = True
    kept[0] = True
    numbers = (np.cumsum(kept) - 1) * kept
    for runs in parts.values():
        runs["label"] = numbers[runs["label"]]
    return {**parts, "runs": parts["runs"][parts["runs"]["label"] != 0], "records": records[kept]}


def _measure(search: Search, core: Box, inner: Box, found: Found, runs: np.ndarray) -> np.ndarray:
    rank, channels = len(core), search.intensity.channels if search.intensity else 0
    value_type = np.dtype("u1") if found.values is None else found.values.dtype.newbyteorder("=")
    fields: list[Any] = [("first", "<i8"), ("voxels", "<i8"), ("marked", "?"), ("value", value_type)]
    fields += [(name, "<i8", (rank,)) for name in ("sums", "low", "high")]
    # Long doubles hold sums of whole numbers exactly, and keep a small spread beside a large mean.
    fields += [
        (name, kind, (channels,))
        for name, kind in (("total", "g"), ("squares", "g"), ("least", "d"), ("most", "d"))
    ]
    records = np.zeros(found.length + 1, fields)
    records["first"] = NOWHERE
    if found.marked is not None:
        records["marked"][found.marked] = True
    if not len(runs):
        return records
    order = np.argsort(runs["label"], kind="stable")
    labels, lengths = runs["label"][order], runs["length"][order].astype(np.int64)
    firsts = np.flatnonzero(np.diff(labels, prepend=0))
    rows, local = labels[firsts], np.unravel_index(runs["start"][order], extent(core))
    places = [each + part.start for each, part in zip(local, core, strict=True)]
    records["first"][rows] = np.ravel_multi_index([each[firsts] for each in places], search.grid.shape)
    records["voxels"][rows] = np.add.reduceat(lengths, firsts)
    records["value"][rows] = (
        1 if found.values is None else found.values[inner][tuple(each[firsts] for each in local)]
    )
    for axis, starts in enumerate(places):
        span = lengths if axis == rank - 1 else 1
        records["sums"][rows, axis] = np.add.reduceat(lengths * (2 * starts + span - 1) // 2, firsts)
        records["low"][rows, axis] = np.minimum.reduceat(starts, firsts)
        records["high"][rows, axis] = np.maximum.reduceat(starts + span, firsts)
    if search.intensity:
        foreground, offsets = (
            found.labels[inner] != 0,
            np.cumsum(runs["length"], dtype=np.int64) - runs["length"],
        )
        for channel, intensities in enumerate(search.intensity.read(core)):
            values = intensities[foreground]
            long = values.astype("g")
            steps = (
                ("total", np.add, long),
                ("squares", np.add, long * long),
                ("least", np.minimum, values),
                ("most", np.maximum, values),
            )
            for name, step, each in steps:
                records[name][rows, channel] = step.reduceat(step.reduceat(each, offsets)[order], firsts)
    return records


def paint_block(folder: Path, index: int, box: Box, ids: np.ndarray, writer: Writer) -> JobReport:
    """`ids` are those of the block's labels."""
    report = JobReport()
    if ids.any():
        with report.timing("compute"):
            (runs,) = load(folder, index, "runs")
            labels = painted(runs, ids.astype(writer.dtype)[runs["label"]], extent(box))
        with report.timing("write"):
            writer.write(box, labels[None])
    return report
