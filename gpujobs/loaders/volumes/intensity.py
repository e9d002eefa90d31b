"""The steps of a normalisation, and the arithmetic of each on any device."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from gpujobs.errors import InputError, check_choice

PADDINGS = ("zeros", "edge", "reflect", "symmetric")
VOXELS = ("all", "nonzero", "body")


@dataclass(frozen=True)
class Over:
    """The voxels that a statistic is taken of. Only those are changed by its step."""

    voxels: str = "all"
    """"nonzero" goes by a channel's values at this step. "body" is where any channel of the scan is not zero,
    with the holes filled. A 2-D image counts as one slice of a volume, and so has no holes."""
    slices: bool = False
    """Each slice along Z by itself."""
    joint: bool = False
    """Together with the other channels that have this step in the same place."""
    stored: bool = False
    """The statistic is of the scan's own values, whatever steps came before."""

    def __post_init__(self) -> None:
        if self.voxels not in VOXELS:
            raise InputError(f"statistics are over one of {', '.join(VOXELS)}, not {self.voxels!r}")

    def __str__(self) -> str:
        words = {
            self.voxels: self.voxels != "all",
            "per slice": self.slices,
            "joint": self.joint,
            "stored": self.stored,
        }
        return " ".join(word for word, applies in words.items() if applies)


@dataclass(frozen=True)
class Step:
    """Its text is its `NAME`, its numbers and its options. Fingerprints and `model.json` hold that."""

    NAME: ClassVar[str]

    def __post_init__(self) -> None:
        for name in self.numbers():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, float(value))
        self._require(
            all(math.isfinite(getattr(self, name) or 0) for name in self.numbers()), "finite numbers"
        )
        self._require(0 <= getattr(self, "epsilon", 0) < math.inf, "an epsilon of 0 or more")
        self.check()

    @classmethod
    def numbers(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.name not in ("over", "clip", "epsilon")]

    def check(self) -> None:
        pass

    def _require(self, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"normalize needs {what}, not '{self}'")

    @property
    def measured(self) -> Over | None:
        """The voxels of which it needs two statistics, if it does."""
        return getattr(self, "over", None)

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        """Change one channel's floats, in place if possible. Statistics of no voxels are NaN."""
        raise NotImplementedError

    def __str__(self) -> str:
        words = [self.NAME, *(_shown(getattr(self, name)) for name in self.numbers())]
        words += ["clipped" * bool(getattr(self, "clip", False)), str(self.measured or "")]
        if epsilon := getattr(self, "epsilon", 0):
            words.append(f"epsilon {_shown(epsilon)}")
        return " ".join(filter(None, words))


def _shown(number: float | None) -> str:
    return "none" if number is None else repr(float(number)).removesuffix(".0")


def _like(xp: Any, values: Any, numbers: Any) -> Any:
    """One number, or one for each slice, in the precision of `values` and on their device."""
    with np.errstate(over="ignore"):
        numbers = np.asarray(numbers, xp.result_type(values))
    return numbers.item() if numbers.size == 1 else xp.asarray(numbers)


def _scaled(xp: Any, values: Any, shift: Any, scale: Any, *, clip: bool = False) -> Any:
    """Values that are all the same become zero."""
    values -= _like(xp, values, np.where(np.isnan(shift), 0, shift))
    values /= _like(xp, values, np.where(scale > 0, scale, 1))
    return xp.clip(values, 0, 1, out=values) if clip else values


def _clipped(xp: Any, values: Any, low: Any, high: Any) -> Any:
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    return xp.clip(values, _like(xp, values, low), _like(xp, values, high), out=values)


@dataclass(frozen=True)
class Linear(Step):
    NAME = "linear"
    gain: float = 1.0
    offset: float = 0.0

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        values *= _like(xp, values, self.gain)
        values += _like(xp, values, self.offset)
        return values


@dataclass(frozen=True)
class FixedZScore(Step):
    NAME = "zscore"
    mean: float
    std: float

    def check(self) -> None:
        self._require(self.std > 0, "a standard deviation above 0")

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _scaled(xp, values, self.mean, self.std)


@dataclass(frozen=True)
class Range(Step):
    """These intensities are mapped to 0..1, and the others clipped."""

    NAME = "range"
    low: float
    high: float

    def check(self) -> None:
        self._require(0 < self.high - self.low < math.inf, "finite intensities with low below high")

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _scaled(xp, values, self.low, self.high - self.low, clip=True)


