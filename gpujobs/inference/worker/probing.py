"""How far a model looks and how coarse its strides are, found by running it on long thin strips.

The halo is how far a change at both ends of a strip reaches into the output. The alignment is the smallest
shift of the input that only shifts the output.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpujobs.inference.planning.axis_grid import round_up
from gpujobs.inference.planning.choose_layout import ModelProfile

FIRST_LENGTH, MOST_LENGTH, MOST_VOXELS = 256, 2048, 1 << 22
_GAP = 4
"""Outputs on each side of the middle that must stay as they were."""
_ODD_STRIDES = (27, 25)
"""Shifts divide a strip's quarter. If none fits, that is made so many times longer, for strides of 3 or 5."""
_ROUNDING = 1e-5
_OUTLIERS = 1e-3
"""The share of values that may differ between two passes that agree: a tie inside an argmax, say."""


@dataclass(frozen=True)
class ReceptiveField:
    halo: int
    """How far the model looks, beyond what it crops."""
    align: int
    spread: float
    """The range of the model's outputs, against which differences are judged."""


def fill(sample: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """`(C, *size)` values from a sample, which is mirrored as often as needed."""
    part = sample[:, *(slice(length) for length in size)]
    widths = [(0, 0), *((0, want - have) for want, have in zip(size, part.shape[1:], strict=True))]
    return np.pad(part, widths, mode="symmetric")


def strip_size(thin: tuple[int, ...], axis: int, length: int = FIRST_LENGTH) -> tuple[int, ...]:
    """Its quarters are multiples of the thin size, and so of the model's stride."""
    return (*thin[:axis], round_up(length, 4 * thin[axis]), *thin[axis + 1 :])


def differing(one: np.ndarray, other: np.ndarray, margin: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return ~((one == other) | (abs(one - other) <= margin) | (np.isnan(one) & np.isnan(other)))


def spread_of(output: np.ndarray) -> float:
    """The widest range of any channel, and something for the rounding of a large offset."""
    rows = np.nan_to_num(output.reshape(len(output), -1), posinf=0, neginf=0)
    return float(np.ptp(rows, axis=1).max() + 0.05 * abs(rows).max())


def agree(one: np.ndarray, other: np.ndarray, margin: float) -> bool:
    return one.shape == other.shape and bool(differing(one, other, margin).mean() < _OUTLIERS)


class Probe:
    """`run` maps `(C, *size)` to `(K, *size)`, less the profile's `crop`. It takes the size `thin`."""

    def __init__(self, run: Callable[[np.ndarray], Any], profile: ModelProfile, tolerance: float) -> None:
        self._run, self._tolerance = run, tolerance
        self._sample, self._thin, self._crop = profile.sample, profile.thin, profile.crop
        self._units = list(profile.thin)
        """For each axis, what the quarters of its strips are multiples of."""
        self._low = float(self._sample.min())
        self._range = float(self._sample.max()) - self._low or 1.0
        self._random = np.random.default_rng(0)

    def receptive_field(self, axis: int) -> ReceptiveField | None:
        """None for a model that isn't local along this axis."""
        for _ in self._each_unit(axis):
            for strip in self._strips(axis):
                if (halo := self._halo(strip, base := self._output(strip), axis)) is not None:
                    break
            else:
                return None
            if align := self._align(strip, base, axis, halo):
                return ReceptiveField(*self._traced(axis, halo, align), spread_of(base))
        return None

    def stride(self, axis: int, halo: int) -> int:
        """The alignment for a halo that the caller chose, and that may be too small to be exact."""
        taken = []
        for _ in self._each_unit(axis):
            strip = self._strip(self._size(axis, min(max(FIRST_LENGTH, 4 * halo), MOST_LENGTH)))
            base = self._output(strip)
            if exact := self._align(strip, base, axis, strip.shape[1 + axis] // 2):
                return exact if exact == 1 else self._traced(axis, halo, exact)[1]
            taken.append(next((shift for shift, _ in self._shifted(strip, base, axis)), self._thin[axis]))
        return taken[0]

    def size_step(self, axis: int) -> int:
        """The number of which the model needs its input's length to be a multiple."""
        thin = self._thin
        for step in (n for n in range(1, thin[axis]) if thin[axis] % n == 0):
            if self.takes((*thin[:axis], thin[axis] + step, *thin[axis + 1 :])):
                return step
        return thin[axis]

    def resizes(self, axis: int, halo: int, align: int, step: int) -> bool:
        """Whether an unaligned length changes the output far from that end, as resizing to it does.

        So does padding itself on both sides, which may show only where much is lacking.
        """
        aligned = self._size(axis, max(FIRST_LENGTH, 4 * halo))
        strip = self._strip((*aligned[:axis], aligned[axis] + align - step, *aligned[axis + 1 :]))

        def first_half(more: int) -> np.ndarray:
            size = (*aligned[:axis], aligned[axis] + more, *aligned[axis + 1 :])
            return self._output(fill(strip, size)).take(range(aligned[axis] // 2), 1 + axis)

        with suppress(Exception):  # the lengths are padded to the alignment then, as if it did
            base = first_half(0)
            margin = self._tolerance * spread_of(base)
            return not all(agree(first_half(more), base, margin) for more in {step, align - step})
        return True

    def takes(self, size: tuple[int, ...]) -> bool:
        expected = tuple(length - 2 * crop for length, crop in zip(size, self._crop, strict=True))
        with suppress(Exception):  # that is how most models refuse a size
            return self._output(fill(self._sample, size)).shape[1:] == expected
        return False

    def _traced(self, axis: int, halo: int, align: int) -> tuple[int, int]:
        """Halo and alignment by the path of NaN, which shows even the faintest level of a U-Net."""
        with suppress(Exception):  # a model may refuse such values
            for strip in self._strips(axis):
                marked = _with_ends(strip, axis, np.nan)
                tainted = np.isnan(self._output(marked)).astype(np.float32)
                if (distance := self._distance(tainted, np.zeros_like(tainted), axis)) is not None:
                    # Kernels that work on blocks spread NaN in steps too, so this can't be the only sign.
                    step = self._step(marked, tainted, axis, align) if align > 1 else align
                    return max(halo, distance), step
        return halo, align

    def _step(self, marked: np.ndarray, tainted: np.ndarray, axis: int, align: int) -> int:
        """The smallest multiple of `align` by which the NaN of the output move with those of the input."""
        quarter = marked.shape[1 + axis] // 4
        for shift, output in self._shifted(marked, tainted, axis, align):
            if np.array_equal(np.isnan(_from(output, axis, quarter - shift)), _from(tainted, axis, quarter)):
                return shift
        return align

    def _each_unit(self, axis: int) -> Iterator[None]:
        """Sets one unit after another. The one at which the caller stops stays."""
        yield
        for factor in _ODD_STRIDES:
            if 4 * factor * math.prod(self._thin) <= MOST_VOXELS:
                self._units[axis] = factor * self._thin[axis]
                yield
        self._units[axis] = self._thin[axis]

    def _size(self, axis: int, length: int = FIRST_LENGTH) -> tuple[int, ...]:
        return strip_size((*self._thin[:axis], self._units[axis], *self._thin[axis + 1 :]), axis, length)

    def _strips(self, axis: int) -> Iterator[np.ndarray]:
        """Each is twice as long as the last."""
        size = self._size(axis)
        while True:
            yield self._strip(size)
            size = self._size(axis, 2 * size[axis])
            if size[axis] > MOST_LENGTH or math.prod(size) > MOST_VOXELS:
                return

    def _strip(self, size: tuple[int, ...]) -> np.ndarray:
        """Real values, to which the model responds, with noise so that no part is flat."""
        real = fill(self._sample, size)
        return (real + self._low + self._range * self._random.random(real.shape, np.float32)) / 2

    def _output(self, strip: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            return self._run(strip)

    def _halo(self, strip: np.ndarray, base: np.ndarray, axis: int) -> int | None:
        noise = self._range * (1 + self._random.random(strip.shape, np.float32))
        high, low = self._low + self._range + noise, self._low - noise
        found = [self._distance(self._output(_with_ends(strip, axis, high)), base, axis)]
        if found == [None]:
            return None
        # These show weights too small to matter above, and paths that a ReLU or a threshold had shut. They
        # count only where they stay local: a running sum, say, spreads them along a whole line.
        signs = self._random.choice(np.array([-1, 1], np.float32), strip.shape)
        for middle, ends in ((strip, low), (strip, noise * signs * 1e6), (strip, np.nan), (high, low)):
            with suppress(Exception):  # a model may refuse such values
                before = base if middle is strip else self._output(middle)
                found.append(self._distance(self._output(_with_ends(middle, axis, ends)), before, axis))
        return max(distance for distance in found if distance is not None)

    def _distance(self, output: np.ndarray, base: np.ndarray, axis: int) -> int | None:
        """How far past the changed quarters the output differs. None if that reaches the middle."""
        others = tuple(other for other in range(base.ndim) if other != 1 + axis)
        crop, margin = self._crop[axis], _ROUNDING * spread_of(base)
        places = np.flatnonzero(differing(output, base, margin).any(axis=others)) + crop
        length = base.shape[1 + axis] + 2 * crop
        depth = int(np.minimum(places, length - 1 - places).max(initial=-1)) + 1
        return None if depth > length // 2 - _GAP else max(0, depth - length // 4 - crop)

    def _align(self, strip: np.ndarray, base: np.ndarray, axis: int, halo: int) -> int | None:
        margin = self._tolerance * spread_of(base)
        for shift, output in self._shifted(strip, base, axis):
            if agree(_from(output, axis, halo), _from(base, axis, halo + shift), margin):
                return shift
        return None

    def _shifted(
        self, strip: np.ndarray, base: np.ndarray, axis: int, step: int = 1
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The output for each shift that leaves a size which the model takes."""
        quarter = strip.shape[1 + axis] // 4
        for shift in (n for n in range(step, min(quarter, 256) + 1, step) if quarter % n == 0):
            try:
                output = self._output(_from(strip, axis, shift))
            except Exception:
                continue
            if output.shape == _from(base, axis, shift).shape:
                yield shift, output


def _from(values: np.ndarray, axis: int, start: int) -> np.ndarray:
    return values[(slice(None),) * (1 + axis) + (slice(start, None),)]


def _with_ends(strip: np.ndarray, axis: int, values: np.ndarray | float) -> np.ndarray:
    """The strip with other values in its first and last quarter."""
    length = strip.shape[1 + axis]
    places = np.arange(length).reshape(-1, *[1] * (strip.ndim - axis - 2))
    return np.where(np.minimum(places, length - 1 - places) < length // 4, values, strip).astype(np.float32)
