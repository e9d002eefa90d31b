"""One plain sentence on what limited a run."""

from gpujobs.log.report.read_events import Attempt
from gpujobs.log.report.time_shares import shares
from gpujobs.text import duration

# Below this share, removing a loss altogether would gain less than another device does.
_WORTH_NAMING = 0.25
_TINY_JOB = 0.002

# Each is a cause, what the workers did meanwhile, and a remedy.
_CAUSES = {
    "compute": ("Computing", "computing", "more or faster devices would shorten it"),
    "read": ("Reading the input", "reading", "a faster disk or an uncompressed input would shorten it"),
    "write": ("Writing the result", "writing", "a faster disk or a smaller result would shorten it"),
    "exchange": (
        "Exchanging gradients",
        "summing them or waiting for each other",
        "a larger batch or fewer devices would be more efficient",
    ),
    "starting": ("Starting up", "getting ready", "more devices would gain little"),
    "closing": ("Finishing", "idle after the last piece", "more devices would gain little"),
    "tail": ("Uneven work", "waiting for the slowest to finish", "more and smaller pieces would help"),
    "waiting": ("Handing out work", "waiting for the next piece", "more devices would gain little"),
}
_WAITING = {
    "training": (
        "Work between steps",
        "waiting for the next step",
        "prefetching or larger batches would help",
    ),
    "jobs": (
        "Handing out jobs",
        "waiting for the next",
        "producing them faster, or sending less data, would help",
    ),
}


def verdict(sitting: Attempt) -> str:
    if sitting.error:
        return f"An error ended this run after {duration(sitting.seconds)}."
    if not (parts := shares(sitting)):
        if sitting.state == "done":
            return "There was nothing left to do."
        return f"No work {'has ended yet' if sitting.state == 'running' else 'ended before it stopped'}."
    loss = max((name for name in parts if name != "compute"), key=parts.__getitem__)
    limit = loss if parts[loss] >= min(_WORTH_NAMING, parts["compute"]) else "compute"
    cause, activity, remedy = _explained(limit, sitting)
    return (
        f"{cause} {'is limiting' if sitting.state == 'running' else 'limited'} this run: "
        f"the workers spent {parts[limit]:.0%} of their time {activity}, so {remedy}."
    )


def _explained(limit: str, sitting: Attempt) -> tuple[str, str, str]:
    spans = sitting.spans
    count = sum(span.count for span in spans)
    if limit == "tail" and 0 < count < len(sitting.workers):
        return f"Having fewer {sitting.unit} than workers", "with nothing to do", "fewer devices would do"
    if limit == "read" and sitting.kind == "training":
        return "Loading batches", "getting their data", "a faster or prefetching loader would shorten it"
    if limit == "closing" and sitting.kind == "volume":
        return (
            "Putting the result away",
            "idle meanwhile",
            "a faster disk, or a format that isn't packed, would help",
        )
    if limit != "waiting":
        return _CAUSES[limit]
    if sitting.kind == "jobs" and sum(span.seconds.get("compute", 0.0) for span in spans) < _TINY_JOB * count:
        return *_WAITING["jobs"][:2], "jobs that take longer would use them better"
    return _WAITING.get(sitting.kind, _CAUSES[limit])