@dataclass(frozen=True)
class Clip(Step):
    NAME = "clip"
    low: float | None = None
    high: float | None = None

    def check(self) -> None:
        self._require(self.low is None or self.high is None or self.low <= self.high, "low below high")

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _clipped(xp, values, *np.array([self.low, self.high], float))


@dataclass(frozen=True)
class Threshold(Step):
    """1 above the value, and else 0. What is missing stays so."""

    NAME = "threshold"
    value: float

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        above = xp.asarray(values > _like(xp, values, self.value), xp.result_type(values))
        return xp.where(xp.isnan(values), values, above)


@dataclass(frozen=True)
class ZScore(Step):
    """`(x - mean) / (std + epsilon)`"""

    NAME = "zscore"
    over: Over = Over()
    epsilon: float = 0.0

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _scaled(xp, values, first, second + self.epsilon)


@dataclass(frozen=True)
class MinMax(Step):
    NAME = "minmax"
    over: Over = Over()

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _scaled(xp, values, first, second - first)


@dataclass(frozen=True)
class ByPercentiles(Step):
    """Its statistics are two percentiles, as `np.percentile` gives them."""

    STEPWISE: ClassVar[bool] = False
    """Whether that is by its method "inverted_cdf"."""

    lower: float
    upper: float
    over: Over = Over()

    def check(self) -> None:
        self._require(0 <= self.lower < self.upper <= 100, "percentiles from 0 to 100, the lower one first")


@dataclass(frozen=True)
class Percentiles(ByPercentiles):
    """`(x - low) / (high - low + epsilon)`, and with `clip` held to 0..1."""

    NAME = "percentiles"
    clip: bool = False
    epsilon: float = 0.0

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _scaled(xp, values, first, second - first + self.epsilon, clip=self.clip)


@dataclass(frozen=True)
class ClipPercentiles(ByPercentiles):
    NAME = "clip percentiles"

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _clipped(xp, values, first, second)


@dataclass(frozen=True)
class Resample(Step):
    """The place of resampling among the steps. Later ones work on the model's grid."""

    NAME = "resample"
    clip: Over | None = None
    """Hold a spline's values to the range that they had before, as scikit-image's `resize` does.

    `slices` here are those along the one axis that is interpolated by a lower order than the others. With no
    such axis the range is the volume's.
    """

    def check(self) -> None:
        self._require(not self.clip or self.clip.voxels == "all", "all voxels for resampling")

    @property
    def measured(self) -> Over | None:
        return self.clip

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return _clipped(xp, values, first, second)


ChannelSteps = list[Step | list[Step]]
"""An inner list has one step for each channel."""


@dataclass(frozen=True, repr=False)
class Normalization:
    channels: tuple[tuple[Step, ...], ...] = ((),)
    """One list of steps for all channels, or one for each."""
    padding: str = "zeros"
    """What lies outside the volume, by the names of `np.pad`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", tuple(map(tuple, self.channels)) or ((),))
        check_choice("padding", self.padding, PADDINGS)
        if any(sum(isinstance(step, Resample) for step in steps) > 1 for steps in self.channels):
            raise InputError(f"a channel is resampled only once, not as in '{self}'")

    @classmethod
    def of(cls, steps: ChannelSteps, padding: str) -> Self:
        count = max((len(step) for step in steps if isinstance(step, list)), default=1)
        rows = [step if isinstance(step, list) else [step] * count for step in steps]
        return cls(tuple(zip(*rows, strict=True)), padding)

    def for_channels(self, count: int, name: str) -> tuple[tuple[Step, ...], ...]:
        if len(self.channels) not in (1, count):
            raise InputError(
                f"the normalisation '{self}' is for {len(self.channels)} channels, and {name} has {count}; "
                "commas separate steps, and semicolons channels"
            )
        return self.channels * (count // len(self.channels))

    @property
    def needs_body(self) -> bool:
        return any(
            step.measured and step.measured.voxels == "body" for each in self.channels for step in each
        )

    @property
    def is_per_slice(self) -> bool:
        return any(step.measured and step.measured.slices for each in self.channels for step in each)

    def __str__(self) -> str:
        text = "; ".join(", ".join(map(str, steps)) or "none" for steps in self.channels)
        return text if self.padding == "zeros" else f"{text}, pad {self.padding}"

    def __repr__(self) -> str:
        return f"Normalization({str(self)!r})"
