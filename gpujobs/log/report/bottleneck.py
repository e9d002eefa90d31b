"""One plain sentence on what limited a run."""

from gpujobs.log.report.read_events import Attempt
from gpujobs.log.report.time_shares import shares
from gpujobs.text import duration

_WORTH_NAMING = 0.25
"""If overhead takes a smaller share of the time, removing it would gain less than another device does."""
_TINY_JOB = 0.002

# By the largest share of the time, and perhaps the kind of run: a cause, what the workers did, and a remedy.
_CAUSES = {
    "compute": ("Computing", "computing", "more or faster devices would shorten it"),
    "read": ("Reading the input", "reading", "a faster disk or an uncompressed input would shorten it"),
    "read training": (
        "Loading batches",
        "getting their data",
        "a faster or prefetching loader would shorten it",
    ),
    "read rows": (
        "Reading and preparing rows",
        "waiting for their next batch",
        "a quicker prepare, or more workers on each device, would shorten it",
    ),
    "write": ("Writing the result", "writing", "a faster disk or a smaller result would shorten it"),
    "exchange": (
        "Exchanging gradients",
        "summing them or waiting for each other",
        "a larger batch or fewer devices would be more efficient",
    ),
    "starting": ("Starting up", "getting ready", "more devices would gain little"),
    "closing": ("Finishing", "idle after the last piece", "more devices would gain little"),
    "closing volume": (
        "Saving the result",
        "idle meanwhile",
        "a faster disk, or a format that isn't packed, would help",
    ),
    "tail": ("Uneven work", "waiting for the slowest to finish", "more and smaller pieces would help"),
    "waiting": ("Handing out work", "waiting for the next piece", "more devices would gain little"),
    "waiting training": (
        "Work between steps",
        "waiting for the next step",
        "prefetching or larger batches would help",
    ),
    "waiting jobs": (
        "Handing out jobs",
        "waiting for the next",
        "producing them faster, or sending less data, would help",
    ),
}


def bottleneck(attempt: Attempt) -> str:
    if attempt.error:
        return f"An error ended this run after {duration(attempt.seconds)}."
    if not (parts := shares(attempt)):
        if attempt.state == "done":
            return "There was nothing left to do."
        return f"No work {'has ended yet' if attempt.state == 'running' else 'ended before it stopped'}."
    overhead = max((name for name in parts if name != "compute"), key=parts.__getitem__)
    limit = overhead if parts[overhead] >= min(_WORTH_NAMING, parts["compute"]) else "compute"
    cause, activity, remedy = _explained(limit, attempt)
    return (
        f"{cause} {'is limiting' if attempt.state == 'running' else 'limited'} this run: "
        f"the workers spent {parts[limit]:.0%} of their time {activity}, so {remedy}."
    )


def _explained(limit: str, attempt: Attempt) -> tuple[str, str, str]:
    count = sum(span.count for span in attempt.spans)
    if limit == "tail" and 0 < count < len(attempt.workers):
        return f"Having fewer {attempt.unit} than workers", "with nothing to do", "fewer devices would do"
    cause, activity, remedy = _CAUSES.get(f"{limit} {attempt.kind}", _CAUSES[limit])
    computing = sum(span.seconds.get("compute", 0.0) for span in attempt.spans)
    if limit == "waiting" and attempt.kind == "jobs" and computing < _TINY_JOB * count:
        remedy = "jobs that take longer would use them better"
    return cause, activity, remedy
