"""A training run's loss and metrics, from `metrics.jsonl`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from gpujobs.grouping import ceil_div, groupby
from gpujobs.log.events import METRICS
from gpujobs.log.report import charts
from gpujobs.log.report.charts import Point
from gpujobs.log.report.markup import Markup, tag
from gpujobs.log.stored import read_lines

_NOT_CURVES = {"epoch", "step", "seconds", "max_staleness"}
_TITLES = {"lr": "learning rate", "samples_per_second": "samples per second"}
_MAX_CHARTS, _MAX_LINES, _MAX_POINTS = 12, 8, 300
Curves = dict[str, list[Point]]


def read_curves(folder: Path) -> dict[str, Curves]:
    """The curves of each chart. A score and its validation share one."""
    found: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    axis = unit(folder)
    for record in read_lines(folder / METRICS):
        if isinstance(place := record.get(axis), int):
            for title, name, value in _values(record):
                found[title][name].append((place, value))
    return found


def unit(folder: Path) -> str:
    """Steps, where an epoch has several records, as a stream's does."""
    epochs = [
        record["epoch"]
        for record in read_lines(folder / METRICS)
        if isinstance(record.get("step"), int) and isinstance(record.get("epoch"), int)
    ]
    return "epoch" if len(set(epochs)) == len(epochs) else "step"


def _values(record: dict[str, Any]) -> Iterator[tuple[str, str, float]]:
    for name, value in record.items():
        if name in _NOT_CURVES:
            continue
        title, part = name.removeprefix("val_"), "validation" if name.startswith("val_") else "training"
        if isinstance(value, list):
            for index, item in enumerate(value[:_MAX_LINES]):
                yield f"{title}, {part}", f"{title}[{index}]", _finite(item)
        else:
            yield _TITLES.get(title, title), part, _finite(value)


def _finite(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else math.nan


def figures(folder: Path) -> list[Markup]:
    found = read_curves(folder)
    titles = sorted(found, key=lambda title: (title != "loss", title in _TITLES.values()))
    return [figure for title in titles[:_MAX_CHARTS] if (figure := _figure(title, found[title]))]


def _figure(title: str, curves: Curves) -> Markup | None:
    thinned = {name: _thinned(points) for name, points in curves.items()}
    values = [value for points in thinned.values() for _, value in points if math.isfinite(value)]
    if not values:
        return None
    epochs = [epoch for points in curves.values() for epoch, _ in points]
    x = charts.epoch_axis(min(epochs), max(epochs))
    y = charts.value_axis(values, linear=title in _TITLES.values())
    styles = {name: "s1" if name == "validation" else f"s{index}" for index, name in enumerate(curves)}
    lines = [charts.line(x, y, points, styles[name]) for name, points in thinned.items()]
    legend = charts.legend((styles[name], name, charts.number(each[-1][1])) for name, each in curves.items())
    return tag("figure", tag("figcaption", title), charts.plot(x, y, lines, title=title), legend)


def _thinned(points: list[Point]) -> list[Point]:
    groups = groupby(points, ceil_div(len(points), _MAX_POINTS), key="mini")
    return [(fmean(epoch for epoch, _ in group), fmean(value for _, value in group)) for group in groups]
