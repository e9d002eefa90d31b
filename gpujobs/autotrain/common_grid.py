"""The orientation and voxel size to which all scans are brought, in training and then in inference."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import mode
from typing import TypeVar

import numpy as np

from gpujobs.autotrain.configure import THINNEST_VOLUME
from gpujobs.autotrain.file_pairs import Problems
from gpujobs.autotrain.options import TrainOptions
from gpujobs.errors import InputError
from gpujobs.loaders.training_scan import TrainingScan
from gpujobs.loaders.volumes import Volume
from gpujobs.loaders.volumes.geometry import Geometry, shown_spacing, spacing_of
from gpujobs.loaders.volumes.orientation import orientation_of
from gpujobs.text import counted, listed, note

T = TypeVar("T")
THICK = 3
"""Slices are thick if they lie more than this many voxels apart."""
_MOST_NAMED = 5


def choose(volumes: Sequence[Volume], options: TrainOptions) -> Geometry:
    """What is typical of the scans, so that those which agree stay as they are."""
    stated = Geometry.stated(options.orientation, options.spacing)
    problems = Problems()
    for volume in volumes:
        for name in stated.lacking(volume):
            problems.add(f"scans that don't state their {name}, as --{name} needs", volume.name)
    problems.raise_any()
    orientation = stated.orientation
    if options.orientation is None and (found := _known(list(map(orientation_of, volumes)))):
        orientation = max(sorted(set(found)), key=Counter(found).__getitem__)
    geometry = _with_depth(Geometry(orientation), volumes)
    turned = [geometry.turn(volume).view(volume) for volume in volumes]
    rank, depth = len(turned[0].shape), turned[0].depth_axis
    thin = np.median([volume.shape[depth] for volume in turned]) < THINNEST_VOLUME
    # A 2-D model doesn't see across the slices, so they stay as they are.
    sliced = rank == 3 and (len(options.patch) == 2 if options.patch else thin)
    spacing = stated.spacing
    if spacing and len(spacing) == 1:
        spacing *= rank - sliced
    if options.spacing is None and (sizes := _known(list(map(spacing_of, turned)))):
        spacing = typical_spacing(np.delete(sizes, depth, axis=1) if sliced else np.array(sizes))
    return replace(geometry, spacing=spacing)


def _known(values: list[T | None]) -> list[T]:
    """Those that the scans state, unless most don't."""
    known = [value for value in values if value]
    return known if 2 * len(known) >= len(values) else []


def _with_depth(geometry: Geometry, volumes: Sequence[Volume]) -> Geometry:
    """Slices are those of the files. Where these disagree, they go along the thick or the short axis."""
    turns = [(geometry.turn(volume), volume) for volume in volumes if orientation_of(volume)]
    if not (geometry.orientation and turns):
        return geometry
    stored = [turn.order.index(volume.depth_axis) for turn, volume in turns]
    shape = np.median([turn.shape for turn, _ in turns], axis=0)
    sizes = np.median([spacing_of(turn.view(volume)) or () for turn, volume in turns], axis=0)
    depth = mode(stored)
    if len(set(stored)) > 1 and shape.min() < THINNEST_VOLUME:
        depth = int(shape.argmin())
    elif len(set(stored)) > 1 and sizes.max() > 1.5 * np.median(sizes):
        depth = int(sizes.argmax())
    return geometry if depth == turns[0][0].letters.index("Z") else replace(geometry, depth_axis=depth)


def typical_spacing(sizes: np.ndarray) -> tuple[float, ...]:
    """From a row for each scan, each axis's median. It is a size that some scan has, the finer of two.

    Thick slices would cost the thinner scans what little they have along that axis, so they get the
    tenth percentile, though nothing finer than the other axes.
    """
    typical = np.percentile(sizes, 50, axis=0, method="lower")
    thickest, others = typical.argmax(), np.sort(typical)[-2]
    if typical[thickest] > THICK * others:
        typical[thickest] = max(np.percentile(sizes[:, thickest], 10, method="lower"), others)
    return tuple(float(f"{size:.7g}") for size in typical)  # headers hold float32


def scans_on(geometry: Geometry, volumes: Sequence[Volume]) -> list[TrainingScan]:
    problems, scans = Problems(), []
    for volume in volumes:
        try:
            scans.append(TrainingScan.of(volume, geometry))
        except InputError as error:
            problems.add("scans that can't be resampled (see --spacing)", str(error))
    problems.raise_any()
    return scans


def note_leftovers(geometry: Geometry, scans: Sequence[TrainingScan], options: TrainOptions) -> None:
    """Say where the scans may still differ, unless the user has asked for that."""
    volumes = [scan.stored for scan in scans]
    for name, find in (("orientation", orientation_of), ("spacing", spacing_of)):
        lacking = [volume.name for volume in volumes if not find(volume)]
        if getattr(options, name) is None and 0 < len(lacking) < len(volumes):
            which = "they" if getattr(geometry, name) else "all scans"
            note(
                f"the {name} of {len(lacking)} of {counted(len(volumes), 'scans')} is unknown, so {which} "
                f"are taken as they are, which is right only if it is alike: {listed(lacking, _MOST_NAMED)}"
            )
    found = sorted({orientation_of(volume) or "" for volume in volumes} - {""})
    if len(found) > 1 and not (geometry.orientation or options.orientation):
        note(f"the scans' orientations differ ({listed(found, _MOST_NAMED)}), and this run doesn't turn them")
    sizes = np.array([scan.spacing for scan in scans if scan.spacing and not geometry.spacing] or [(1.0,)])
    if (spread := (sizes.max(axis=0) / sizes.min(axis=0)).max()) > 2 and options.spacing is None:
        note(f"voxel sizes differ by up to {spread:.1f} times, and this run doesn't resample the scans")


def in_words(geometry: Geometry, scans: Sequence[TrainingScan]) -> list[str]:
    words = []
    if geometry.orientation:
        turned = sum(scan.is_turned for scan in scans)
        words.append(f"orientation {geometry.orientation}" + f" ({turned} turned)" * bool(turned))
    if geometry.spacing:
        resampled = sum(scan.is_resampled for scan in scans)
        words.append(
            f"spacing {shown_spacing(geometry.spacing)}" + f" ({resampled} resampled)" * bool(resampled)
        )
    return words
