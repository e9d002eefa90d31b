"""Reading `events.jsonl`. Each start of a run, up to its end or its death, is an attempt."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError
from gpujobs.log.events import EVENTS, FORMAT, WorkSpan
from gpujobs.log.status import Status
from gpujobs.log.stored import check_format, read_lines

PHASES = ("read", "compute", "exchange", "write")
_FAILURE_TEXTS = ("error", "reason", "device", "detail", "traceback")


@dataclass
class Attempt:
    kind: str
    label: str
    unit: str
    total: int | None
    reused: int
    done: int
    began: float
    ended: float
    workers: dict[str, list[WorkSpan]]
    facts: dict[str, str]
    state: str = "killed"
    failed: int = 0
    error: str = ""
    traceback: str = ""
    failures: list[dict[str, Any]] = field(default_factory=list)
    notes: list[tuple[float, str]] = field(default_factory=list)
    objects: dict[str, Any] | None = None

    @property
    def seconds(self) -> float:
        return max(self.ended - self.began, 1e-6)

    @property
    def spans(self) -> list[WorkSpan]:
        return [span for spans in self.workers.values() for span in spans]

    @property
    def is_complete(self) -> bool:
        """False if it was cut off. Its last work is then unknown, since work is reported when it ends."""
        return self.state in ("done", "failed") and not self.error

    def add_event(self, event: dict[str, Any]) -> None:
        kind, time = event["event"], float(event["time"])
        self.ended = max(self.ended, time)
        if kind in ("progress", "end"):
            self.done, self.failed = int(event["done"]), int(event["failed"])
        if kind == "end":
            self.state, self.error = str(event["state"]), str(event["error"])
            self.traceback = str(event["traceback"])
        elif kind == "failure":
            self.failures.append({"time": time, **{key: str(event[key]) for key in _FAILURE_TEXTS}})
            self.failed = max(self.failed, len(self.failures))
        elif kind == "note":
            self.notes.append((time, str(event["text"])))
        elif kind == "objects":
            numbers = {name: [*map(int, event[name])] for name in ("sizes", "doublings")}
            self.objects = {"what": str(event["what"]), "count": int(event["count"]), **numbers}
        elif kind == "facts":
            self.facts.update({name: str(text) for name, text in dict(event["facts"]).items()})

    def add_work(self, event: dict[str, Any]) -> None:
        seconds = {phase: max(0.0, float(event[phase])) for phase in PHASES if phase in event}
        start = float(event["start"])
        span = WorkSpan(start, max(start + 1e-6, float(event["end"])), int(event["count"]), seconds)
        self.workers.setdefault(str(event["worker"]), []).append(span)
        # Another host's clock may be off.
        self.began, self.ended = min(self.began, span.start), max(self.ended, span.end)


def read_attempts(folder: Path, status: Status, most: int) -> list[Attempt]:
    """The last few attempts, oldest first. If the last has no `end` event, `status` says how it is."""
    attempts: deque[Attempt] = deque(maxlen=most)
    for event in read_lines(folder / EVENTS):
        if isinstance(version := event.get("format"), int):
            check_format(version, FORMAT, folder)
        with suppress(KeyError, TypeError, ValueError):
            if event["event"] == "start":
                attempts.append(_start(event, attempts[-1].ended if attempts else 0.0))
            elif attempts and event["event"] == "work":
                attempts[-1].add_work(event)
            elif attempts:
                attempts[-1].add_event(event)
    if not attempts:
        raise InputError(f"{folder} has no events yet: a run reports once its work has begun")
    if (last := attempts[-1]).state == "killed" and status.state in ("running", "killed"):
        last.state, last.done, last.failed = status.state, status.done, max(last.failed, status.failed)
        last.ended = max(last.ended, status.updated)
    return list(attempts)


def _start(event: dict[str, Any], earliest: float) -> Attempt:
    time, done = float(event["time"]), int(event["done"])
    return Attempt(
        str(event["kind"]),
        str(event["label"]),
        str(event["unit"]),
        total=None if event["total"] is None else int(event["total"]),
        reused=done,
        done=done,
        began=min(time, max(earliest, float(event["opened"]))),
        ended=time,
        workers={str(worker): [] for worker in event["workers"]},
        facts={"Command": str(event["command"]), "Host": str(event["host"])},
    )
