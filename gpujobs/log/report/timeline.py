"""What each worker did when, and the run's throughput on the same axis."""

from collections.abc import Sequence

from gpujobs.log.events import WorkSpan, timeline_bins
from gpujobs.log.report import charts, time_shares
from gpujobs.log.report.markup import Child, tag
from gpujobs.log.report.read_events import Attempt
from gpujobs.text import counted

# From the bottom of a lane upwards.
_STACK = {"compute": "computing", "exchange": "exchanging", "read": "reading", "write": "writing"}
_IDLE = {"starting": "starting", "waiting": "waiting", "tail": "out of work", "closing": "finishing"}


def breakdown(attempt: Attempt) -> Child:
    """One bar for all the workers' time, whose legend also serves the lanes."""
    parts = time_shares.shares(attempt)
    shown = {name: word for name, word in (_STACK | _IDLE).items() if parts.get(name, 0) >= 0.0005}
    bar = [
        tag("i", cls=name, style=f"flex:{parts[name] * 1000:.0f}", title=word) for name, word in shown.items()
    ]
    legend = charts.legend((name, word, _percent(parts[name])) for name, word in shown.items())
    return tag("div", bar, cls="bar"), legend


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 or not share else "<1%"


def lanes(attempt: Attempt) -> Child:
    bins = timeline_bins(len(attempt.workers))
    rows = [_row(attempt, worker, bins) for worker in attempt.workers]
    axis = tag("svg", charts.x_labels(charts.time_axis(attempt.seconds)), cls="axis")
    entries = [("idle", "idle", "")]
    if not attempt.is_complete:
        entries.append(("unknown", "not reported: work counts once it ends", ""))
    if attempt.failures:
        entries.append(("failure", "failure", ""))
    crowded = " crowded" if len(rows) > 16 else ""
    return tag("div", rows, tag("span"), axis, tag("span"), cls=f"lanes{crowded}"), charts.legend(entries)


def _row(attempt: Attempt, worker: str, bins: int) -> Child:
    spans = attempt.workers[worker]
    end = _place(attempt, time_shares.last_end(spans, attempt.began), bins)
    unknown = None if attempt.is_complete else tag("path", d=f"M{end} 0H{bins}V100H{end}Z", cls="unknown")
    shapes = [unknown, _phases(attempt, spans, bins), _marks(attempt, worker, bins)]
    busy = sum(time_shares.phase_seconds(spans).values()) / attempt.seconds
    count = sum(span.count for span in spans)
    return (
        tag("span", worker, cls="name"),
        tag("div", charts.stretched(bins, shapes), cls="lane idle", role="img", aria_label=worker),
        tag("span", f"{counted(count, attempt.unit)}, {_percent(busy)} busy", cls="sum"),
    )


def _place(attempt: Attempt, time: float, bins: int) -> float:
    return round((time - attempt.began) / attempt.seconds * bins, 1)


def _phases(attempt: Attempt, spans: Sequence[WorkSpan], bins: int) -> Child:
    """Each phase is drawn up to the top of its part of the stack, the highest first."""
    lane = time_shares.lane(attempt, spans, bins)
    heights, paths = [0.0] * bins, []
    for phase in _STACK:
        if any(own := [shares.get(phase, 0.0) for shares in lane]):
            heights = [height + 100 * share for height, share in zip(heights, own, strict=True)]
            paths.append(tag("path", d=charts.steps(heights), cls=phase))
    return paths[::-1]


def _marks(attempt: Attempt, worker: str, bins: int) -> Child:
    """The ends of pieces that are long enough to tell apart, and failures."""

    def line_at(time: float) -> str:
        return f"M{_place(attempt, time, bins)} 0v100"

    long = [span for span in attempt.workers[worker] if span.end - span.start > attempt.seconds / 60]
    ends = "".join(line_at(span.end) for span in long if span.count == 1)
    own = [failure for failure in attempt.failures if failure["device"] == worker]
    failures = [tag("path", tag("title", f["error"][:200]), d=line_at(f["time"]), cls="failure") for f in own]
    return ends and tag("path", d=ends, cls="ends"), failures


def throughput(attempt: Attempt) -> Child:
    # With few units, a single quick one would dwarf the rest.
    bins = min(80, max(10, attempt.done - attempt.reused))
    rates = time_shares.throughput(attempt, bins)
    peak = max(rates)
    factor, per = (1, "second") if peak >= 1 else (60, "minute") if peak >= 1 / 60 else (3600, "hour")
    x, y = charts.time_axis(attempt.seconds), charts.value_axis([0, peak * factor])
    outline = charts.steps([y.percent(rate * factor) for rate in rates], 100 / bins)
    title = f"{attempt.unit} per {per}"
    chart = charts.plot(x, y, tag("path", d=outline, cls="area"), title=title)
    return tag("div", tag("span", title, cls="name"), chart, tag("span"), cls="lanes rate")
