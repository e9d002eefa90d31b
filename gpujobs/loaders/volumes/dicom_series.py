"""From frames in any order to one regular volume, or to the reason why they make none."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpujobs.errors import InputError
from gpujobs.grouping import by_key
from gpujobs.loaders.volumes.dicom_frames import VARIANTS, Frame
from gpujobs.loaders.volumes.source import DatasetChoiceError
from gpujobs.text import counted, dimensions, listed, note, printable

_SAME_PLACE = 0.01
"""In millimetres."""
_SAME_DIRECTION = 1e-3
_MOST_OFF_GRID = 0.1
"""In voxels. Scanners round positions, some to a tenth of a millimetre."""
_LOCALISER = re.compile(r"locali[sz]er|scout|survey|topogram", re.IGNORECASE)
_OVERLAYS = ("SEG", "RTDOSE")
_CONVERT = "convert the series with a tool such as dcm2niix"


@dataclass(frozen=True)
class Stack:
    """Parallel frames of one series, size and kind."""

    label: str
    """What `--dataset` calls it."""
    frames: list[Frame]
    variant: str = ""

    def __str__(self) -> str:
        first = self.frames[0]
        size = f"{counted(len(self.frames), 'images')} of {dimensions(first.shape[1::-1])}"
        words = filter(None, (first.modality, first.description, self.variant, size))
        return printable(f"{self.label} ({', '.join(words)})")


def standing(frames: Sequence[Frame]) -> tuple[bool, ...]:
    """Greater for a scan than for what comes with one: localisers, screenshots, doses and segmentations."""
    first = frames[0]
    localiser = "LOCALIZER" in first.image_type or _LOCALISER.search(first.description)
    several = len(frames) > 1 or "MOSAIC" in first.image_type
    return not (localiser or first.modality in _OVERLAYS), first.position is not None, several


def choose_stack(name: str, frames: Sequence[Frame], dataset: str | None) -> Stack:
    stacks = list(_stacks(frames))
    if dataset is None:
        best = max(standing(stack.frames) for stack in stacks)
        found = [stack for stack in stacks if standing(stack.frames) == best]
    else:
        found = [stack for stack in stacks if str(dataset) == stack.label] or [
            stack
            for stack in stacks
            if str(dataset) in (stack.frames[0].number, stack.frames[0].series, stack.frames[0].description)
        ]
    if len(found) != 1:
        problem = f"{name} {_difference(found)}" if found else f"{name} has no series {dataset!r}"
        raise DatasetChoiceError(
            f"{problem}: choose with --dataset from {listed(found or stacks, 20)}", problem
        )
    if dataset is None and (others := [stack for stack in stacks if stack is not found[0]]):
        note(f"{name}: reading series {found[0]}, and not {listed(others, 8)}; --dataset chooses another")
    return found[0]


def _difference(stacks: Sequence[Stack]) -> str:
    if (count := len({(stack.frames[0].series, stack.frames[0].number) for stack in stacks})) > 1:
        return f"holds {count} series"
    if any(stack.variant for stack in stacks):
        return "has several images at each position"
    return "has slices of different orientations or sizes"


def _grouped(frames: Iterable[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    return list(by_key(frames, key).values())


def _stacks(frames: Sequence[Frame]) -> Iterator[Stack]:
    """Labelled by the series' number, and within that by a count: 4, 5.1, 5.2."""
    numbers = _grouped(frames, lambda frame: frame.number or "0")
    for numbered in sorted(numbers, key=lambda group: (len(group[0].number), group[0].number)):
        parts = [
            part
            for series in _grouped(numbered, lambda frame: (frame.series, frame.shape))
            for parallel in _by_plane(series)
            for part in _by_variant(parallel, ())
        ]
        for count, (variant, part) in enumerate(parts, 1):
            yield Stack((part[0].number or "0") + f".{count}" * (len(parts) > 1), part, ", ".join(variant))


