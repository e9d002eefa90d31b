"""The table of objects or peaks, from their fragments."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.inference.objects.fragments import Search, load
from gpujobs.inference.objects.merge import Merged
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.boxes import extent

_STATISTICS = ("mean", "std", "min", "max")


@dataclass(frozen=True)
class Frame:
    """Where the searched voxels lie: from `origin` on in the volume `like`."""

    like: Volume
    origin: tuple[int, ...]

    @property
    def letters(self) -> str:
        return self.like.spatial_axes.lower()

    def world(self) -> tuple[str, np.ndarray, np.ndarray]:
        """The world's axes, a step in it for each of ours as a column, and the place of the first voxel."""
        like, rank = self.like, len(self.origin)
        if (
            (affine := like.affine) is not None
            and np.isfinite(affine).all()
            and affine[:3, :rank].any(0).all()
        ):
            return "xyz", affine[:3, :rank], affine[:3, 3]
        return self.letters, np.diag(like.spacing or (1.0,) * rank), np.array(like.offset or (0.0,) * rank)

    def world_fields(self) -> list[Any]:
        return [(f"world_{letter}", "f8") for letter in self.world()[0]]

    def place(self, table: np.ndarray) -> None:
        """Move the table's positions by the origin, and fill in their places in the world."""
        for letter, start in zip(self.letters, self.origin, strict=True):
            for name in {letter, f"{letter}_min", f"{letter}_max"}.intersection(table.dtype.names or ()):
                table[name] += start
        for name, steps, start in zip(*self.world(), strict=True):
            table[f"world_{name}"] = sum(
                (step * table[a] for a, step in zip(self.letters, steps, strict=True)), start
            )

    def voxel_size(self) -> float:
        steps = self.world()[1]
        lengths = np.linalg.norm(steps, axis=0)
        directions = steps / lengths
        return float(lengths.prod() * np.sqrt(abs(np.linalg.det(directions.T @ directions))))


