"""Line charts and their axes as SVG. Shapes stretch with the page, and text doesn't."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from gpujobs.grouping import ceil_div
from gpujobs.log.report.markup import Child, Markup, tag

Point = tuple[float, float]
_TIME_UNITS = ((3 * 3600, 3600, "h"), (180, 60, "min"), (0, 1, "s"))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    scale: Callable[[float], float] = float

    def percent(self, value: float) -> float:
        low, high = self.scale(self.low), self.scale(self.high)
        return round(100 * (self.scale(value) - low) / (high - low), 2)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def _round_values(low: float, high: float, most: int, least_step: float = 0.0) -> list[float]:
    """Evenly spaced round numbers that reach over both ends."""
    rough = (high - low) / most
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(least_step, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    return [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


def value_axis(values: Sequence[float], *, linear: bool = False) -> Axis:
    """Unless `linear`, it is logarithmic for values that span over two decades, as a loss often does."""
    low, high = min(values), max(values)
    if not linear and low > 0 and high / low > 100:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = [10.0**power for power in range(first, last + 1, ceil_div(last - first, 5))]
        return Axis(10.0**first, 10.0**last, [(tick, number(tick)) for tick in powers], math.log10)
    if high - low <= 1e-3 * abs(high):
        low, high = (min(0, 2 * low), max(0, 2 * high)) if high else (0, 1)
    ticks = _round_values(low, high, 4)
    return Axis(ticks[0], ticks[-1], [(tick, number(tick)) for tick in ticks])


def time_axis(seconds: float) -> Axis:
    length, name = next((length, name) for least, length, name in _TIME_UNITS if seconds >= least)
    ticks = _round_values(0, seconds / length, 7)
    return Axis(0, seconds, [(t * length, f"{t:g} {name}") for t in ticks if t * length <= seconds])


def epoch_axis(first: float, last: float) -> Axis:
    if first == last:
        return Axis(first - 1, last + 1, [(first, number(first))])
    ticks = _round_values(first, last, 6, least_step=1)
    return Axis(first, last, [(tick, number(tick)) for tick in ticks if first <= tick <= last])


def stretched(width: int, *shapes: Child) -> Markup:
    """Shapes drawn on `width` by 100, stretched over whatever holds them."""
    return tag("svg", shapes, viewBox=f"0 0 {width} 100", preserveAspectRatio="none")


def x_labels(axis: Axis) -> list[Markup]:
    return [
        tag("text", text, x=f"{axis.percent(tick)}%", y="100%", dy=16, text_anchor="middle")
        for tick, text in axis.ticks
    ]


def plot(x: Axis, y: Axis, *shapes: Child, title: str) -> Markup:
    grid = []
    for tick, text in y.ticks:
        level = f"{100 - y.percent(tick):g}%"
        grid.append(tag("line", x1=0, x2="100%", y1=level, y2=level, cls="grid"))
        grid.append(tag("text", text, x=-8, y=level, dy=4, text_anchor="end"))
    return tag("svg", grid, x_labels(x), stretched(100, shapes), cls="plot", role="img", aria_label=title)


def legend(entries: Iterable[tuple[str, str, str]]) -> Markup:
    """Each entry is the CSS class of its colour, a name, and a value that may be empty."""
    spans = [tag("span", tag("i", cls=cls), name, value and tag("b", value)) for cls, name, value in entries]
    return tag("p", spans, cls="legend")


def line(x: Axis, y: Axis, points: Sequence[Point], cls: str) -> list[Markup]:
    """A curve, with a gap where a value is NaN, and dots if they are few."""
    path, dots, pen = [], [], "M"
    for across, value in points:
        if math.isfinite(value):
            place = f"{x.percent(across):g} {100 - y.percent(value):g}"
            path.append(pen + place)
            dots.append(f"M{place}h0")
        pen = "L" if math.isfinite(value) else "M"
    marks = [tag("path", d="".join(dots), cls=f"dots {cls}")] if len(dots) <= 30 else []
    return [tag("path", d="".join(path), cls=f"line {cls}"), *marks]


def steps(heights: Sequence[float], width: float = 1) -> str:
    """The outline of bars side by side, whose heights are percentages. Equal neighbours are merged."""
    path, last = [], 0
    for index, height in enumerate([*map(round, heights), 0]):
        if height != last:
            across = f"{index * width:.4g}"
            path.append(f"H{across}V{100 - height}" if last else f"M{across} 100V{100 - height}")
        last = height
    return "".join(path)
