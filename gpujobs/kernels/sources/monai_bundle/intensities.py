"""MONAI's intensity transforms as steps of our normalisation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpujobs.kernels.sources.monai_bundle.entries import NEEDED, Component, OneOf
from gpujobs.loaders.volumes.intensity import (
    ChannelSteps,
    Clip,
    ClipPercentiles,
    Linear,
    MinMax,
    Over,
    Percentiles,
    Step,
    ZScore,
)

FLOATS = OneOf("float32", "float64", "float", None)


@dataclass(frozen=True)
class Replace(Step):
    """`fill` takes the place of the values that aren't on the `side` (1 or -1) of `threshold`."""

    NAME = "replace"
    threshold: float
    side: float
    fill: float

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        kept = values > self.threshold if self.side > 0 else values < self.threshold
        return xp.where(kept, values, self.fill)


@dataclass(frozen=True)
class NonzeroLinear(Linear):
    NAME = "nonzero linear"

    def apply(self, xp: Any, values: Any, first: Any, second: Any) -> Any:
        return xp.where(values == 0, values, values * self.gain + self.offset)


def _onto(low: float | None, high: float | None) -> ChannelSteps:
    """From 0..1. MONAI needs both ends for that."""
    return [] if low is None or high is None or (low, high) == (0, 1) else [Linear(high - low, low)]


def _scale(entry: Component) -> ChannelSteps:
    given = entry.take(minv=0.0, maxv=1.0, factor=None, channel_wise=False, dtype=FLOATS)
    if given.minv is None and given.maxv is None:
        return [Linear(1 + (given.factor or 0))]
    return [MinMax(Over(joint=not given.channel_wise)), *_onto(given.minv, given.maxv)]


def _range(entry: Component) -> ChannelSteps:
    given = entry.take(a_min=NEEDED, a_max=NEEDED, b_min=None, b_max=None, clip=False, dtype=FLOATS)
    if not (width := given.a_max - given.a_min):
        return [Linear(1, (given.b_min or 0) - given.a_min)]
    clip: ChannelSteps = [Clip(given.b_min, given.b_max)] if given.clip else []
    # Subtracting first leaves exactly 0 at a_min, which a later step may tell from the rest.
    return [Linear(1, -given.a_min), Linear(1 / width), *_onto(given.b_min, given.b_max), *clip]


def _percentiles(entry: Component) -> ChannelSteps:
    needed = dict.fromkeys(("lower", "upper", "b_min", "b_max"), NEEDED)
    given = entry.take(**needed, clip=False, relative=False, channel_wise=False, dtype=FLOATS)
    low, high = given.b_min, given.b_max
    if given.relative:
        low, high = (low + (high - low) * percent / 100 for percent in (given.lower, given.upper))
    clip: ChannelSteps = [Clip(low, high)] if given.clip else []
    return [
        Percentiles(given.lower, given.upper, Over(joint=not given.channel_wise)),
        *_onto(low, high),
        *clip,
    ]


def _clip_percentiles(entry: Component) -> ChannelSteps:
    given = entry.take(
        lower=NEEDED, upper=NEEDED, sharpness_factor=OneOf(None), channel_wise=False, dtype=FLOATS
    )
    upper = 100 if given.upper is None else given.upper
    return [ClipPercentiles(given.lower or 0, upper, Over(joint=not given.channel_wise))]


def _normalize(entry: Component) -> ChannelSteps:
    given = entry.take(subtrahend=None, divisor=None, nonzero=False, channel_wise=False, dtype=FLOATS)
    if given.subtrahend is None and given.divisor is None:
        return [ZScore(Over("nonzero" if given.nonzero else "all", joint=not given.channel_wise))]
    if given.subtrahend is None or given.divisor is None:
        raise entry.refusal("with only one of subtrahend and divisor")
    pairs = [(given.subtrahend, given.divisor)]
    if given.channel_wise:
        pairs = list(zip(given.subtrahend, given.divisor, strict=True))
    kind = NonzeroLinear if given.nonzero else Linear
    steps: list[Step] = [kind(1 / (divisor or 1), -mean / (divisor or 1)) for mean, divisor in pairs]
    return [steps if len(steps) > 1 else steps[0]]


def _threshold(entry: Component) -> ChannelSteps:
    given = entry.take(threshold=NEEDED, above=True, cval=0.0)
    return [Replace(given.threshold, 1 if given.above else -1, given.cval)]


def _shift(entry: Component) -> ChannelSteps:
    return [Linear(1, entry.take("safe", offset=NEEDED, factor_key=OneOf(None)).offset)]


INTENSITIES: dict[str, Callable[[Component], ChannelSteps]] = {
    "ScaleIntensityd": _scale,
    "ScaleIntensityRanged": _range,
    "ScaleIntensityRangePercentilesd": _percentiles,
    "ClipIntensityPercentilesd": _clip_percentiles,
    "NormalizeIntensityd": _normalize,
    "ThresholdIntensityd": _threshold,
    "ShiftIntensityd": _shift,
}
