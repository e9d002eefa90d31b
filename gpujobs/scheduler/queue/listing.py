"""`gpujobs queue`: what runs where and for how long, and why each job waits."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from gpujobs.devices.gpus import nvml
from gpujobs.devices.reservations import obstacles
from gpujobs.devices.survey import Survey
from gpujobs.errors import DeviceError
from gpujobs.scheduler.queue.job import ACTIVE, Job, Need
from gpujobs.scheduler.queue.store import Store
from gpujobs.text import duration, inflected, listed, printable, table

WAITING_ROWS, ENDED_ROWS = 20, 10
_COMMAND_WIDTH = 48


def as_records(store: Store, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    reasons, devices = _reasons(store, jobs), cache(json.loads)
    logs = os.fspath(store.log(0).parent)
    return [
        {
            "id": job.id,
            "state": job.state,
            "name": job.name,
            "command": job.command,
            "arguments": job.words,
            "directory": os.fsdecode(job.directory),
            "priority": job.priority,
            "devices": [] if job.state == "waiting" else devices(job.devices),
            "exit_code": None if job.state in ACTIVE else job.exit_code,
            "reason": reasons.get(job.id, job.reason),
            "tries": job.tries,
            "submitted": job.submitted,
            "started": None if job.state == "waiting" else job.started,
            "ended": job.ended,
            "log": f"{logs}/{job.id}.log",
        }
        for job in jobs
    ]


def as_table(store: Store, jobs: Sequence[Job], *, everything: bool) -> str:
    """The last that ended, those that run, and then those that wait, in their order."""
    if not jobs:
        return "The queue is empty. Add a job with: gpujobs submit -- COMMAND"
    ended = sorted((job for job in jobs if job.ended), key=lambda job: job.ended or 0)
    shown = [
        *(ended if everything else ended[-ENDED_ROWS:]),
        *(job for job in jobs if job.state == "running"),
        *_waiting(jobs)[: None if everything else WAITING_ROWS],
    ]
    reasons, counts = _reasons(store, jobs), Counter[str](job.state for job in jobs)
    rows = [_row(job, reasons.get(job.id, job.reason), everything) for job in shown]
    summary = ", ".join(f"{counts[state]:,} {state}" for state in dict.fromkeys([*ACTIVE[::-1], *counts]))
    more = "; --all lists them all" if len(shown) < len(jobs) else ""
    return f"{table([['id', 'state', 'on', 'time', 'job', 'why'], *rows])}\n{summary}{more}"


def _waiting(jobs: Sequence[Job]) -> list[Job]:
    return sorted((job for job in jobs if job.state == "waiting"), key=lambda job: -job.priority)


def _row(job: Job, reason: str, whole: bool) -> list[str]:
    since = job.submitted if job.state == "waiting" else job.started
    seconds = "" if since is None else duration(max(0.0, (job.ended or time.time()) - since))
    entries = [] if job.state == "waiting" else json.loads(job.devices)
    kind = "gpu " if entries and _need(job.need).slots[0].gpu else "" if "cpu" in entries else "cpu "
    text = printable(f"{job.name}: {job.command}" if job.name else job.command)
    if len(text) > _COMMAND_WIDTH and not whole:  # the jobs of a grid often differ only at their ends
        text = f"{text[: _COMMAND_WIDTH // 2 - 3]}...{text[-_COMMAND_WIDTH // 2 :]}"
    place = f"{kind}{','.join(map(str, dict.fromkeys(entries)))}" if entries else ""
    return [str(job.id), job.state, place, seconds, text, reason]


_need = cache(Need.parse)


def _reasons(store: Store, jobs: Sequence[Job]) -> dict[int, str]:
    """Why each job waits, and what there is to say of one that runs."""
    reasons = {
        job.id: "stopping" if job.cancelling else f"try {job.tries}" * (job.tries > 1)
        for job in jobs
        if job.state == "running"
    }
    unmet = {submission: f"after {_jobs(ids)}" for submission, ids in store.unmet().items()}
    first: dict[str, Job] = {}
    for job in _waiting(jobs):
        if job.submission in unmet:
            reason = unmet[job.submission]
        elif (ahead := first.setdefault(job.need, job)) is not job:
            reason = f"behind job {ahead.id}"
        else:
            reason = _why_first_waits(store, job, [*first.values()][:-1])
        reasons[job.id] = f"{reason} (try {job.tries} {job.reason})" if job.tries else reason
    return reasons


def _why_first_waits(store: Store, job: Job, earlier: list[Job]) -> str:
    need, wait = _need(job.need), _need(job.need).wait(store.party)
    try:
        survey = Survey()
    except DeviceError as error:
        return str(error)
    posted = [claim for claim in survey.claims if claim.count and claim.party == store.party]
    own = [claim for claim in posted if (claim.count, claim.memory) == (need.count, need.memory)]
    if not any(set(claim.cards) <= set(wait.cards) for claim in own):
        kept = {card for claim in posted for card in claim.cards}.intersection(wait.cards)
        for other in (other for other in earlier if kept.intersection(_need(other.need).wait("").cards)):
            return f"behind job {other.id}"
    since = min((claim.since for claim in own), default=time.time())
    wait = replace(wait, since=since, collects=any(claim.collects for claim in own))
    with nvml():
        why = obstacles(wait, [slot.entry for slot in need.slots], survey, commands=False)
    return f"needs {need}: {why}" if why else "about to start"


def _jobs(ids: list[int]) -> str:
    return f"{inflected(len(ids), 'jobs')} {listed(ids, 5)}"
