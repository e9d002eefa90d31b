"""How many objects a run found, and how large they are."""

from typing import Any

from gpujobs.log.report import charts
from gpujobs.log.report.markup import Child, tag


def figures(found: dict[str, Any]) -> Child:
    names = ("voxels in the smallest", "in the median", "in the largest")
    sizes = [(f"{size:,.0f}", name) for size, name in zip(found["sizes"], names, strict=False)]
    numbers = [
        tag("div", tag("b", value), name) for value, name in [(f"{found['count']:,}", found["what"]), *sizes]
    ]
    return tag("div", numbers, cls="figures"), found["doublings"] and _histogram(found["doublings"])


def _histogram(doublings: list[int]) -> Child:
    powers = range(0, len(doublings) + 1, 1 + len(doublings) // 8)
    x = charts.Axis(0, len(doublings), [(power, charts.number(2**power)) for power in powers])
    y = charts.value_axis([0, max(4, *doublings)], linear=True)
    outline = charts.steps([max(y.percent(count), bool(count)) for count in doublings], 100 / len(doublings))
    chart = charts.plot(x, y, tag("path", d=outline, cls="area"), title=(title := "objects by their voxels"))
    return tag("div", tag("span", title, cls="name"), chart, tag("span"), cls="lanes rate")
