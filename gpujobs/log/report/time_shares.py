"""Where the workers' time went: in all, and along the run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gpujobs.log.events import WorkSpan
from gpujobs.log.report.read_events import PHASES, Attempt

Seconds = dict[str, float]


def phase_seconds(spans: Sequence[WorkSpan]) -> Seconds:
    sums = {phase: sum(span.seconds.get(phase, 0.0) for span in spans) for phase in PHASES}
    return _fitted(sums, last_end(spans) - first_start(spans) if spans else 0.0)


def first_start(spans: Sequence[WorkSpan]) -> float:
    return min(span.start for span in spans)


def last_end(spans: Sequence[WorkSpan], default: float = 0.0) -> float:
    return max((span.end for span in spans), default=default)


def _fitted(seconds: Mapping[str, float], room: float) -> Seconds:
    """Shrink the phases to fit into `room`. Computing stays, since I/O that overlapped it cost no time."""
    compute = min(seconds.get("compute", 0.0), room)
    others = {phase: value for phase, value in seconds.items() if phase != "compute"}
    scale = min(1.0, (room - compute) / (sum(others.values()) or 1.0))
    return {phase: value * scale for phase, value in others.items()} | {"compute": compute}


def shares(attempt: Attempt) -> Seconds:
    """The parts of all the workers' known time, which add up to 1.

    Beside the phases, a worker is `starting` before its first work, `waiting` between pieces, in the
    `tail` while only others still work, and `closing` after that.
    """
    if not (everything := attempt.spans):
        return {}
    first, last = first_start(everything), last_end(everything)
    parts: Seconds = defaultdict(float)
    for spans in attempt.workers.values():
        start, end = (first_start(spans), last_end(spans)) if spans else (first, first)
        busy = phase_seconds(spans)
        own = busy | {"starting": start - attempt.began, "waiting": end - start - sum(busy.values())}
        if attempt.is_complete:
            own |= {"tail": last - end, "closing": attempt.ended - last}
        for name, seconds in own.items():
            parts[name] += max(0.0, seconds)
    total = sum(parts.values())
    return {name: seconds / total for name, seconds in parts.items()}


def lane(attempt: Attempt, spans: Sequence[WorkSpan], bins: int) -> list[Seconds]:
    """The share of each phase in each of `bins` equal parts of the attempt."""
    width = attempt.seconds / bins
    sums: list[Seconds] = [defaultdict(float) for _ in range(bins)]
    for span in spans:
        for index, part in _spread(attempt, span, bins):
            for phase, seconds in span.seconds.items():
                sums[index][phase] += part * seconds / width
    return [_fitted(seconds, 1.0) for seconds in sums]


def throughput(attempt: Attempt, bins: int) -> list[float]:
    """Units a second in each bin. A unit counts evenly over the time that it took."""
    rates, spans = [0.0] * bins, attempt.spans
    counted = sum(span.count for span in spans)
    # All the workers of a training step count that step.
    scale = min(1.0, max(0, attempt.done - attempt.reused) / (counted or 1)) * bins / attempt.seconds
    for span in spans:
        for index, part in _spread(attempt, span, bins):
            rates[index] += part * span.count * scale
    return rates


def _spread(attempt: Attempt, span: WorkSpan, bins: int) -> Iterator[tuple[int, float]]:
    """Each bin that the span touches, with the fraction of the span that lies in it."""
    start, end = ((time - attempt.began) / attempt.seconds * bins for time in (span.start, span.end))
    for index in range(min(int(start), bins - 1), min(int(end) + 1, bins)):
        yield index, (min(end, index + 1) - max(start, index)) / (end - start) if end > start else 1.0
