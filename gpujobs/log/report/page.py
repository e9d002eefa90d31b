"""The page itself. It has no script and loads nothing, and its policy forbids both."""

import base64
import re
import time
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from gpujobs import __version__
from gpujobs.errors import InputError
from gpujobs.log.events import cause_of
from gpujobs.log.files import atomic
from gpujobs.log.report import curves, objects, timeline
from gpujobs.log.report.bottleneck import bottleneck
from gpujobs.log.report.markup import Child, Markup, tag
from gpujobs.log.report.read_events import Attempt, read_attempts
from gpujobs.log.status import Status
from gpujobs.text import duration, pace

REPORT, PREVIEW = "report.html", "preview.png"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ATTEMPTS_READ, _EARLIER_SHOWN, _NOTES_SHOWN = 50, 5, 100
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f]")


def write_report(folder: Path, status: Status, out: Path | None) -> tuple[Path, str]:
    """Write the page, by default into the run directory. Returns its path and its first sentence."""
    attempts = read_attempts(folder, status, _ATTEMPTS_READ)
    # A command that was repeated only to find everything done says nothing about the run.
    attempts = [each for each in attempts if each.spans or each.state != "done"] or attempts[-1:]
    out = (out or folder / REPORT).expanduser().resolve()
    out = out / REPORT if out.is_dir() else out
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page: end the name {out.name} with .html")
    html = _page(folder, attempts[-1], attempts[-1 - _EARLIER_SHOWN : -1])
    try:
        with atomic(out) as partial:
            partial.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}; choose another place with -o") from None
    return out, bottleneck(attempts[-1])


def _page(folder: Path, attempt: Attempt, earlier: list[Attempt]) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{attempt.label} - gpujobs report"),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        tag("p", f"gpujobs report: {attempt.kind}", cls="kicker"),
        tag("h1", attempt.label, " ", _badge(attempt)),
        tag("p", bottleneck(attempt), cls="bottleneck"),
        _totals(attempt),
        _section("Failures", _failures(attempt)),
        _section("What was found", attempt.objects and objects.figures(attempt.objects)),
        _section(
            f"Curves by {curves.unit(folder)}",
            (found := curves.figures(folder)) and tag("div", found, cls="curves"),
        ),
        _section("Where the time went", _time_spent(attempt)),
        _section("Throughput", attempt.spans and timeline.throughput(attempt)),
        _section("Preview", _preview(folder) if attempt.state == "done" else None),
        _section("Notes", _notes(attempt)),
        _section("Run", _facts(folder, attempt)),
        _section("Earlier attempts", [_earlier(each) for each in reversed(earlier)]),
        tag("footer", f"Written by gpujobs {__version__} on {_date(time.time())}."),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _section(title: str, content: Any) -> Child:
    return tag("section", tag("h2", title), content) if content else None


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _badge(attempt: Attempt) -> Markup:
    return tag("span", attempt.state, cls="badge", data_state=attempt.state)


def _count(attempt: Attempt) -> str:
    whole = attempt.total in (None, attempt.done)
    return f"{attempt.done:,}" if whole else f"{attempt.done:,} of {attempt.total:,}"


def _totals(attempt: Attempt) -> Child:
    new = attempt.done - attempt.reused
    figures = {
        attempt.unit: _count(attempt),
        "failed": attempt.failed and f"{attempt.failed:,}",
        "done earlier": attempt.reused and f"{attempt.reused:,}",
        "time": duration(attempt.seconds),
        "mean rate": new > 0 and pace(new / attempt.seconds),
        "workers": f"{len(attempt.workers):,}",
    }
    return tag("div", [tag("div", tag("b", v), name) for name, v in figures.items() if v], cls="figures")


def _time_spent(attempt: Attempt) -> Child:
    return (timeline.breakdown(attempt), timeline.lanes(attempt)) if attempt.spans else None


def _facts(folder: Path, attempt: Attempt) -> Child:
    facts = {"Directory": str(folder.absolute()), "Started": _date(attempt.began), **attempt.facts}
    return tag("dl", [(tag("dt", name), tag("dd", text)) for name, text in facts.items()])


def _failures(attempt: Attempt) -> list[Child]:
    """Failures are grouped by cause. For the first few causes, one example is shown unfolded."""
    by_cause = defaultdict(list)
    for failure in attempt.failures:
        by_cause[cause_of(failure["reason"])].append(failure)
    blocks: list[Child] = []
    if attempt.error and all(failure["error"] != attempt.error for failure in attempt.failures):
        blocks.append(_failure({"error": attempt.error, "traceback": attempt.traceback, "detail": ""}, True))
    for first, *others in by_cause.values():
        alike = [_failure(other, False) for other in others]
        more = alike and tag("details", tag("summary", f"{len(alike)} more like it"), alike, cls="alike")
        blocks.append((_failure(first, len(blocks) < 3), more))
    if (left_out := attempt.failed - len(attempt.failures)) > 0:
        blocks.append(tag("p", f"{left_out:,} more failed, and are not listed.", cls="quiet"))
    return blocks


def _failure(failure: dict[str, Any], unfolded: bool) -> Child:
    title, _, rest = failure["error"].partition("\n")
    texts = [failure["detail"], failure["traceback"] or rest]
    blocks = [tag("pre", _TERMINAL_CODES.sub("", text).rstrip()) for text in texts if text]
    if not blocks:
        return tag("p", title, cls="failed")
    return tag("details", tag("summary", title), blocks, cls="failed", open="" if unfolded else None)


def _preview(folder: Path) -> Child:
    if not (folder / PREVIEW).is_file():
        return None
    data = base64.b64encode((folder / PREVIEW).read_bytes()).decode()
    caption = "Central slices: the input on the left, and beside it what the run found."
    return tag("img", src=f"data:image/png;base64,{data}", alt=caption), tag("p", caption, cls="quiet")


def _notes(attempt: Attempt) -> Child:
    notes = attempt.notes[:_NOTES_SHOWN]
    rows = [(tag("dt", f"at {duration(when - attempt.began)}"), tag("dd", text)) for when, text in notes]
    if len(attempt.notes) > len(notes):
        rows.append((tag("dt"), tag("dd", "Later notes are not listed.")))
    return rows and tag("dl", rows)


def _earlier(attempt: Attempt) -> Child:
    title = f" {_date(attempt.began)}: {_count(attempt)} {attempt.unit} after {duration(attempt.seconds)}"
    attempt.failures = attempt.failures[:5]
    return tag(
        "details",
        tag("summary", _badge(attempt), title),
        tag("p", bottleneck(attempt)),
        _failures(attempt),
        _time_spent(attempt),
        cls="earlier",
    )
