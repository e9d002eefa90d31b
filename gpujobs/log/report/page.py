"""The page itself. It has no script and loads nothing, and its policy forbids both."""

import base64
import re
import time
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.log.events import cause_of
from gpujobs.log.files import atomic
from gpujobs.log.report import curves, timeline
from gpujobs.log.report.bottleneck import verdict
from gpujobs.log.report.markup import Child, Markup, tag
from gpujobs.log.report.read_events import Attempt, read_attempts
from gpujobs.log.status import Status
from gpujobs.text import duration, pace

REPORT, PREVIEW = "report.html", "preview.png"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_SITTINGS_READ, _EARLIER_SHOWN, _NOTES_SHOWN = 50, 5, 100
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1f]")


def write_report(folder: Path, status: Status, out: Path | None, version: str) -> tuple[Path, str]:
    """Write the page, by default into the run directory. Returns its path and its verdict."""
    sittings = read_attempts(folder, status, _SITTINGS_READ)
    # A command that was repeated only to find everything done says nothing about the run.
    sittings = [each for each in sittings if each.spans or each.state != "done"] or sittings[-1:]
    out = (out or folder / REPORT).expanduser().resolve()
    out = out / REPORT if out.is_dir() else out
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page: end the name {out.name} with .html")
    html = _page(folder, sittings[-1], sittings[-1 - _EARLIER_SHOWN : -1], version)
    try:
        with atomic(out) as partial:
            partial.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}; choose another place with -o") from None
    return out, verdict(sittings[-1])


def _page(folder: Path, sitting: Attempt, earlier: list[Attempt], version: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{sitting.label} - gpujobs report"),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))),
    )
    body = tag(
        "body",
        tag("p", f"gpujobs report: {sitting.kind}", cls="kicker"),
        tag("h1", sitting.label, " ", _badge(sitting)),
        tag("p", verdict(sitting), cls="verdict"),
        _figures(sitting),
        _section("Failures", _failures(sitting)),
        _section("Curves by epoch", (found := curves.figures(folder)) and tag("div", found, cls="curves")),
        _section("Where the time went", _usage(sitting)),
        _section("Throughput", sitting.spans and timeline.throughput(sitting)),
        _section("Preview", _preview(folder) if sitting.state == "done" else None),
        _section("Notes", _notes(sitting)),
        _section("Run", _facts(folder, sitting)),
        _section("Earlier starts", [_earlier(each) for each in reversed(earlier)]),
        tag("footer", f"Written by gpujobs {version} on {_date(time.time())}."),
    )
    return "<!doctype html>\n" + tag("html", head, body, lang="en")


def _section(title: str, content: Any) -> Child:
    return tag("section", tag("h2", title), content) if content else None


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _badge(sitting: Attempt) -> Markup:
    return tag("span", sitting.state, cls="badge", data_state=sitting.state)


def _count(sitting: Attempt) -> str:
    whole = sitting.total in (None, sitting.done)
    return f"{sitting.done:,}" if whole else f"{sitting.done:,} of {sitting.total:,}"


def _figures(sitting: Attempt) -> Child:
    new = sitting.done - sitting.reused
    figures = {
        sitting.unit: _count(sitting),
        "failed": sitting.failed and f"{sitting.failed:,}",
        "done earlier": sitting.reused and f"{sitting.reused:,}",
        "time": duration(sitting.seconds),
        "mean rate": new > 0 and pace(new / sitting.seconds),
        "workers": f"{len(sitting.workers):,}",
    }
    return tag("div", [tag("div", tag("b", v), name) for name, v in figures.items() if v], cls="figures")


def _usage(sitting: Attempt) -> Child:
    return (timeline.breakdown(sitting), timeline.lanes(sitting)) if sitting.spans else None


def _facts(folder: Path, sitting: Attempt) -> Child:
    facts = {"Directory": str(folder.absolute()), "Started": _date(sitting.began), **sitting.facts}
    return tag("dl", [(tag("dt", name), tag("dd", text)) for name, text in facts.items()])


def _failures(sitting: Attempt) -> list[Child]:
    """Failures with one cause stand together, and the first of the first few causes are unfolded."""
    kinds = defaultdict(list)
    for failure in sitting.failures:
        kinds[cause_of(failure["reason"])].append(failure)
    blocks: list[Child] = []
    if sitting.error and all(failure["error"] != sitting.error for failure in sitting.failures):
        blocks.append(_failure({"error": sitting.error, "traceback": sitting.traceback, "detail": ""}, True))
    for first, *others in kinds.values():
        alike = [_failure(other, False) for other in others]
        more = alike and tag("details", tag("summary", f"{len(alike)} more like it"), alike, cls="alike")
        blocks.append((_failure(first, len(blocks) < 3), more))
    if (left_out := sitting.failed - len(sitting.failures)) > 0:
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


def _notes(sitting: Attempt) -> Child:
    notes = sitting.notes[:_NOTES_SHOWN]
    rows = [(tag("dt", f"at {duration(when - sitting.began)}"), tag("dd", text)) for when, text in notes]
    if len(sitting.notes) > len(notes):
        rows.append((tag("dt"), tag("dd", "Later notes are not listed.")))
    return rows and tag("dl", rows)


def _earlier(sitting: Attempt) -> Child:
    title = f" {_date(sitting.began)}: {_count(sitting)} {sitting.unit} after {duration(sitting.seconds)}"
    sitting.failures = sitting.failures[:5]
    return tag(
        "details",
        tag("summary", _badge(sitting), title),
        tag("p", verdict(sitting)),
        _failures(sitting),
        _usage(sitting),
        cls="earlier",
    )