def _by_plane(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Frames without a position belong together only if they are in one file."""
    planes: list[np.ndarray] = []

    def plane(frame: Frame) -> Hashable:
        if frame.position is None or frame.cosines is None:
            return frame.path
        own = np.array([*frame.cosines, *np.log(frame.pixel or (1, 1))])
        close = np.flatnonzero(abs(np.reshape(planes, (-1, 8)) - own).max(axis=1) < _SAME_DIRECTION)
        if not close.size:
            planes.append(own)
        return int(close[0]) if close.size else len(planes) - 1

    return _grouped(frames, plane)


def _by_variant(frames: list[Frame], said: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[Frame]]]:
    """Split frames that share positions into echoes, time points and the like."""
    shared = [place for place in by_position(frames) if len(place) > 1]
    for at, word in enumerate(VARIANTS if shared else ()):
        parts = _grouped(frames, lambda frame: frame.variants[at])  # noqa: B023
        differs = any(len({frame.variants[at] for frame in place}) > 1 for place in shared)
        # Some, such as the trigger time, may as well differ from each slice to the next.
        if differs and len(parts) <= max(map(len, shared)):
            for part in sorted(parts, key=lambda part: _by_number(part[0].variants[at])):
                yield from _by_variant(part, (*said, f"{word} {part[0].variants[at]}"))
            return
    yield said, frames


def _by_number(text: str) -> tuple[float, str]:
    return float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else 0, text


def by_position(frames: Sequence[Frame]) -> list[list[Frame]]:
    """The frames at each position, rising along their normal. Those that have none stay in their order."""
    if frames[0].position is None:
        return [[frame] for frame in frames]
    heights = _positions(frames) @ _directions(frames[0])[:, 2]
    order = np.argsort(heights, kind="stable")
    starts = np.flatnonzero(np.diff(heights[order]) > _SAME_PLACE) + 1
    return [[frames[index] for index in place] for place in np.split(order, starts)]


def _positions(frames: Sequence[Frame]) -> np.ndarray:
    return np.array([frame.position for frame in frames])


def _directions(frame: Frame) -> np.ndarray:
    """Unit columns: along a row, along a column, and their normal."""
    across, down = np.reshape(frame.cosines or (), (2, 3))
    columns = np.column_stack([across, down, np.cross(across, down)])
    return columns / np.linalg.norm(columns, axis=0)


def without_copies(name: str, frames: Sequence[Frame], same: Callable[[Frame, Frame], bool]) -> list[Frame]:
    """One frame for each position, in order. `same` compares their values."""
    places = by_position(frames)
    for first, *others in places:
        for other in others:
            if other.position != first.position or not same(first, other):
                raise InputError(
                    f"{name} has different images at one position, such as {first.name} and {other.name}, "
                    f"with no echo or time point to tell them apart: remove the extra ones, or {_CONVERT}"
                )
    if copies := [frame.name for place in places for frame in place[1:]]:
        note(f"{name}: skipped, as duplicates of other slices: {printable(listed(copies, 5))}")
    return [place[0] for place in places]


def affine_of(name: str, frames: Sequence[Frame]) -> np.ndarray:
    """From the indices of column, row and slice to RAS millimetres, for frames in order."""
    first, positions = frames[0], _positions(frames)
    directions = _directions(first)
    steps = directions * (*(first.pixel or (1, 1))[::-1], first.thickness or 1)
    if len(frames) > 1:
        _check_even(name, frames, positions @ directions[:, 2])
        step = (positions[-1] - positions[0]) / (len(frames) - 1)
        steps[:, 2] = directions[:, 2] * (step @ directions[:, 2])
        if _off_grid(steps, positions).max() > _MOST_OFF_GRID:
            steps[:, 2] = step
            if (off := _off_grid(steps, positions)).max() > _MOST_OFF_GRID:
                raise InputError(
                    f"{name} has slices that are shifted sideways against the others, such as "
                    f"{frames[int(off.argmax())].name}: {_CONVERT}"
                )
            tilt = np.degrees(np.arccos(min(1, step @ directions[:, 2] / np.linalg.norm(step))))
            note(
                f"{name} was scanned with a gantry tilt of {tilt:.3g}°. Its slices are taken as they are, "
                "and its affine has that shear, which some programs ignore"
            )
    affine = np.eye(4)
    affine[:3] = np.column_stack([steps, positions[0]]) * [[-1], [-1], [1]] + 0.0
    return affine


def _off_grid(steps: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """By how many pixels each slice is shifted within its plane."""
    return abs(np.linalg.solve(steps, (positions - positions[0]).T)[:2]).max(axis=0)


def _check_even(name: str, frames: Sequence[Frame], heights: np.ndarray) -> None:
    even, step = np.linspace(heights[0], heights[-1], len(heights), retstep=True)
    if abs(heights - even).max() <= _MOST_OFF_GRID * step:
        return
    distances = np.diff(heights)
    counts = Counter(distances.round(2).tolist())
    usual = min(counts, key=lambda distance: (-counts[distance], distance))
    multiples = distances / usual
    at = int(abs(multiples - 1).argmax())
    before, after = list(pairwise(frames))[at]
    where = f"{before.name} and {after.name} are {distances[at]:.4g} mm apart, and others {usual:.4g} mm"
    missing = int((multiples.round() - 1).sum())
    if missing > 0 and multiples.min() > 0.5 and abs(multiples - multiples.round()).max() < 0.2:
        raise InputError(
            f"{name} has a gap, with {counted(missing, 'slices')} missing: {where}. Copy the whole series, "
            "or if it was scanned so, resample it to an even spacing"
        )
    raise InputError(
        f"{name} has an uneven slice spacing: {where}. Resample it to an even one, or {_CONVERT}"
    )