def _kept_records(search: Search, merged: Merged) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each block's records that have voxels of an object, and the table's row for each."""
    for index in range(search.grid.count):
        if (ids := merged.of_block(index)).any():
            (records,) = load(search.folder, index, "records")
            kept = (ids != 0) & (records["voxels"] != 0)
            yield records[kept], ids[kept].astype(np.intp) - 1


def object_table(search: Search, merged: Merged, frame: Frame) -> np.ndarray:
    letters, channels = frame.letters, search.intensity.channels if search.intensity else 0
    endings = [f"_{channel}" * (channels > 1) for channel in range(channels)]
    index_type = "i4" if max(frame.like.shape) < 2**31 else "i8"
    class_type = "u8" if search.finder.volume.dtype == np.uint64 else "i8"
    fields: list[Any] = [("id", "i8"), ("class", class_type), ("voxels", "i8"), ("size", "f8")]
    fields += [(letter, "f8") for letter in letters] + frame.world_fields()
    fields += [(f"{letter}_{end}", index_type) for end in ("min", "max") for letter in letters]
    fields += [(f"intensity_{name}{ending}", "f8") for ending in endings for name in _STATISTICS]
    table, moments = np.zeros(merged.count, fields), np.zeros((channels, 2, merged.count), "g")
    for letter in letters:
        table[f"{letter}_min"] = np.iinfo(index_type).max
    for ending in endings:
        table[f"intensity_min{ending}"], table[f"intensity_max{ending}"] = np.inf, -np.inf
    with np.errstate(all="ignore"):
        for records, rows in _kept_records(search, merged):
            table["class"][rows] = records["value"]
            np.add.at(table["voxels"], rows, records["voxels"])
            for axis, letter in enumerate(letters):
                np.add.at(table[letter], rows, records["sums"][:, axis].astype(float))
                np.minimum.at(table[f"{letter}_min"], rows, records["low"][:, axis].astype(index_type))
                np.maximum.at(table[f"{letter}_max"], rows, records["high"][:, axis].astype(index_type))
            for channel, ending in enumerate(endings):
                np.add.at(moments[channel, 0], rows, records["total"][:, channel])
                np.add.at(moments[channel, 1], rows, records["squares"][:, channel])
                np.minimum.at(table[f"intensity_min{ending}"], rows, records["least"][:, channel])
                np.maximum.at(table[f"intensity_max{ending}"], rows, records["most"][:, channel])
        moments /= table["voxels"]
        for (mean, squares), ending in zip(moments, endings, strict=True):
            table[f"intensity_mean{ending}"] = mean
            squares -= np.square(mean, out=mean)
            varies = table[f"intensity_min{ending}"] != table[f"intensity_max{ending}"]
            table[f"intensity_std{ending}"] = np.sqrt(squares.astype(float).clip(0)) * varies
    table["id"], table["size"] = np.arange(1, merged.count + 1), table["voxels"] * frame.voxel_size()
    for letter in letters:
        table[letter] /= table["voxels"]
    frame.place(table)
    return table


def peak_table(search: Search, merged: Merged, frame: Frame, min_distance: tuple[int, ...]) -> np.ndarray:
    count, value_type = merged.count, search.finder.volume.dtype.newbyteorder("=")
    voxels, values = np.zeros(count, np.int64), np.zeros(count, value_type)
    sums = np.zeros((count, len(min_distance)), np.int64)
    for records, rows in _kept_records(search, merged):
        values[rows] = records["value"]
        np.add.at(voxels, rows, records["voxels"])
        np.add.at(sums, rows, records["sums"])
    places = _middles(search, merged, sums / voxels[:, None]) if (voxels > 1).any() else sums
    kept = _spaced(places, min_distance)
    fields = [("id", "i8"), ("value", value_type), ("voxels", "i8"), *((a, "i8") for a in frame.letters)]
    table = np.zeros(np.count_nonzero(kept), fields + frame.world_fields())
    table["id"], table["value"], table["voxels"] = np.arange(1, len(table) + 1), values[kept], voxels[kept]
    for letter, column in zip(frame.letters, places.T, strict=True):
        table[letter] = column[kept]
    frame.place(table)
    return table


def _middles(search: Search, merged: Merged, centroids: np.ndarray) -> np.ndarray:
    """The first voxel of each flat top that is nearest to its centroid, which may lie outside it."""
    grid, least, best = search.grid, np.full(merged.count, np.inf), np.zeros(merged.count, np.int64)
    for index in (index for index in range(grid.count) if merged.of_block(index).any()):
        (runs,), box = load(search.folder, index, "runs"), grid.box(index)
        rows = merged.of_block(index)[runs["label"]] - 1
        runs, rows = runs[rows >= 0], rows[rows >= 0]
        places = np.stack(np.unravel_index(runs["start"], extent(box)), 1) + [part.start for part in box]
        places[:, -1] = np.ceil(centroids[rows, -1] - 0.5).clip(
            places[:, -1], places[:, -1] + runs["length"] - 1
        )
        distances, flat = (
            ((places - centroids[rows]) ** 2).sum(1),
            np.ravel_multi_index(tuple(places.T), grid.shape),
        )
        order = np.lexsort((flat, distances, rows))
        nearest = order[np.flatnonzero(np.diff(rows[order], prepend=-1))]
        rows, distances, flat = rows[nearest], distances[nearest], flat[nearest]
        better = (distances < least[rows]) | ((distances == least[rows]) & (flat < best[rows]))
        least[rows[better]], best[rows[better]] = distances[better], flat[better]
    return np.stack(np.unravel_index(best, grid.shape), 1)


def _spaced(places: np.ndarray, min_distance: tuple[int, ...]) -> np.ndarray:
    """Peaks that are too close have one height, or the lower would be none. The first of them stays."""
    from scipy.spatial import KDTree

    kept = np.ones(len(places), bool)
    if max(min_distance) > 1 and len(places):
        tree = KDTree(scaled := places / (np.array(min_distance) - 0.5))
        # Only those that stay are asked for their neighbours, since all pairs may be far too many.
        for index in np.flatnonzero(np.isfinite(tree.query(scaled, [2], 0, np.inf, 1)[0])).tolist():
            if kept[index]:
                kept[tree.query_ball_point(scaled[index], 1, np.inf)] = False
                kept[index] = True
    return kept
