"""From a volume and the options to what a search reads, with all that can be refused before any work."""

from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.inference.objects.finders import Components, Finder, Peaks
from gpujobs.inference.objects.options import ObjectOptions, for_each_axis
from gpujobs.loaders.volumes import Volume, aligned, open_volume
from gpujobs.loaders.volumes.axis_names import AxisMatch
from gpujobs.loaders.volumes.source import DatasetChoiceError
from gpujobs.text import counted, note

MOST_CHANNELS = 64
NOISE_QUANTILES, NOISE_WIDTHS = (0.5, 0.7), 22
"""The noise is measured between these, which spots hardly move. It ends so many such widths further up."""


def check_searchable(name: str, rank: int, channels: int, times: int | None, options: ObjectOptions) -> None:
    if (times or 1) > 1:
        raise InputError(f"{name} has {times} time points, and objects are found in one; give one of them")
    if (options.channel is None and channels > 1) or (options.channel or 0) >= channels:
        raise InputError(
            f"{name} has {counted(channels, 'channels')}; choose with --channel (channel=), from 0"
        )
    if options.connectivity > rank:
        raise InputError(f"connectivity goes from 1 to the number of axes, which is {rank} for {name}")
    if options.min_distance:
        for_each_axis("min_distance", options.min_distance, rank)


def finder_for(volume: Volume, options: ObjectOptions) -> Finder:
    channel = options.channel or 0
    if options.min_distance:
        distances = for_each_axis("min_distance", options.min_distance, len(volume.shape))
        return Peaks(volume, channel, options.threshold, distances)
    return Components(volume, channel, options.threshold, options.connectivity)


def open_intensity(source: Any, scan: Volume, dataset: str | None = None, stack: bool = False) -> Volume:
    """An array of the scan's shape that names no axes has the scan's."""
    try:
        return open_volume(source, dataset=dataset, stack=stack, guess={scan.source.shape: scan.axes}.get)
    except DatasetChoiceError as error:
        raise InputError(
            str(error).replace("--dataset", "--intensity-dataset (intensity_dataset=)")
        ) from None


class Intensity:
    """A second volume on the same grid, whose axes may be stored in another order."""

    def __init__(self, volume: Volume, scan: Volume) -> None:
        self.volume = volume
        self._match = match = AxisMatch.of(volume, scan)
        if match.turn.shape != scan.shape or (volume.times or 1) > 1:
            raise InputError(
                f"the intensities have the shape {volume.source.shape}, and {scan.name} {scan.source.shape}"
            )
        if not match.remark and aligned.placement(volume, scan) is not None:
            raise InputError(
                f"{volume.name} lies on another grid than {scan.name}, by their affines; resample it"
            )
        if volume.channels > MOST_CHANNELS:
            raise InputError(f"the intensities have {volume.channels} channels; the limit is {MOST_CHANNELS}")
        if match.remark:
            note(f"{volume.name} is applied to {scan.name} {match.remark}")

    def on_the_scan(self, staged: Volume) -> Volume:
        return self._match.turn.view(staged)


def bit_histogram(volume: Volume, channel: int, box: Any) -> np.ndarray:
    """By the upper half of each float32, which needs no range and resolves a hundredth of a value."""
    values = np.ascontiguousarray(volume.read(box)[channel], np.float32)
    return np.bincount(values.view(np.uint32).ravel() >> 16, minlength=1 << 16)


def spot_threshold(histogram: Any) -> float:
    """Otsu's, unless that lies in the noise, as it does where spots are few."""
    levels = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    present = np.flatnonzero((histogram > 0) & np.isfinite(levels))
    present = present[np.argsort(levels[present], kind="stable")]
    values, counts = levels[present].astype(float), histogram[present].astype(float)
    if len(values) < 2:
        return float(2 * abs(values).max(initial=0))
    below, sums = counts.cumsum(), (counts * values).cumsum()
    spread = (sums[-1] * below[:-1] - sums[:-1] * below[-1]) ** 2 / (below[:-1] * (below[-1] - below[:-1]))
    median, above = values[np.searchsorted(below, below[-1] * np.array(NOISE_QUANTILES))]
    return float(f"{max(values[spread.argmax() + 1], median + NOISE_WIDTHS * (above - median)):.3g}")
