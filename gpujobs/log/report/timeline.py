"""What each worker did when, and the run's throughput on the same axis."""

from collections.abc import Sequence

from gpujobs.log.events import WorkSpan
from gpujobs.log.report import charts, time_shares
from gpujobs.log.report.markup import Child, Markup, tag
from gpujobs.log.report.read_events import Attempt
from gpujobs.text import counted

# From the bottom of a lane upwards.
_STACK = {"compute": "computing", "exchange": "exchanging", "read": "reading", "write": "writing"}
_IDLE = {"starting": "starting", "waiting": "waiting", "tail": "out of work", "closing": "finishing"}


def breakdown(sitting: Attempt) -> Child:
    """One bar for all the workers' time, whose legend also serves the lanes."""
    parts = time_shares.shares(sitting)
    shown = {name: word for name, word in (_STACK | _IDLE).items() if parts.get(name, 0) >= 0.0005}
    bar = [
        tag("i", cls=name, style=f"flex:{parts[name] * 1000:.0f}", title=word) for name, word in shown.items()
    ]
    keys = [key(name, word, _percent(parts[name])) for name, word in shown.items()]
    return tag("div", bar, cls="bar"), tag("p", keys, cls="legend")


def key(cls: str, word: str, value: str = "") -> Markup:
    return tag("span", tag("i", cls=cls), word, value and tag("b", value))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 or not share else "<1%"


def lanes(sitting: Attempt) -> Child:
    bins = min(400, max(50, 6400 // len(sitting.workers)))
    rows = [_row(sitting, worker, bins) for worker in sitting.workers]
    axis = tag("svg", charts.x_labels(charts.time_axis(sitting.seconds)), cls="axis")
    keys = [key("idle", "idle")]
    if not sitting.is_whole:
        keys.append(key("unknown", "not reported: work counts once it ends"))
    if sitting.failures:
        keys.append(key("failure", "failure"))
    crowded = " crowded" if len(rows) > 16 else ""
    return (
        tag("div", rows, tag("span"), axis, tag("span"), cls=f"lanes{crowded}"),
        tag("p", keys, cls="legend"),
    )


def _row(sitting: Attempt, worker: str, bins: int) -> Child:
    spans = sitting.workers[worker]
    shapes = [_unknown(sitting, spans, bins), _phases(sitting, spans, bins), _marks(sitting, worker, bins)]
    busy = sum(time_shares.phase_seconds(spans).values()) / sitting.seconds
    count = sum(span.count for span in spans)
    return (
        tag("span", worker, cls="name"),
        tag("div", charts.stretched(bins, shapes), cls="lane idle", role="img", aria_label=worker),
        tag("span", f"{counted(count, sitting.unit)}, {_percent(busy)} busy", cls="sum"),
    )


def _place(sitting: Attempt, time: float, bins: int) -> float:
    return round((time - sitting.began) / sitting.seconds * bins, 1)


def _unknown(sitting: Attempt, spans: Sequence[WorkSpan], bins: int) -> Child:
    start = _place(sitting, time_shares.last_end(spans, sitting.began), bins)
    return None if sitting.is_whole else tag("path", d=f"M{start} 0H{bins}V100H{start}Z", cls="unknown")


def _phases(sitting: Attempt, spans: Sequence[WorkSpan], bins: int) -> Child:
    """Each phase is drawn up to the top of its part of the stack, the highest first."""
    stretches = time_shares.lane(sitting, spans, bins)
    heights, paths = [0.0] * bins, []
    for phase in _STACK:
        if any(own := [stretch.get(phase, 0.0) for stretch in stretches]):
            heights = [height + 100 * share for height, share in zip(heights, own, strict=True)]
            paths.append(tag("path", d=charts.steps(heights), cls=phase))
    return paths[::-1]


def _marks(sitting: Attempt, worker: str, bins: int) -> Child:
    """The ends of pieces that are long enough to tell apart, and failures."""
    long = [span for span in sitting.workers[worker] if span.end - span.start > sitting.seconds / 60]
    ends = "".join(f"M{_place(sitting, span.end, bins)} 0v100" for span in long if span.count == 1)
    failures = [
        tag(
            "path",
            tag("title", f["error"][:200]),
            d=f"M{_place(sitting, f['time'], bins)} 0v100",
            cls="failure",
        )
        for f in sitting.failures
        if f["device"] == worker
    ]
    return ends and tag("path", d=ends, cls="ends"), failures


def throughput(sitting: Attempt) -> Child:
    # With few units, a single quick one would dwarf the rest.
    bins = min(80, max(10, sitting.done - sitting.reused))
    rates = time_shares.throughput(sitting, bins)
    peak = max(rates)
    factor, per = (1, "second") if peak >= 1 else (60, "minute") if peak >= 1 / 60 else (3600, "hour")
    x, y = charts.time_axis(sitting.seconds), charts.value_axis([0, peak * factor])
    outline = charts.steps([y.percent(rate * factor) for rate in rates], 100 / bins)
    title = f"{sitting.unit} per {per}"
    chart = charts.plot(x, y, tag("path", d=outline, cls="area"), title=title)
    return tag("div", tag("span", title, cls="name"), chart, tag("span"), cls="lanes rate")
